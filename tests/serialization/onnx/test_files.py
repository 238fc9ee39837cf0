"""External data, limits, and damaged files."""

import numpy as np
import onnx
import pytest

import sdgraph as sd
from tests.serialization.onnx.fuzz import Fuzzer
from tests.serialization.onnx.models import floats, parse
from tests.serialization.systems import posix_only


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


@posix_only
def test_a_model_and_its_data_may_be_links_into_one_store(tmp_path):
    blob = save_with_data_in(tmp_path / "blobs", "data")
    (tmp_path / "blobs/0123").write_bytes(floats(3, 2).tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/model.onnx").symlink_to(blob)
    (tmp_path / "snapshot/data").symlink_to("../blobs/0123")
    found = sd.onnx.load(tmp_path / "snapshot/model.onnx")["w"].value
    np.testing.assert_array_equal(found, floats(3, 2))


@pytest.mark.parametrize(
    "location", ["../other", "sub/../../other", "{outside}", pytest.param("link", marks=posix_only)]
)
def test_external_data_outside_the_folder_is_not_read(tmp_path, location):
    (tmp_path / "other").write_bytes(floats(3, 2).tobytes())
    path = save_with_data_in(tmp_path / "model", location.format(outside=tmp_path / "other"))
    if location == "link":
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


@pytest.mark.parametrize("kind", Fuzzer.KINDS)
def test_a_mutated_model_gives_a_graph_or_a_clear_error(kind, node_cases, tmp_path):
    fuzzer, count = Fuzzer(tmp_path, node_cases.values()), 400 if kind == "node_test" else 40
    assert 0 < sum(fuzzer.run(kind, seed) for seed in range(count)) < count


@pytest.mark.parametrize("suffix", ["onnx", "data", "sdg", "safetensors", "npz"])
def test_a_git_lfs_pointer_is_named_as_one(g, tmp_path, suffix):
    model = save_with_data_in(tmp_path, "model.data")
    path = model.with_suffix(f".{suffix}")
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{64 * 'a'}\nsize 24\n")
    with pytest.raises(sd.FormatError, match=f"{path.name} is only a Git LFS pointer"):
        if suffix in ("onnx", "data"):
            sd.onnx.load(model)
        elif suffix == "sdg":
            sd.load(path)
        else:
            sd.load_weights(g, path)


def test_exporting_under_the_suffix_of_another_format_warns(g, tmp_path):
    with pytest.warns(UserWarning, match=r"\.sdg files are written by sd\.save"):
        sd.onnx.save(-g.placeholder("x", ()), tmp_path / "model.sdg")
