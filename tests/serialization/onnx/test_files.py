"""External data, limits, and damaged files."""

import contextlib
import os
import random

import numpy as np
import onnx
import pytest
from google.protobuf.descriptor import FieldDescriptor

import sdgraph as sd
from benchmarks.onnx_score import is_scored
from tests.serialization.onnx.models import floats, parse

#: Raise it for a longer search.
MUTATIONS = int(os.environ.get("SDGRAPH_FUZZ_COUNT", 600))


def product():
    return parse("(float[n, 3] x) => (float[n, 2] y) { y = MatMul(x, w) }", w=floats(3, 2))


def save_with_data_in(folder, location, **entries):
    model = product()
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_as_onnx_writes_it(tmp_path):
    path = tmp_path / "модель 1.onnx"
    onnx.save(product(), path, save_as_external_data=True, location="веса.bin", size_threshold=0)
    for source in (path, str(path)):
        np.testing.assert_array_equal(sd.onnx.load(source)["w"].value, floats(3, 2))
    with pytest.raises(sd.FormatError, match="give the model's path"):
        sd.onnx.load(onnx.load(path, load_external_data=False))


def test_a_model_and_its_data_may_be_links_into_one_store(tmp_path):
    blob = save_with_data_in(tmp_path / "blobs", "data")
    (tmp_path / "blobs/0123").write_bytes(floats(3, 2).tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(blob)
    (tmp_path / "snapshot/data").symlink_to("../blobs/0123")
    found = sd.onnx.load(tmp_path / "snapshot/model.onnx")["w"].value
    np.testing.assert_array_equal(found, floats(3, 2))


@pytest.mark.parametrize("location", ["../other", "sub/../../other", "{outside}", "link"])
def test_external_data_outside_the_folder_is_not_read(tmp_path, location):
    (tmp_path / "other").write_bytes(floats(3, 2).tobytes())
    path = save_with_data_in(tmp_path / "model", location.format(outside=tmp_path / "other"))
    (tmp_path / "model/link").symlink_to(tmp_path / "other")
    with pytest.raises(sd.FormatError, match="outside the model's folder"):
        sd.onnx.load(path)


@pytest.mark.parametrize(
    "entries",
    [
        {"offset": 4},
        {"offset": -4},
        {"length": 1 << 50},
        {"length": 20},
        {"length": "x"},
        {"location": "gone"},
        {"location": ""},
    ],
)
def test_external_data_that_does_not_fit(tmp_path, entries):
    (tmp_path / "data").write_bytes(floats(3, 2).tobytes())
    with pytest.raises(sd.FormatError, match="'w'"):
        sd.onnx.load(save_with_data_in(tmp_path, **{"location": "data", **entries}))


@pytest.mark.parametrize("content", [b"", b"not a model", product().SerializeToString()[:-9]])
def test_a_file_that_is_not_a_model(tmp_path, content):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(sd.FormatError, match=r"model\.onnx"):
        sd.onnx.load(tmp_path / "model.onnx")


def test_a_tensor_cannot_claim_more_than_it_holds():
    model = product()
    model.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(sd.FormatError, match="holds too little"):
        sd.onnx.load(model)


def test_a_sparse_initialiser():
    model = parse("(float[3] x) => (float[2] y) { y = MatMul(x, w) }")
    parts = np.float32([5, 7]), np.array([[0, 1], [2, 0]])
    values, indices = (onnx.numpy_helper.from_array(part, "w") for part in parts)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3, 2]))
    assert sd.onnx.load(model)["w"].value.tolist() == [[0, 5], [0, 0], [7, 0]]


def chain_of_functions(count, body):
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = (f"{header} f{n} (x) => (y) {{ {body.format(n + 1)} }}" for n in range(count))
    last = f"{header} f{count} (x) => (y) {{ y = Neg(x) }}"
    return parse(f"(float x) => (float y) {{ y = local.f0(x) }} {' '.join(functions)} {last}")


def test_functions_cannot_recurse_nest_or_multiply_without_limit():
    with pytest.raises(sd.FormatError, match="calls itself"):
        sd.onnx.load(chain_of_functions(1, "y = local.f0(x)"))
    with pytest.raises(sd.UnsupportedError, match="nested 32 deep"):
        sd.onnx.load(chain_of_functions(2000, "y = local.f{0}(x)"))
    with pytest.raises(sd.UnsupportedError, match="1000000 nodes"):
        sd.onnx.load(chain_of_functions(30, "h = local.f{0}(x) y = local.f{0}(h)"))


def fields_of(message):
    """Every number and string in a message, as its holder and its key there."""
    for field, value in message.ListFields():
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from fields_of(inner)
        elif field.is_repeated:
            yield from ((value, position) for position in range(min(len(value), 8)))
        else:
            yield message, field.name


def mutated(model, generator):
    """The model's bytes, with a few of them changed or with a few fields set to awkward values."""
    if generator.random() < 0.3:
        data = bytearray(model.SerializeToString())
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.randrange(256)
        return data
    model = onnx.ModelProto.FromString(model.SerializeToString())
    places = [*fields_of(model)]
    values = [getattr(x, key) if isinstance(key, str) else x[key] for x, key in places]
    awkward = [0, 1, 2, 3, -1, -7, 1 << 20, (1 << 31) - 1, 1 << 40, (1 << 63) - 1, -(1 << 63)]
    awkward += [0.0, -1.0, 1e30, float("nan"), float("inf"), "", b""]
    for position in generator.sample(range(len(places)), generator.randint(1, 2)):
        (holder, key), old = places[position], values[position]
        pool = (
            awkward if generator.random() < 0.7 and not isinstance(old, str) else values + awkward
        )
        new = generator.choice([value for value in pool if type(value) is type(old)])
        with contextlib.suppress(ValueError):  # it is out of the field's range
            setattr(holder, key, new) if isinstance(key, str) else holder.__setitem__(key, new)
    return model.SerializeToString()


def with_integers_as_initialisers(case):
    """Its shapes and axes are then in the file, where they can be damaged."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for declared, data in zip(model.graph.input[1:], case.data_sets[0][0][1:], strict=True):
        if isinstance(data, np.ndarray | np.generic) and data.size <= 8:
            kind, values = declared.type.tensor_type.elem_type, data.ravel().tolist()
            model.graph.initializer.append(
                onnx.helper.make_tensor(declared.name, kind, data.shape, values)
            )
    return model


def test_a_mutated_model_gives_a_graph_or_a_clear_error(node_cases, tmp_path):
    cases, loaded = [case for case in node_cases.values() if is_scored(case)], 0
    for seed in range(MUTATIONS):
        generator = random.Random(seed)
        case = generator.choice(cases)
        (tmp_path / "model.onnx").write_bytes(
            mutated(with_integers_as_initialisers(case), generator)
        )
        try:
            loaded += bool(sd.onnx.load(tmp_path / "model.onnx").outputs)
        except (sd.FormatError, sd.UnsupportedError):
            pass
        except Exception as error:
            error.add_note(f"seed {seed}, from {case.name}")
            raise
    assert 0.1 < loaded / MUTATIONS < 0.9
