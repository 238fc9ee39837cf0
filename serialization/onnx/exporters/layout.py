"""Ops that create arrays, or that only move elements: views, gathers and scatters."""

from sdgraph.base.dims import Dim, Size
from sdgraph.base.dtypes import int32, int64
from sdgraph.base.shapes import Shape
from sdgraph.serialization.onnx.exporter_table import Call, exports
from sdgraph.serialization.onnx.exporters.helpers import (
    column,
    gather_or_fill,
    keeping_nan,
    number,
    padded,
    wide,
)
from sdgraph.serialization.onnx.graph_writer import Tensor

#: Where a slice ends that runs backward through the first element.
_BEFORE_FIRST = -(1 << 63)


@exports("full")
def full(call: Call) -> Tensor:
    value, dtype, writer = call.config.value, call.outputs[0].dtype, call.writer
    scalar = writer.size(value) if isinstance(value, Dim) else writer.constant(value, dtype)
    return scalar.cast(dtype).expand(call.shape)


@exports("iota")
def iota(call: Call) -> Tensor:
    return call.writer.count(call.config.length)


@exports("within_bounds")
def within_bounds(call: Call, bounds: Tensor) -> Tensor:
    low, high = (bounds.op("Gather", call.writer.constant([side]), axis=-1) for side in (0, 1))
    positions = call.writer.count(call.config.length).cast(int32)
    return (low <= positions) & (positions < high)


@exports("reshape")
def reshape(call: Call, x: Tensor) -> Tensor:
    return x.reshape(call.shape)


@exports("permute_dims")
def permute_dims(call: Call, x: Tensor) -> Tensor:
    return x.transpose(call.config.axes)


@exports("broadcast_to")
def broadcast_to(call: Call, x: Tensor) -> Tensor:
    return x.expand(call.shape)


@exports("concat")
def concat(call: Call, first: Tensor, *others: Tensor) -> Tensor:
    return first.op("Concat", *others, axis=call.config.axis)


def _spans(call: Call, small: Shape, large: Shape) -> list[tuple[int, Size, int, Size]]:
    """The axis, start, step and count of a slice, for each axis that it does not take whole."""
    spans = enumerate(zip(call.config.starts, call.config.steps, small, strict=True))
    return [(axis, *span) for axis, span in spans if span != (0, 1, large[axis])]


@exports("slice")
def slice_(call: Call, x: Tensor) -> Tensor:
    """Backward slices are taken forward and flipped, since ONNX counts -1 from the end."""
    spans, backward = [], []
    for axis, start, step, count in _spans(call, call.shape, call.inputs[0].shape):
        first = start if step > 0 else start + step * (count - 1)
        if (first, abs(step), count) != (0, 1, call.inputs[0].shape[axis]):
            spans.append((first, first + abs(step) * count, axis, abs(step)))
        backward += [axis] * (step < 0)
    x = x.op("Slice", *map(call.writer.sizes, zip(*spans, strict=True))) if spans else x
    return flipped(x, *backward)


def flipped(x: Tensor, *axes: int) -> Tensor:
    """`x` in reverse order along these axes."""
    spans = [(-1, _BEFORE_FIRST, axis, -1) for axis in axes]
    return x.op("Slice", *map(x.writer.sizes, zip(*spans, strict=True))) if axes else x


@exports("spread")
def spread(call: Call, x: Tensor) -> Tensor:
    fill = call.config.fill
    widths: list[tuple[Size, Size]] = [(0, 0)] * len(call.shape)
    for axis, start, step, count in _spans(call, call.inputs[0].shape, call.shape):
        if step == 1:
            widths[axis] = (start, call.shape[axis] - start - count)
        else:
            offset = call.writer.count(call.shape[axis]) - start
            source = offset // step
            margins = [source, count - 1 - source, -abs(offset % step)]
            x = gather_or_fill(x, call.inputs[0].shape, axis, source, margins, fill)
    return padded(x, widths, fill)


@exports("take")
def take(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return x.op("Gather", number(indices), axis=call.config.axis)


@exports("embedding")
def embedding(call: Call, indices: Tensor, weight: Tensor) -> Tensor:
    return weight.op("Gather", number(indices), axis=0)


@exports("gather_rows")
def gather_rows(call: Call, table: Tensor, positions: Tensor) -> Tensor:
    return _rows(table, call.inputs[0].shape, positions)


def _rows(table: Tensor, shape: Shape, positions: Tensor) -> Tensor:
    batch, rows, columns = shape
    if batch != 1:
        positions = positions.cast(int64) + column(table.writer.count(batch) * rows)
    return table.reshape((batch * rows, columns)).op("Gather", positions, axis=0)


@exports("scatter_rows")
def scatter_rows(call: Call, base: Tensor, positions: Tensor, updates: Tensor) -> Tensor:
    mode, shape = call.config.mode, call.inputs[2].shape
    places = column(positions).expand(shape)

    def scatter(into: Tensor, values: Tensor) -> Tensor:
        return into.op("ScatterElements", places, values, axis=1, reduction=mode)

    if mode == "add":
        return scatter(wide(base), wide(updates))
    if mode != "set":
        return keeping_nan(scatter, mode == "max", wide(base), wide(updates))
    # ONNX does not say which of two updates to one place wins, so all carry the last one's value.
    turns = call.writer.count(shape[1]).expand(shape[:2])
    none = turns.like(0).expand(call.shape[:2])
    last = none.op("ScatterElements", positions, turns, axis=1, reduction="max")
    winners = last.op("GatherElements", positions, axis=1)
    return base.op("ScatterElements", places, _rows(updates, shape, winners), axis=1)
