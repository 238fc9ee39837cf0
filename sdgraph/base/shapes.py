"""Shapes, axes, and requirements on sizes.

A requirement that is plainly false raises at once. One that depends on the feeds is collected by
the node under construction, and checked when the sizes are known.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from sdgraph.base.dims import Dim, Size, Sizes, evaluate, is_nonnegative
from sdgraph.base.dtypes import DType
from sdgraph.base.errors import AxisError, ShapeError

Shape = tuple[Size, ...]
ShapeLike = Size | Sequence[Size]
Axes = int | Sequence[int] | None


class ArrayType(NamedTuple):
    """A shape and a dtype."""

    shape: Shape
    dtype: DType


class Requirement(NamedTuple):
    """`left == right`, or `left >= right`, which only the feeds can decide."""

    left: Size
    right: Size
    exact: bool
    message: str

    def holds(self, sizes: Sizes) -> bool:
        """Whether these sizes meet it."""
        difference = evaluate(self.left - self.right, sizes)
        return difference == 0 if self.exact else difference >= 0


_collected: ContextVar[list[Requirement] | None] = ContextVar("requirements", default=None)


@contextmanager
def collect_requirements() -> Iterator[list[Requirement]]:
    """Gather the requirements that cannot be decided inside the block."""
    found: list[Requirement] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


def require_equal(left: Size, right: Size, message: str) -> Size:
    """Require that two sizes are equal, and return the simpler one. For use in `infer_shapes`."""
    if left != right:
        if is_nonnegative(left - right - 1) or is_nonnegative(right - left - 1):
            raise ShapeError(f"{message}: {left} is not {right}")
        defer(Requirement(left, right, True, message))
    return right if isinstance(right, int) else left


def require_at_least(left: Size, right: Size, message: str) -> None:
    """Require that `left >= right`. For use in `infer_shapes`."""
    if not is_nonnegative(left - right):
        if is_nonnegative(right - left - 1):
            raise ShapeError(f"{message}: {left} is less than {right}")
        defer(Requirement(left, right, False, message))


def require_shape(found: Shape, expected: Shape, what: str) -> None:
    """Require that two shapes are equal. For use in `infer_shapes`."""
    message = f"{what} must have shape {expected}, got {found}"
    if len(found) != len(expected):
        raise ShapeError(message)
    for left, right in zip(found, expected, strict=True):
        require_equal(left, right, message)


def require_rank(shape: Shape, rank: int, what: str) -> None:
    """Raise `ShapeError` unless `shape` has `rank` axes."""
    if len(shape) != rank:
        raise ShapeError(f"{what} must have {rank} axes, got shape {shape}")


def defer(*requirements: Requirement) -> None:
    """Leave requirements with the node under construction."""
    found = _collected.get()
    if found is not None:
        found += requirements


def as_size(size: Any) -> Size:
    """`size` as a Python int or a `Dim`."""
    try:
        return size if isinstance(size, Dim) else operator.index(size)
    except TypeError:
        raise ShapeError(f"a size must be an int or a symbolic dim, got {size!r}") from None


def as_shape(shape: ShapeLike) -> Shape:
    """`shape` as a tuple of sizes. A single size is a shape with one axis."""
    return tuple(map(as_size, shape)) if isinstance(shape, Iterable) else (as_size(shape),)


def size_of(shape: Iterable[Size]) -> Size:
    """The number of elements."""
    total: Size = 1
    for size in shape:
        total = total * size
    return total


def evaluate_shape(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    """`shape` with the values of its symbols filled in."""
    return tuple(evaluate(size, sizes) for size in shape)


def static(shape: Shape) -> tuple[int, ...]:
    """A shape that is known to have no symbols, as ints."""
    return evaluate_shape(shape, {})


def as_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    try:
        axis = operator.index(axis)
    except TypeError:
        raise ShapeError(f"an axis must be an int, got {axis!r}") from None
    if not -rank <= axis < rank:
        raise AxisError(f"axis {axis} is out of range for an array with {rank} axes")
    return axis % rank


def as_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(as_axis(axis, rank) for axis in (axes if isinstance(axes, Iterable) else [axes]))
    if len(set(found)) != len(found):
        raise ShapeError(f"the axes must be distinct, got {axes}")
    return found


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape of an elementwise result. Only a static 1 broadcasts."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0] if shapes else ()
    message = f"the shapes {' and '.join(map(str, shapes))} must broadcast together"
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                known = result[axis]
                result[axis] = size if known == 1 else require_equal(known, size, message)
    return tuple(result)
