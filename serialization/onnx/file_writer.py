"""Writes a model's file. Weights that protobuf has no room for go in a second file beside it."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from sdgraph.base.dtypes import Array
from sdgraph.base.shapes import Shape
from sdgraph.serialization.onnx.file_reader import MAX_PROTOBUF_BYTES
from sdgraph.serialization.onnx.graph_writer import Body, Tensor, Writer, element_type
from sdgraph.serialization.paths import replacing

#: The first to have `Gelu`.
OPSET = 20
#: A weight up to this size stays in the model, where shape inference can read it.
_SMALL_BYTES = 1024
#: More than a weight's entry takes, besides its name and its data.
_ENTRY_BYTES = 1024
#: Lets a runtime map each weight into memory, on any system.
_ALIGNMENT = 1 << 16


def write_model(writer: Writer, weights: Mapping[str, Array], path: Path) -> None:
    """Write the model, and any external data. Neither is replaced until both are written."""
    model, opsets = ModelProto(), [helper.make_opsetid("", OPSET)]
    model.producer_name = "sdgraph"
    model.ir_version = helper.find_min_ir_version_for(opsets)
    model.opset_import.extend(opsets)
    writer.main.prune(set())
    _Namer({*weights, *_given_names(writer.main)}).fill(model.graph, writer.main)
    needed = sum(x.nbytes + len(name.encode()) + _ENTRY_BYTES for name, x in weights.items())
    with replacing(path) as temporary:
        if model.ByteSize() + needed <= MAX_PROTOBUF_BYTES:
            for name, array in weights.items():
                _add_weight(model, name, array).raw_data = _bytes(array).tobytes()
            temporary.write_bytes(model.SerializeToString())
            return
        location = f"{path.name}.data"
        with replacing(path.with_name(location)) as data, data.open("wb") as file:
            for name, array in weights.items():
                _store(_add_weight(model, name, array), array, file, location)
            temporary.write_bytes(model.SerializeToString())


def _add_weight(model: ModelProto, name: str, array: Array) -> TensorProto:
    kind = element_type(array.dtype)
    return model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)


def _bytes(array: Array) -> Array:
    return np.ravel(array.astype(array.dtype.newbyteorder("<"), copy=False)).view(np.uint8)


def _store(tensor: TensorProto, array: Array, file: BinaryIO, location: str) -> None:
    if array.nbytes <= _SMALL_BYTES:
        tensor.raw_data = _bytes(array).tobytes()
        return
    file.write(bytes(-file.tell() % _ALIGNMENT))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", file.tell()), ("length", array.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(_bytes(array).data)


def _given_names(body: Body) -> Iterator[str]:
    yield from (tensor.name for tensor, _ in body.inputs)
    yield from (tensor.name for step in body.steps.values() for tensor in step.outputs)


class _Namer:
    """Makes the protos of bodies, and gives each tensor that lacks a name one that is not taken."""

    def __init__(self, taken: set[str]) -> None:
        self._taken, self._numbers = taken, itertools.count()

    def name(self, tensor: Tensor, stem: str) -> str:
        while not tensor.name:
            name = f"{stem}_{next(self._numbers)}"
            tensor.name = "" if name in self._taken else name
        return tensor.name

    def fill(self, graph: GraphProto, body: Body) -> GraphProto:
        graph.name = f"graph_{next(self._numbers)}"
        graph.input.extend(self._declared(*entry) for entry in body.inputs)
        for op_type, inputs, outputs, attributes in body.steps.values():
            settings = {key: self._attribute(value) for key, value in attributes.items()}
            label = f"{op_type}_{next(self._numbers)}"
            settings["name"] = f"{label}: {settings['name']}" if "name" in settings else label
            reads = ["" if x is None else x.name for x in inputs]
            writes = [self.name(y, op_type.lower()) for y in outputs]
            graph.node.append(helper.make_node(op_type, reads, writes, **settings))
        graph.output.extend(self._declared(*entry) for entry in body.outputs)
        return graph

    def _declared(self, tensor: Tensor, shape: Shape) -> Any:
        sizes = [size if isinstance(size, int) else str(size) for size in shape]
        name = self.name(tensor, "argument")
        return helper.make_tensor_value_info(name, element_type(tensor.dtype), sizes)

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body):
            return self.fill(GraphProto(), value)
        return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
