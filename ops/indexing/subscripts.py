"""NumPy's indexing syntax, for reading and for changed copies.

A key is one strided slice, followed by at most one look-up. For that, the axes that have index
arrays are merged into one, and their indices into one array of positions.
"""

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from sdgraph.base.dims import Dim, Size, ceil_divide, maximum, minimum
from sdgraph.base.dtypes import bool_, to_array
from sdgraph.base.errors import AxisError, ShapeError, UnsupportedError
from sdgraph.base.shapes import Shape, as_size, size_of
from sdgraph.graph.transactions import builder, transaction
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.checks import as_indices, checked_positions
from sdgraph.ops.elementwise import arithmetic
from sdgraph.ops.elementwise.comparison import where
from sdgraph.ops.indexing.gather_scatter import Mode, gather_axis, scatter_axis
from sdgraph.ops.indexing.lookups import as_update
from sdgraph.ops.layout.joining import stacked_if_symbolic
from sdgraph.ops.layout.slicing import Slice, SliceConfig, Spread, SpreadConfig
from sdgraph.ops.layout.views import broadcast_to, expect_shape, moveaxis, reshape

_COMBINE: dict[Mode, Callable[[Variable, Variable], Variable]] = {
    "set": lambda old, new: new,
    "add": operator.add,
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
}


class _Selection:
    """The elements of `x` that a key names.

    Attributes:
        view: the slice, with the key's new axes, and with those that have index arrays left whole.
        arrays: the checked positions for each of the latter.
        place: where the axes of the index arrays go in the result.
    """

    def __init__(self, x: Variable, key: Any) -> None:
        items, needed = _items(key, x)
        self.x = x = expect_shape(x, needed, "to fit the mask, the array")
        self.arrays: dict[int, Variable] = {}
        spans: list[tuple[Size, int, Size]] = []
        shape: list[Size] = []
        looked_up = [n for n, item in enumerate(items) if _is_array(item) or _is_size(item)]
        side_by_side = all(after == before + 1 for before, after in pairwise(looked_up))
        self.place = 0  # where NumPy puts look-ups that something separates
        for number, item in enumerate(items):
            if item is ...:
                continue
            if side_by_side and looked_up[:1] == [number]:
                self.place = len(shape)
            if item is None:
                shape.append(1)
                continue
            size = x.shape[len(spans)]
            if _is_size(item):
                spans.append((_position(as_size(item), size), 1, 1))
                continue
            if _is_array(item):
                indices = as_indices(item, size, x.graph)
                self.arrays[len(shape)] = checked_positions(indices, size, "indexing")
            spans.append(_span(item, size) if isinstance(item, slice) else (0, 1, size))
            shape.append(spans[-1][2])
        starts, steps, counts = zip(*spans, strict=True) if spans else ((), (), ())
        self.config = SliceConfig(starts, steps, counts)
        sliced = Slice(self.config).single(x)
        self.view = sliced if sliced.shape == tuple(shape) else reshape(sliced, shape)

    def read(self) -> Variable:
        if not self.arrays:
            return self.view
        return gather_axis(self._merge(self._gather_axes()), self.place, self._positions())

    def write(self, values: Variable, mode: Mode) -> Variable:
        if self.arrays:
            moved = self._gather_axes()
            merged = scatter_axis(self._merge(moved), self.place, self._positions(), values, mode)
            changed = moveaxis(reshape(merged, moved.shape), self._places(), list(self.arrays))
        else:
            changed = _COMBINE[mode](self.view, broadcast_to(values, self.view.shape))
        x, config = self.x, self.config
        changed = reshape(changed, config.shape)
        if config.shape == x.shape and all(step == 1 for step in config.steps):
            return changed
        spread = Spread(SpreadConfig(config.starts, config.steps, x.shape))
        return where(spread.covered(changed), spread.single(changed), x)

    def _places(self) -> range:
        return range(self.place, self.place + len(self.arrays))

    def _gather_axes(self) -> Variable:
        return moveaxis(self.view, list(self.arrays), self._places())

    def _merge(self, moved: Variable) -> Variable:
        start, stop, shape = self.place, self._places().stop, moved.shape
        return reshape(moved, (*shape[:start], size_of(shape[start:stop]), *shape[stop:]))

    def _positions(self) -> Variable:
        (_, positions), *others = self.arrays.items()
        for axis, inner in others:
            positions = positions * self.view.shape[axis] + inner
        return positions


@builder
def getitem(x: Variable, key: Any) -> Variable:
    """`x[key]`, for ints, symbolic dims, slices, None, the ellipsis and arrays of indices."""
    return _Selection(x, key).read()


