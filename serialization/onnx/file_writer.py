"""Writes a model's file. Weights that protobuf has no room for go in a second file beside it."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from sdgraph.base.dtypes import Array
from sdgraph.base.shapes import Shape
from sdgraph.serialization.atomic_files import replacing
from sdgraph.serialization.onnx.file_reader import MAX_PROTOBUF_BYTES
from sdgraph.serialization.onnx.graph_writer import Body, Tensor, Writer, element_type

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
    writer.main.prune(set())
    graph = _ProtoBuilder({*weights, *_given_names(writer.main)}).fill(GraphProto(), writer.main)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model_gen_version(graph, producer_name="sdgraph", opset_imports=opsets)
    needed = sum(x.nbytes + len(name.encode()) + _ENTRY_BYTES for name, x in weights.items())
    location, file = f"{path.name}.data", None
    with replacing(path) as temporary, ExitStack() as stack:
        if model.ByteSize() + needed > MAX_PROTOBUF_BYTES:
            data_path = stack.enter_context(replacing(path.with_name(location)))
            file = stack.enter_context(data_path.open("wb"))
        for name, array in weights.items():
            kind = element_type(array.dtype)
            tensor = model.graph.initializer.add(name=name, data_type=kind, dims=array.shape)
            data = np.ravel(array.astype(array.dtype.newbyteorder("<"), copy=False)).view(np.uint8)
            if file is None or data.size <= _SMALL_BYTES:
                tensor.raw_data = data.tobytes()
            else:
                _write_external(tensor, data, file, location)
        temporary.write_bytes(model.SerializeToString())


def _write_external(tensor: TensorProto, data: Array, file: BinaryIO, location: str) -> None:
    """Append a weight's bytes to the external data file, and point `tensor` at them."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", file.tell()), ("length", data.size)):
        tensor.external_data.add(key=key, value=str(value))
    file.write(data.data)


def _given_names(body: Body) -> Iterator[str]:
    yield from (tensor.name for tensor, _ in body.inputs)
    yield from (tensor.name for step in body.steps.values() for tensor in step.outputs)


class _ProtoBuilder:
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
