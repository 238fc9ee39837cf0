"""NumPy's indexing syntax, written in slices and reshapes."""

from typing import Any

from sdgraph.base.dims import Dim, Size, ceil_divide, is_nonnegative, maximum, minimum
from sdgraph.base.errors import AxisError, ShapeError
from sdgraph.base.shapes import as_size
from sdgraph.graph.building import core
from sdgraph.graph.variable import Variable
from sdgraph.ops.slicing import Slice, SliceConfig
from sdgraph.ops.views import reshape

__all__: list[str] = []


@core
def getitem(x: Variable, key: Any) -> Variable:
    """`x[key]`, for ints, symbolic dims, slices, None and the ellipsis."""
    spans: list[tuple[Size, int, Size]] = []
    shape: list[Size] = []
    for item in _spell_out(key, x.ndim):
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            spans.append(_span(item, x.shape[len(spans)]))
            shape.append(spans[-1][2])
        else:
            spans.append((_position(as_size(item), x.shape[len(spans)]), 1, 1))
    starts, steps, counts = zip(*spans, strict=True) if spans else ((), (), ())
    sliced = Slice(SliceConfig(starts, steps, counts)).single(x)
    return sliced if sliced.shape == tuple(shape) else reshape(sliced, shape)


def _spell_out(key: Any, rank: int) -> list[Any]:
    """The items of `key`, with a whole slice for each axis that it leaves out."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    missing = rank - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise AxisError(f"an index takes one ellipsis and {rank} axes at most, got {key!r}")
    place = ellipses[0] if ellipses else len(items)
    return items[:place] + [slice(None)] * missing + items[place + 1 :]


def _position(index: Size, size: Size) -> Size:
    if isinstance(index, int) and isinstance(size, int) and not -size <= index < size:
        raise AxisError(f"the index {index} is out of range for an axis of size {size}")
    return index + size if is_nonnegative(-index - 1) else index


def _span(item: slice, size: Size) -> tuple[Size, int, Size]:
    """The start, step and count of a slice, clipped to the axis as NumPy clips it."""
    step = 1 if item.step is None else as_size(item.step)
    if isinstance(step, Dim) or step == 0:
        raise ShapeError(f"a slice's step must be a static int other than 0, got {step}")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        value = as_size(given)
        value = value + size * minimum(maximum(-value, 0), 1)
        return minimum(maximum(value, low), high)

    start, stop = (
        bound(item.start, low if step > 0 else high),
        bound(item.stop, high if step > 0 else low),
    )
    distance = maximum(stop - start if step > 0 else start - stop, 0)
    return start, step, ceil_divide(distance, abs(step))
