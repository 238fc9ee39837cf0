"""Converts the nodes of a graph, a subgraph or a function, in order.

A node is a local function, which is inlined; or it folds on the host; or its converter builds it;
or the standard's function body for it is inlined. Whatever goes wrong is reported with the node.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper
from onnx.defs import OpSchema

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import FormatError, LimitError, UnsupportedError
from sdgraph.graph.graph import Graph
from sdgraph.serialization.onnx import schemas
from sdgraph.serialization.onnx.constant_folding import fold
from sdgraph.serialization.onnx.converter_table import Converter, DeclinedError
from sdgraph.serialization.onnx.file_reader import (
    MAX_RANK,
    as_text,
    read_sparse_tensor,
    read_tensor,
)
from sdgraph.serialization.onnx.import_values import Origin, Value
from sdgraph.serialization.onnx.support_check import (
    FunctionKey,
    function_key,
    require_within_limits,
)

Values = Sequence[Value | None]


@dataclass
class Import:
    """The state that all the scopes of one import share."""

    graph: Graph
    path: Path | None
    functions: Mapping[FunctionKey, FunctionProto]
    node_count: int = 0

    def initializers(self, graph: GraphProto) -> Iterator[tuple[str, Array]]:
        """The arrays that a graph holds, by name."""
        for tensor in graph.initializer:
            yield as_text(tensor.name), read_tensor(tensor, self.path)
        for sparse in graph.sparse_initializer:
            yield as_text(sparse.values.name), read_sparse_tensor(sparse, self.path)


@dataclass(frozen=True)
class Scope:
    """The names that are visible in a graph, a subgraph or a function.

    Attributes:
        arguments: the attributes of the function call that the nodes are inside.
    """

    model: Import
    opsets: schemas.Opsets
    names: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0

    def define(self, name: str, value: Value | None) -> None:
        """Give a value a name that is new in this scope."""
        if as_text(name) in self.names.maps[0]:
            raise FormatError(f"the name {name!r} is defined twice")
        self.names[name] = value

    def look_up(self, name: str) -> Value | None:
        """The value of a name. The empty name stands for an input that is left out."""
        if name and name not in self.names:
            raise FormatError(f"{name!r} is used before it is defined")
        return self.names[name] if name else None

    def run(self, nodes: Sequence[NodeProto]) -> None:
        """Convert the nodes, and define their outputs."""
        for node in nodes:
            self.model.node_count += 1
            require_within_limits(self.model.node_count, self.depth)
            with _naming_the_node(node), np.errstate(all="ignore"):
                outputs = self._convert(self._resolved(node), [*map(self.look_up, node.input)])
                if any(node.output[len(outputs) :]):
                    raise UnsupportedError(f"only {len(outputs)} of its outputs are supported")
                for name, value in zip(node.output, outputs, strict=False):
                    if value is not None and value.ndim > MAX_RANK:
                        raise UnsupportedError(f"a tensor may have {MAX_RANK} axes")
                    if name:
                        self.define(name, value)

    def _resolved(self, node: NodeProto) -> NodeProto:
        """The node, with the caller's attributes in place of references to them."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        resolved = NodeProto()
        resolved.CopyFrom(node)
        del resolved.attribute[:]
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            if (found := self.arguments.get(reference) if reference else attribute) is not None:
                if reference and found.type == AttributeProto.GRAPH:
                    raise UnsupportedError("a subgraph cannot be passed to a function")
                resolved.attribute.append(found)
                resolved.attribute[-1].name = as_text(attribute.name)
        return resolved

    def _convert(self, node: NodeProto, inputs: Values) -> Values:
        given = {as_text(attribute.name): attribute for attribute in node.attribute}
        if (function := self.model.functions.get(function_key(node))) is not None:
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._inline(function, inputs, defaults | given)
        if (schema := schemas.find_schema(node, self.opsets)) is None:
            raise UnsupportedError("the op is not supported")
        schemas.check_node(schema, node, inputs)
        try:
            if (converter := schemas.find_converter(schema)) is None:
                raise DeclinedError("the op is not supported")
            return self._apply(converter, schema, given, inputs, len(node.output))
        except DeclinedError:
            if not schemas.has_body(schema):
                raise
        body = schemas.function_body(schema, node, inputs, self.opsets)
        return self._inline(body, inputs, schemas.default_attributes(schema) | given)

    def _apply(
        self,
        converter: Converter,
        schema: OpSchema,
        given: Mapping[str, AttributeProto],
        inputs: Values,
        count: int,
    ) -> Values:
        defaults = {name: self._decode(x) for name, x in schemas.default_attributes(schema).items()}
        own = {name: self._decode(x) for name, x in given.items() if not name.startswith("__")}
        changed = {name for name in own if name not in defaults or own[name] != defaults[name]}
        call = Origin(schema.name, schema.since_version, inputs, defaults | own)

        def convert(graph: Graph, values: Values) -> list[Value | None]:
            context = {"op_type": call.op, "version": call.version, "outputs": count}
            return converter(values, call.attributes, changed, context | {"graph": graph})

        known = fold(self.model.graph, call, converter, convert)
        weights = frozenset().union(*(value.weights for value in inputs if value is not None))
        if known is not None and not weights:
            return known
        outputs = convert(self.model.graph, inputs)
        for position, value in enumerate(outputs):
            if value is not None and value.origin is None and value not in inputs:
                value.origin = call
                if known is not None:
                    value.known, value.weights = known[position].known, weights
        return outputs

    def _inline(
        self, function: FunctionProto, inputs: Values, arguments: Mapping[str, AttributeProto]
    ) -> Values:
        if any(value is not None for value in inputs[len(function.input) :]):
            raise FormatError(f"its function takes {len(function.input)} inputs, got {len(inputs)}")
        opsets = {**self.opsets, **schemas.read_opsets(function.opset_import)}
        inner = Scope(self.model, opsets, ChainMap(), arguments, self.depth + 1)
        for position, name in enumerate(function.input):
            inner.define(name, inputs[position] if position < len(inputs) else None)
        inner.run(function.node)
        # A standard body leaves out the optional outputs that its node does not ask for.
        return [inner.names.get(name) for name in function.output]

    def _decode(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return read_tensor(attribute.t, self.model.path)
            case AttributeProto.SPARSE_TENSOR:
                return read_sparse_tensor(attribute.sparse_tensor, self.model.path)
            case AttributeProto.GRAPH:
                return Body(attribute.g, self)
            case AttributeProto.STRING:
                return as_text(attribute.s)
            case AttributeProto.STRINGS:
                return [as_text(text) for text in attribute.strings]
        return helper.get_attribute_value(attribute)


@dataclass(frozen=True)
class Body:
    """A subgraph, as the converter of its op sees it: a function from values to values."""

    graph: GraphProto
    outer: Scope

    def __call__(self, *inputs: Value) -> list[Value]:
        graph, model = self.graph, self.outer.model
        if len(inputs) != len(graph.input):
            raise FormatError(
                f"its subgraph must take {len(inputs)} inputs, not {len(graph.input)}"
            )
        scope = replace(self.outer, names=self.outer.names.new_child(), depth=self.outer.depth + 1)
        for name, array in model.initializers(graph):
            scope.define(name, Value.on_host(model.graph, array))
        for declared, value in zip(graph.input, inputs, strict=True):
            scope.define(declared.name, value)
        scope.run(graph.node)
        return graph_outputs(scope, graph)


def graph_outputs(scope: Scope, graph: GraphProto) -> list[Value]:
    """The outputs of a graph whose nodes have been converted."""
    outputs = [scope.look_up(declared.name) for declared in graph.output]
    if None in outputs:
        raise FormatError(f"an output of the graph {graph.name!r} has no value")
    return [value for value in outputs if value is not None]


def _describe(node: NodeProto) -> str:
    return f"{node.op_type!s} {node.name or next(iter(node.output), '')!r}"


@contextmanager
def _naming_the_node(node: NodeProto) -> Iterator[None]:
    """Put the node's name in any error. An ordinary Python error means that the node is invalid."""
    try:
        yield
    except LimitError as error:
        raise UnsupportedError(f"{_describe(node)}: {error}") from error
    except (UnsupportedError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        if isinstance(error, FormatError | UnsupportedError):
            error.args = (f"{_describe(node)}: {error}",)
            raise
        raise FormatError(f"{_describe(node)} is not a valid node: {error}") from error
