"""Works out the types of a new node's outputs, with no data and no device."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from sdgraph.base.dtypes import as_dtype
from sdgraph.base.errors import DTypeError, GraphError, ShapeError
from sdgraph.base.shapes import (
    ArrayType,
    Requirement,
    as_shape,
    collect_requirements,
    require_at_least,
    require_shape,
)
from sdgraph.graph.op import Op, Variables
from sdgraph.graph.tape import expanding, on_behalf_of, on_new_tape, with_arguments
from sdgraph.graph.variable import Node, Variable

if TYPE_CHECKING:
    from sdgraph.graph.graph import Graph

_type_of = operator.attrgetter("shape", "dtype")


class Inferred(NamedTuple):
    """What is known of a node before it exists."""

    types: list[ArrayType]
    requirements: tuple[Requirement, ...]
    random: bool


def infer(graph: Graph, op: Op, inputs: Variables, like: Node | None) -> Inferred:
    """Apply the op's own rules, and try its expansion if that is what will run."""
    if like is not None and like.op is op and like.outputs[0].graph is graph:
        before, after = (list(map(_type_of, side)) for side in (like.inputs, inputs))
        if before == after:
            return Inferred(_types(like.outputs), like.requirements, like.stream is not None)
    _check_arity(type(op), len(inputs))
    expands = op.defines("expand") and not op.has_kernel(inputs)
    has_rules = op.defines("infer_shapes") and op.defines("infer_dtypes")
    with collect_requirements() as requirements:
        declared = _declared_types(op, inputs) if has_rules or not expands else None
        if not expands and declared is not None:
            return Inferred(declared, tuple(requirements), False)
        streams = itertools.count()
        with on_new_tape(graph, "scratch") as tape:
            types = _types(_expansion(graph, op, inputs, streams.__next__))
        if declared is not None:
            _check_agreement(declared, types)
    requirements += [requirement for node in tape.nodes for requirement in node.requirements]
    return Inferred(declared or types, tuple(dict.fromkeys(requirements)), next(streams) > 0)


def expand_node(node: Node, inputs: Variables) -> Variables:
    """Add the pieces of a composite node to the current tape, on `inputs`."""
    # Their random streams follow from the node's, so they are the same in every expansion.
    digests = (hashlib.sha256(f"{node.stream}/{n}".encode()).digest() for n in itertools.count())
    streams = (int.from_bytes(digest[:8], "little") >> 1 for digest in digests)
    with on_behalf_of(node) as tape:
        return _expansion(tape.graph, node.op, inputs, streams.__next__)


@contextmanager
def independent(graph: Graph, op: Op, *groups: Variables) -> Iterator[list[list[Variable]]]:
    """The arguments for a method of `op`, which `sd.grad` takes as unrelated inside the block.

    An op is a function of its inputs' values, even if one input is another, or is made from it.
    An op whose rules never call `sd.grad` gets them as they are.
    """
    arguments = [list(group) for group in groups]
    seen: set[Variable] = set()
    for group in arguments if not op.rules_are_plain else ():
        for position, x in enumerate(group):
            while x in seen and x.dtype.kind == "f":
                group[position] = x = +x
            seen.add(x)
    with with_arguments(graph, seen):
        yield arguments


def _types(variables: Variables) -> list[ArrayType]:
    return [ArrayType(variable.shape, variable.dtype) for variable in variables]


def _expansion(graph: Graph, op: Op, inputs: Variables, streams: Callable[[], int]) -> Variables:
    with expanding(graph, streams), independent(graph, op, inputs) as (arguments,):
        outputs = op.expand(*arguments)
    if not _is_list(outputs, Variable):
        raise GraphError(f"expand must return a list of variables, got {outputs!r}")
    return outputs


def _declared_types(op: Op, inputs: Variables) -> list[ArrayType]:
    dtypes = op.infer_dtypes(*(x.dtype for x in inputs))
    if not _is_list(dtypes, object):
        raise DTypeError(f"infer_dtypes must return a list with one dtype per output, got {dtypes}")
    shapes = op.infer_shapes(*(x.shape for x in inputs))
    if not _is_list(shapes, Sequence) or len(shapes) != len(dtypes):
        raise ShapeError(f"infer_shapes must return a list of {len(dtypes)} shapes, got {shapes}")
    types = [ArrayType(as_shape(s), as_dtype(d)) for s, d in zip(shapes, dtypes, strict=True)]
    for shape, _ in types:
        for size in shape:
            if not isinstance(size, int) or size < 0:
                require_at_least(size, 0, f"the output's shape {shape} has a negative size")
    return types


def _check_agreement(declared: list[ArrayType], expanded: list[ArrayType]) -> None:
    if [type_.dtype for type_ in declared] != [type_.dtype for type_ in expanded]:
        raise DTypeError(f"the rules give {declared}, but the expansion gives {expanded}")
    for ours, theirs in zip(declared, expanded, strict=True):
        require_shape(theirs.shape, ours.shape, "by infer_shapes, the expansion")


def _is_list(value: object, of: type) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(x, of) for x in value)


def _check_arity(op_class: Any, count: int) -> None:
    least, most = _arity(op_class)
    if not least <= count <= most:
        more = "" if least == most else f" to {most}" if most < 1e9 else " or more"
        raise GraphError(f"it takes {least}{more} inputs, got {count}")


@cache
def _arity(cls: Any) -> tuple[int, float]:
    """The least and most inputs that all of the op's own methods accept."""
    if cls.arity is not None:
        return cls.arity, cls.arity
    names = ("infer_dtypes", "infer_shapes", "expand", "expression", "reference")
    ranges = [_positional_range(getattr(cls, name)) for name in names if hasattr(cls, name)]
    return max(least for least, _ in ranges), min(most for _, most in ranges)


def _positional_range(method: Callable[..., Any]) -> tuple[int, float]:
    parameters = list(inspect.signature(method).parameters.values())[1:]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unbounded = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
    return sum(p.default is p.empty for p in named), float("inf") if unbounded else len(named)
