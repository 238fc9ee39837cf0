"""Loads mutated models. Each must give a graph or a refusal, in little time and memory.

The tests run a sample. For a longer run:

    python -m tests.serialization.onnx.fuzz 20000
"""

import contextlib
import random
import warnings

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor

import sdgraph as sd
from benchmarks.onnx_score import is_scored, node_tests
from sdgraph.serialization.onnx.converter_table import CONVERTERS
from tests.ops.record import Built, all_records
from tests.serialization.fuzz import main, mutate_bytes

AWKWARD = [0, 1, 2, 3, -1, -7, 1 << 20, (1 << 31) - 1, 1 << 40, (1 << 63) - 1, -(1 << 63)]
AWKWARD += [0.0, -1.0, 1e30, float("nan"), float("inf"), "", b""]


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


def lists_of(message):
    """Every repeated field in a message that is not empty."""
    for field, value in message.ListFields():
        if field.is_repeated:
            yield value
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from lists_of(inner)


def change_fields(model, rng):
    places = [*fields_of(model)]
    values = [getattr(x, key) if isinstance(key, str) else x[key] for x, key in places]
    for position in rng.sample(range(len(places)), rng.randint(1, 2)):
        (holder, key), old = places[position], values[position]
        pool = AWKWARD if rng.random() < 0.7 and not isinstance(old, str) else values + AWKWARD
        new = rng.choice([value for value in pool if type(value) is type(old)])
        with contextlib.suppress(ValueError):  # it is out of the field's range
            setattr(holder, key, new) if isinstance(key, str) else holder.__setitem__(key, new)


def change_structure(model, rng):
    """Drop or repeat an entry of a list, leave an input out, or change an op or the opset."""
    entries, nodes = rng.choice([*lists_of(model)]), model.graph.node
    match rng.randrange(6):
        case 0 if nodes:
            rng.choice(nodes).op_type = rng.choice(sorted(CONVERTERS))
        case 1:
            model.opset_import[0].version = rng.randrange(6, 30)
        case 2 if nodes and (inputs := rng.choice(nodes).input):
            inputs[rng.randrange(len(inputs))] = rng.choice(["", *inputs])
        case 3:
            entries.append(rng.choice(entries))
        case _:
            del entries[rng.randrange(len(entries))]


def with_numbers_as_fields(model):
    """Small tensors as lists of numbers, which `change_fields` can reach."""
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for tensor in [*constants, *model.graph.initializer]:
        if (array := onnx.numpy_helper.to_array(tensor)).size <= 8:
            numbers = array.ravel().tolist()
            plain = onnx.helper.make_tensor(tensor.name, tensor.data_type, array.shape, numbers)
            tensor.CopyFrom(plain)
    return model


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


class Fuzzer:
    """Each method in `KINDS` gives a sound model, to be mutated."""

    KINDS = ("node_test", "symbolic_node_test", "exported_record")

    def __init__(self, folder, cases=None):
        self.path = folder / "model.onnx"
        self.cases = [case for case in cases or node_tests() if is_scored(case)]
        self.records = [record for records in all_records().values() for record in records]

    def run(self, kind, seed):
        """Whether the file loaded."""
        rng = random.Random(seed)
        model, change = getattr(self, kind)(rng), rng.choice([change_fields, change_structure])
        if rng.random() < 0.2:
            self.path.write_bytes(mutate_bytes(model.SerializeToString(), rng))
        else:
            change(model, rng)
            self.path.write_bytes(model.SerializeToString())
        try:
            with warnings.catch_warnings(action="ignore"):
                return bool(sd.onnx.load(self.path, trainable=rng.random() < 0.3).outputs)
        except (sd.FormatError, sd.UnsupportedError):
            return False

    def node_test(self, rng):
        return with_integers_as_initialisers(rng.choice(self.cases))

    def symbolic_node_test(self, rng):
        model = self.node_test(rng)
        for declared in model.graph.input:
            for size in declared.type.tensor_type.shape.dim:
                if rng.random() < 0.5:
                    size.dim_param = f"n{size.dim_value}"
        return model

    def exported_record(self, rng):
        record = rng.choice(self.records)
        built = Built(record, rng.choice(record.cases), symbolic=rng.random() < 0.5)
        sd.onnx.save(built.with_gradients() if rng.random() < 0.3 else built.outputs, self.path)
        return with_numbers_as_fields(onnx.load(self.path))


if __name__ == "__main__":
    main(Fuzzer)
