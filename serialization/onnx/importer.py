"""Turns a model into a graph that has its inputs, weights and outputs, under their own names."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, ModelProto, TensorShapeProto, ValueInfoProto

from sdgraph import ops
from sdgraph.base.dtypes import FLOATS, Array, DType, to_array
from sdgraph.base.errors import ConfigError, FormatError, UnsupportedError
from sdgraph.compiler.program import select
from sdgraph.graph import axis_roles
from sdgraph.graph.graph import Graph
from sdgraph.graph.registry import suggest
from sdgraph.graph.variable import Variable
from sdgraph.serialization.atomic_files import PathLike
from sdgraph.serialization.npz import Member
from sdgraph.serialization.onnx import converters  # noqa: F401  (it fills the table)
from sdgraph.serialization.onnx.file_reader import MAX_RANK, as_text, element_dtype, read_model
from sdgraph.serialization.onnx.import_values import (
    NotKnownError,
    Value,
    ValueList,
    Weight,
    require_supported,
)
from sdgraph.serialization.onnx.schemas import read_opsets
from sdgraph.serialization.onnx.scope import Import, Scope, graph_outputs
from sdgraph.serialization.onnx.support_check import check_support, local_functions

DeclaredShape = Sequence[int | str | None]


def import_model(
    source: PathLike | ModelProto,
    trainable: bool,
    shapes: Mapping[str, DeclaredShape],
    values: Mapping[str, ArrayLike],
) -> Graph:
    """See `sd.onnx.load`."""
    model, path = read_model(source)
    check_support(model)
    graph = Graph()
    scope = Scope(Import(graph, path, local_functions(model)), read_opsets(model.opset_import))
    _require_inputs(model.graph, shapes, values)
    unread = values.keys() - set(_read_names(model.graph))
    values = {name: values[name] for name in values if name not in unread}
    _add_inputs(scope, [x for x in fed_inputs(model.graph) if x.name not in unread], shapes, values)
    weights = _add_initializers(scope, model.graph, values)
    scope.run(model.graph.node)
    _record_axis_roles(weights, model.graph)
    _name_results(scope, model.graph)
    if trainable:
        read = set(select(graph, graph.outputs, {}).leaves())
        for weight in weights:
            if weight.variable in read and _is_trainable(weight):
                weight.variable.unfreeze()
    return graph


def fed_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that have no initialiser. Old models list their weights as inputs too."""
    held = {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}
    return [declared for declared in graph.input if declared.name not in held]


def declared_type(declared: ValueInfoProto) -> tuple[DType, DeclaredShape | None]:
    """The dtype of an input, and its shape if the model gives one."""
    if not as_text(declared.name) or declared.type.WhichOneof("value") is None:
        raise FormatError(f"the input {declared.name!r} lacks a name or a type")
    if not declared.type.HasField("tensor_type"):
        raise UnsupportedError(f"the input {declared.name!r} must be a tensor")
    tensor = declared.type.tensor_type
    if len(tensor.shape.dim) > MAX_RANK:
        raise UnsupportedError(f"the input {declared.name!r} may have {MAX_RANK} axes")
    shape = [*map(_declared_size, tensor.shape.dim)] if tensor.HasField("shape") else None
    return require_supported(element_dtype(tensor.elem_type)), shape


def _declared_size(size: TensorShapeProto.Dimension) -> int | str | None:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return None if size.dim_param in ("", "?", "None") else as_text(size.dim_param)


def _require_inputs(
    source: GraphProto, shapes: Mapping[str, object], values: Mapping[str, object]
) -> None:
    for given, inputs in ((shapes, fed_inputs(source)), (values, source.input)):
        known = [as_text(declared.name) for declared in inputs]
        for name in given.keys() - set(known):
            raise ConfigError(f"{name!r} is not among the inputs {known}{suggest(name, known)}")


def _read_names(source: GraphProto) -> Iterator[str]:
    """The names that a graph or one of its subgraphs returns or computes with."""
    yield from (declared.name for declared in source.output)
    for node in source.node:
        yield from node.input
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _read_names(attribute.g)


def _add_inputs(
    scope: Scope,
    fed: Sequence[ValueInfoProto],
    shapes: Mapping[str, DeclaredShape],
    values: Mapping[str, ArrayLike],
) -> None:
    graph = scope.model.graph
    for declared in fed:
        name, (dtype, shape) = declared.name, declared_type(declared)
        if name in scope.names:
            raise FormatError(f"the input {name!r} is declared twice")
        if name in values:
            value = Value.on_host(graph, _given(name, values[name], shapes.get(name, shape), dtype))
            _require_fit(name, shape, value.shape)
        elif (chosen := shapes.get(name, shape)) is not None:
            value = Value.of(graph.placeholder(name, chosen, dtype))
            _require_fit(name, shape, chosen)
        else:
            message = f"the input {name!r} has no shape; give it one with load(..., shapes=)"
            raise NotKnownError(message, symbols=[name])
        scope.define(name, value)


