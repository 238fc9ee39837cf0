"""Converts between what users' functions take and return, and flat lists of variables."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sdgraph.base.dims import Dim
from sdgraph.base.dtypes import bool_, require_dtype
from sdgraph.base.errors import DTypeError, GraphError
from sdgraph.base.shapes import require_equal
from sdgraph.graph.graph import Graph
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import as_variable, graph_of, is_scalar
from sdgraph.graph.tape import graph_being_built
from sdgraph.graph.variable import Variable
from sdgraph.ops.layout.views import expect_shape, reshape


class Form:
    """The nesting of tuples, lists and dicts around some values. None holds no value."""

    def __init__(self, nested: Any) -> None:
        self.values: list[Any] = []
        self._outline = _mapped(nested, self._take)

    def _take(self, value: Any) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def variables(self, graph: Graph) -> list[Variable]:
        """The values, as variables of `graph`."""
        return [as_variable(value, graph) for value in self.values]

    def pack(self, values: Variables) -> Any:
        """`values` in this nesting."""
        return _mapped(self._outline, values.__getitem__)

    def match(self, nested: Any, models: Variables, what: str) -> list[Variable]:
        """The values of `nested`, which must have this nesting and the types of `models`."""
        values = list(_align(self._outline, nested, what))
        return [_with_type(value, model, what) for value, model in zip(values, models, strict=True)]


def _mapped(nested: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(nested, Mapping):
        return {key: _mapped(item, change) for key, item in nested.items()}
    if isinstance(nested, tuple | list):
        return _like(nested, [_mapped(item, change) for item in nested])
    return None if nested is None else change(nested)


def refilled(nested: Any, values: Iterator[Any]) -> Any:
    """`nested` with its values replaced in order. An unchanged container stays the same object."""
    if not isinstance(nested, Mapping | tuple | list):
        return None if nested is None else next(values)
    old = list(nested.values() if isinstance(nested, Mapping) else nested)
    new = [refilled(item, values) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return nested
    if not isinstance(nested, Mapping):
        return _like(nested, new)
    result = copy.copy(nested) if isinstance(nested, dict) else {}
    result.update(zip(nested, new, strict=True))
    return result


def _like(model: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    return getattr(model, "_make", type(model))(items)


def _align(outline: Any, nested: Any, what: str) -> Iterator[Any]:
    if isinstance(outline, dict) and isinstance(nested, Mapping) and set(outline) == set(nested):
        outline, nested = list(outline.values()), [nested[key] for key in outline]
    if isinstance(outline, tuple | list) and isinstance(nested, tuple | list):
        if len(outline) == len(nested):
            for pair in zip(outline, nested, strict=True):
                yield from _align(*pair, what)
            return
    elif isinstance(outline, int) and not isinstance(nested, Mapping | tuple | list | None):
        yield nested
        return
    elif outline is None and nested is None:
        return
    expected = "one value" if isinstance(outline, int) else f"values nested as in {outline}"
    raise GraphError(f"{what} must be {expected}, got {nested!r:.200}")


def _with_type(value: Any, model: Variable, what: str) -> Variable:
    if is_scalar(value):
        return model.graph.literal(value, model.dtype, model.shape)
    variable = as_variable(value, model.graph)
    if variable.dtype != model.dtype:
        raise DTypeError(
            f"{what} must be {model.dtype}, got {variable}; use astype, or write 0.0 for 0"
        )
    return expect_shape(variable, model.shape, what)


def as_flag(value: Any, graph: Graph, what: str) -> Variable:
    """A condition with one element, as a bool scalar."""
    flag = as_variable(value, graph)
    require_dtype(flag.dtype, (bool_,), f"the dtype of {what}")
    require_equal(flag.size, 1, f"{what} must have one element (see sd.where, sd.all and sd.any)")
    return reshape(flag, ()) if flag.shape else flag


def find_graph(values: list[Any], *functions: Callable[..., Any]) -> Graph:
    """The graph of `values`. If they are all numbers, that of what the functions refer to."""
    if graph_being_built() is None and not any(isinstance(x, Variable | Dim) for x in values):
        scopes = [inspect.getclosurevars(f) for f in functions if inspect.isfunction(f)]
        values = [
            x for scope in scopes for x in (*scope.nonlocals.values(), *scope.globals.values())
        ]
        return graph_of(*values, graph=next((x for x in values if isinstance(x, Graph)), None))
    return graph_of(*values)