class Place:
    """What `x.at[key]` gives. Each method returns a changed copy of `x`.

    The values broadcast to the shape of `x[key]`, and every repeat of an index takes effect.
    """

    def __init__(self, x: Variable, key: Any) -> None:
        self._x, self._key = x, key

    def __getitem__(self, key: Any) -> NoReturn:
        raise ShapeError("x.at takes one key: write x.at[i, j], not x.at[i][j]")

    def set(self, values: Operand) -> Variable:
        """`x` with `values` in place of `x[key]`. Where an index repeats, the last value stays."""
        return self._write(values, "set")

    def add(self, values: Operand) -> Variable:
        """`x` with `values` added to `x[key]`."""
        return self._write(values, "add")

    def max(self, values: Operand) -> Variable:
        """`x` with `x[key]` raised to at least `values`."""
        return self._write(values, "max")

    def min(self, values: Operand) -> Variable:
        """`x` with `x[key]` lowered to at most `values`."""
        return self._write(values, "min")

    def _write(self, values: Operand, mode: Mode) -> Variable:
        x, key = self._x, self._key
        with transaction(f"at[...].{mode}", (x, values)):
            values = as_update(x, values)
            if not (isinstance(key, Variable) and key.dtype == bool_):
                return _Selection(x, key).write(values, mode)
            if values.ndim > x.ndim - key.ndim:  # it would have a value for each true element
                raise _mask_error()
            mask = expect_shape(key, x.shape[: key.ndim], "the mask")
            mask = reshape(mask, mask.shape + (1,) * (x.ndim - key.ndim))
            return where(mask, _COMBINE[mode](x, broadcast_to(values, x.shape)), x)


class At:
    """What `x.at` gives: it waits for a key."""

    def __init__(self, x: Variable) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> Place:
        return Place(self._x, key)

    def __iter__(self) -> NoReturn:
        raise ShapeError("x.at takes a key, as in x.at[key].set(values)")


@builder
def at(x: Variable) -> At:
    """`x.at`."""
    return At(x)


def _is_size(item: Any) -> bool:
    return isinstance(item, int | Dim)


def _is_array(item: Any) -> bool:
    return isinstance(item, Variable | np.ndarray)


def _items(key: Any, x: Variable) -> tuple[list[Any], Shape]:
    """The key as one item for each axis or None, and the shape that its masks require of `x`.

    An ellipsis that stands for nothing stays.
    """
    items = [_item(item) for item in (key if isinstance(key, tuple) else [key])]
    widths = [
        item.ndim if _is_mask(item) else item is not None and item is not ... for item in items
    ]
    missing, ellipses = x.ndim - sum(widths), sum(item is ... for item in items)
    if missing < 0 or ellipses > 1:
        raise AxisError(f"an index takes one ellipsis and {x.ndim} axes at most, got {key!r}")
    result: list[Any] = []
    axis, needed = 0, list(x.shape)
    for item, width in zip(items, widths, strict=True):
        if _is_mask(item):
            pairs = zip(item.shape, x.shape[axis:], strict=False)
            if any(isinstance(size, int) and size != length for length, size in pairs):
                raise AxisError(f"a mask of shape {item.shape} does not fit axis {axis} of {x}")
            needed[axis : axis + width] = item.shape
            result += item.nonzero()
        else:
            result += [slice(None)] * missing if item is ... and missing else [item]
        axis += missing if item is ... else width
    return result + [slice(None)] * (x.ndim - axis), tuple(needed)


def _item(item: Any) -> Any:
    item = stacked_if_symbolic(item)
    if isinstance(item, Variable) and item.dtype == bool_:
        raise _mask_error()
    if item is None or item is ... or isinstance(item, slice | Variable | Dim):
        return item
    array = to_array(item)
    if array.ndim == 0 and array.dtype.kind not in "iu":
        raise AxisError(f"an index must be an int, a slice, None, ... or an array, got {item!r}")
    return array if array.ndim else int(array)


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool_


def _mask_error() -> UnsupportedError:
    return UnsupportedError(
        "the number of elements that a mask selects depends on the data, and sizes here cannot; "
        "keep the shape with sd.where(mask, x, fill) or x.at[mask].set(scalar)"
    )


def _position(index: Size, size: Size) -> Size:
    if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
        raise AxisError(f"the index {index} is out of range for an axis of size {size}")
    return _from_front(index, size)


def _from_front(index: Size, size: Size) -> Size:
    return index + size * minimum(maximum(-index, 0), 1)


def _span(item: slice, size: Size) -> tuple[Size, int, Size]:
    """The start, step and count of a slice, clipped to the axis as NumPy clips it."""
    if any(isinstance(part, Variable) for part in (item.start, item.stop, item.step)):
        raise UnsupportedError(
            "a slice's bounds decide its size, so they cannot be variables; "
            "for a window of known length, index with start + sd.arange(length)"
        )
    step = 1 if item.step is None else as_size(item.step)
    if isinstance(step, Dim) or step == 0:
        raise ShapeError(f"a slice's step must be a static int other than 0, got {step}")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        return minimum(maximum(_from_front(as_size(given), size), low), high)

    start = bound(item.start, low if step > 0 else high)
    stop = bound(item.stop, high if step > 0 else low)
    distance = maximum(stop - start if step > 0 else start - stop, 0)
    return start, step, ceil_divide(distance, abs(step))