def _given(name: str, data: ArrayLike, declared: DeclaredShape | None, dtype: DType) -> Array:
    """Copy a value from `values=`. A heavily compressed one is unpacked only if it fits."""
    if isinstance(data, Member) and data.outgrows_file and declared is not None:
        pairs = zip(declared, data.shape, strict=False)
        if len(declared) != len(data.shape) or any(isinstance(n, int) and n < m for n, m in pairs):
            raise ConfigError(
                f"the input {name!r} has the shape {tuple(declared)}, got {data.shape}"
            )
    return to_array(data, dtype).copy()


def _require_fit(name: str, declared: DeclaredShape | None, given: Sequence[object]) -> None:
    """Check a given shape's rank only, since many models work at sizes that they do not declare."""
    if declared is not None and len(declared) != len(given):
        raise ConfigError(f"the input {name!r} has the shape {tuple(declared)}, got {tuple(given)}")


def _add_initializers(
    scope: Scope, source: GraphProto, values: Mapping[str, ArrayLike]
) -> list[Weight]:
    graph, weights = scope.model.graph, []
    for name, array in scope.model.initializers(source):
        if not name or name in scope.names:
            raise FormatError(f"an initialiser has the name {name!r}, which is empty or taken")
        if name in values:
            array = _given(name, values[name], array.shape, array.dtype)
        if array.dtype in FLOATS:
            leaf = graph.add_leaf("constant", name, array.shape, array.dtype, array)
            weights.append(Weight(leaf))
            value = Value.of(leaf)
            value.known, value.weights = array, frozenset(weights[-1:])
        else:
            value = Value.on_host(graph, array)
            value.name = name
        scope.define(name, value)
    return weights


def _record_axis_roles(weights: list[Weight], source: GraphProto) -> None:
    """Note what the axes of a weight are for, where its only reader has PyTorch's order.

    The weight of a `MatMul` gets no roles, since an exporter may or may not have transposed it.
    """
    reads = Counter(_read_names(source))
    by_name = {x.variable.name: x.variable for x in weights if reads[x.variable.name] == 1}
    for node in source.node:
        names = node.input[:1] if node.op_type == "Gather" else node.input[1:2]
        for weight in (by_name[name] for name in names if name in by_name):
            flags = {attribute.name for attribute in node.attribute if attribute.i}
            kernel = ("kernel",) * (weight.ndim - 2)
            roles = {
                "Conv": ("out", "in", *kernel),
                "ConvTranspose": ("in", "group_out", *kernel),
                "Gemm": ("out", "in") if "transB" in flags else (),
                "Gather": () if "axis" in flags else axis_roles.TABLE,
            }.get(node.op_type)
            if roles and len(roles) == weight.ndim:
                weight._axis_roles = roles


def _is_trainable(weight: Weight) -> bool:
    """Whether it is a real weight, and not an exponent, an epsilon or a mask of infinities."""
    assert weight.variable.cell is not None
    array: Array = weight.variable.cell.read()
    return not weight.fixed and array.ndim > 0 and bool(np.isfinite(array).all())


def _name_results(scope: Scope, source: GraphProto) -> None:
    """Give the outputs their ONNX names, and then the intermediate variables theirs."""
    graph = scope.model.graph
    named = {
        leaf for leaf in graph.leaves if (x := scope.names.get(leaf.name)) and x.computed is leaf
    }

    def claim(variable: Variable, name: str) -> None:
        if name in graph and graph[name] is not variable:  # one of our generated names, by chance
            graph[name].rename(graph.names.generate(name))
        named.add(variable.rename(name))

    for declared, value in zip(source.output, graph_outputs(scope, source), strict=True):
        if isinstance(value, ValueList):
            raise UnsupportedError(f"the output {declared.name!r} must be a tensor")
        if declared.name not in graph or graph[declared.name] not in named:
            variable = value.variable()
            _check_output(declared, variable)
            shared = variable in named or value.computed is None
            claim(ops.astype(variable, variable.dtype) if shared else variable, declared.name)
        graph.outputs.append(graph[declared.name])
    for name, found in scope.names.items():
        if name and found is not None and found.computed is not None:
            taken = name in graph and graph[name] in named
            if found.computed not in named and found.computed.dtype == found.dtype and not taken:
                claim(found.computed, name)


def _check_output(declared: ValueInfoProto, variable: Variable) -> None:
    element_type = declared.type.tensor_type.elem_type
    if element_type and (dtype := element_dtype(element_type)) != variable.dtype:
        raise FormatError(f"the output {declared.name!r} is {variable.dtype}, but declares {dtype}")
