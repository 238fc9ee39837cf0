"""Convolution, pooling and resizing, as ONNX's own ops with channels first.

What those cannot express, such as the weights' gradient, is expanded, and its views become gathers.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sdgraph.base.dims import Size, maximum
from sdgraph.base.dtypes import int64
from sdgraph.base.shapes import Shape, as_axis, size_of
from sdgraph.graph.op import OPS, Variables
from sdgraph.graph.variable import Variable
from sdgraph.ops.layout.views import reshape
from sdgraph.ops.nn.conv.im2col import Slide, Window, place_window
from sdgraph.serialization.onnx.exporter_table import Call, exports, rewrites
from sdgraph.serialization.onnx.exporters.helpers import column, gather_or_fill, padded
from sdgraph.serialization.onnx.exporters.layers import is_ordinary
from sdgraph.serialization.onnx.graph_writer import Tensor

Pads = Sequence[tuple[Size, Size]]


def _each_rank(*stems: str) -> list[str]:
    return [f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3)]


def _is_static(sizes: Sequence[Size]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _flat(pads: Pads) -> Shape:
    return (*(before for before, _ in pads), *(after for _, after in pads))


def _channels_first(config: Any, x: Tensor) -> Tensor:
    rank = config.rank()
    return x if config.channels_first else x.transpose([0, rank + 1, *range(1, rank + 1)])


def _in_format(config: Any, y: Tensor) -> Tensor:
    return y if config.channels_first else y.transpose([0, *range(2, config.rank() + 2), 1])


def _settings(window: Window, pads: Pads = ()) -> dict[str, Any]:
    return {
        "kernel_shape": window.kernel,
        "strides": window.strides,
        "dilations": window.dilations,
        "pads": _flat(pads) or None,
    }


def _overhangs(window: Window) -> list[Size]:
    """How far the last window reaches beyond the padded image. It is negative if it stops short."""
    axes = zip(*window, strict=True)
    return [
        (count - 1) * stride + (taps - 1) * dilation + 1 - (size + sum(pads))
        for taps, stride, dilation, pads, size, count in axes
    ]


def _convolution_window(op: Any, x: Variable, w: Variable) -> Window:
    pixels = op.config.shape_channels_last(x.shape)[1:-1]
    window: Window = op.config.place(pixels, w.shape[: len(pixels)])
    return window


def _has_static_weights(op: Any, x: Variable, w: Variable, *bias: Variable) -> bool:
    return is_ordinary(op, x, w) and _is_static(w.shape)


def _grouping(op: Any, w: Variable) -> tuple[Size, Shape]:
    """The number of groups, and the weights' shape in a convolution that is not depthwise."""
    rank = op.config.rank()
    if op.depthwise:
        return w.shape[rank], (*w.shape[:rank], 1, size_of(w.shape[rank:]))
    return op.config.groups, w.shape


def _weights(w: Tensor, rank: int) -> Tensor:
    return w.transpose([rank + 1, rank, *range(rank)])


@exports(*_each_rank("conv"), "depthwise_conv2d", when=_has_static_weights)
def convolution(call: Call, x: Tensor, w: Tensor, *bias: Tensor) -> Tensor:
    config, window = call.config, _convolution_window(call.op, *call.inputs[:2])
    groups, shape = _grouping(call.op, call.inputs[1])
    w = _weights(w if shape == call.inputs[1].shape else w.reshape(shape), config.rank())
    x, pads = _channels_first(config, x), window.pads
    if not _is_static(_flat(pads)):
        x, pads = padded(x, [(0, 0), (0, 0), *pads]), ()
    y = x.op("Conv", w, *bias, group=groups, **_settings(window, pads))
    return _in_format(config, y)


def _has_static_edges(op: Any, x: Variable, w: Variable, *bias: Variable) -> bool:
    window = _convolution_window(op, x, w)
    edges = (*_flat(window.pads), *_overhangs(window))
    if not (_has_static_weights(op, x, w) and _is_static(edges)):
        return False
    return all(-n < stride for n, stride in zip(_overhangs(window), window.strides, strict=True))


@exports(*_each_rank("conv_transpose"), when=_has_static_edges)
def transposed_convolution(call: Call, x: Tensor, w: Tensor, *bias: Tensor) -> Tensor:
    config, window = call.config, _convolution_window(call.op, *call.inputs[:2])
    settings = _settings(window, window.pads)
    settings |= {"group": config.groups, "output_padding": [-n for n in _overhangs(window)]}
    y = _channels_first(config, x).op(
        "ConvTranspose", _weights(w, config.rank()), *bias, **settings
    )
    return _in_format(config, y)


@rewrites(*(f"{name}_bp" for name in (*_each_rank("conv"), "depthwise_conv2d")))
def convolution_gradients(op: Any, x: Variable, w: Variable, *others: Variable) -> Variables:
    """The image's gradient is a transposed convolution, where the edges are known."""
    expanded: Variables = op.expand(x, w, *others)
    if not _has_static_edges(op, x, w):
        return expanded
    window, (groups, shape) = _convolution_window(op, x, w), _grouping(op, w)
    extras = tuple(-n for n in _overhangs(window))
    settings = {"padding": window.pads, "output_padding": extras, "groups": groups}
    transposed = OPS[f"conv_transpose{len(extras)}d"](**op.config.fields() | settings)
    return [reshape(transposed.single(others[-1], reshape(w, shape)), x.shape), *expanded[1:]]


def _pool_window(call: Call) -> tuple[Window, Pads]:
    """The window, and the padding with which it needs no `ceil_mode`, on which runtimes differ."""
    config = call.config
    pixels = config.shape_channels_last(call.inputs[0].shape)[1:-1]
    strides = config.stride or config.kernel
    window = place_window(
        pixels, config.kernel, strides, config.dilation, config.padding, config.ceil_mode
    )
    extras = [maximum(n, 0) if config.ceil_mode else 0 for n in _overhangs(window)]
    return window, [(a, b + n) for (a, b), n in zip(window.pads, extras, strict=True)]


def _takes_pads(window: Window, pads: Pads) -> bool:
    """Whether a pool's attribute can hold `pads`: every window must be sure to have a pixel."""
    if not _is_static(_flat(pads)):
        return False
    axes = zip(pads, window.kernel, window.dilations, strict=True)
    return all(max(pair) < (taps if dilation == 1 else 1) for pair, taps, dilation in axes)


@exports(*_each_rank("max_pool", "min_pool"), when=is_ordinary)
def extreme_pool(call: Call, x: Tensor) -> Tensor:
    (window, pads), largest = _pool_window(call), call.op.name.startswith("max")
    x = _channels_first(call.config, x if largest else -x)
    if not _takes_pads(window, pads):
        x, pads = padded(x, [(0, 0), (0, 0), *pads], -math.inf), ()
    y = _in_format(call.config, x.op("MaxPool", **_settings(window, pads)))
    return y if largest else -y


@exports(*_each_rank("avg_pool"), when=is_ordinary)
def average_pool(call: Call, x: Tensor) -> Tensor:
    (window, pads), config = _pool_window(call), call.config
    x, counts_padding = _channels_first(config, x), config.count_include_pad
    if _takes_pads(window, pads) and not (counts_padding and pads != list(window.pads)):
        y = x.op("AveragePool", count_include_pad=int(counts_padding), **_settings(window, pads))
        return _in_format(config, y)
    # The mean of the whole window, over the share of it that counts.
    counted = window.pads if counts_padding else [(0, 0)] * len(pads)
    sizes = [size + sum(pair) for size, pair in zip(window.pixels, counted, strict=True)]
    rest = [(a - c, b - d) for (a, b), (c, d) in zip(pads, counted, strict=True)]
    mean, share = (
        padded(image, [(0, 0), (0, 0), *widths]).op("AveragePool", **_settings(window))
        for image, widths in ((x, pads), (x.like(1).expand((1, 1, *sizes)), rest))
    )
    return _in_format(config, mean / share.maximum(1 / math.prod(config.kernel)))


def _suits_resize(op: Any, x: Variable) -> bool:
    """Whether ONNX's `Resize` gives the same: the mode is linear, and any scale factor is whole."""
    factors = np.ravel(op.config.scale_factor or 1)
    whole = all(float(factor).is_integer() for factor in factors)
    return is_ordinary(op, x) and "linear" in op.config.mode and whole


@exports("interpolate", when=_suits_resize)
def interpolate(call: Call, x: Tensor) -> Tensor:
    rank, writer = len(call.shape) - 2, call.writer
    mode = "align_corners" if call.config.align_corners else "half_pixel"
    inputs = [x.transpose([0, rank + 1, *range(1, rank + 1)]), None, None]
    sizes = writer.sizes((call.shape[0], call.shape[-1], *call.shape[1:-1]))
    settings = {"mode": "linear", "coordinate_transformation_mode": mode}
    (y,) = writer.add("Resize", [*inputs, sizes], [x.dtype], **settings)
    return y.transpose([0, *range(2, rank + 2), 1])


@exports(Slide)
def slide(call: Call, x: Tensor) -> Tensor:
    config, rank = call.config, len(call.config.sizes)
    shape = call.inputs[0].shape
    for axis in reversed(range(rank)):
        stride, size = config.strides[axis], shape[axis + 1]
        places = column(call.writer.count(config.sizes[axis]))
        offsets = (
            call.writer.count(config.kernel[axis]) * config.dilations[axis] - config.pads[axis]
        )
        source, margins = places * stride + offsets, []
        if config.transposed:
            source, margins = (places - offsets) // stride, [-((places - offsets) % stride)]
        x = gather_or_fill(x, shape, axis + 1, source, [*margins, source, size - 1 - source])
        shape = (*shape[: axis + 1], config.sizes[axis], config.kernel[axis], *shape[axis + 2 :])
    return x.transpose([0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1])


def _follow(call: Call) -> tuple[Tensor, Tensor, list[Tensor]]:
    band, count = call.config, call.writer.count
    found: tuple[Tensor, Tensor, list[Tensor]] = band.follow(
        column(count(band.rows)), count(band.taps)
    )
    return found


@exports("band")
def band(call: Call, x: Tensor) -> Tensor:
    shape, axis = call.inputs[0].shape, as_axis(call.config.axis, len(call.shape))
    (columns, taps), (source, tap, margins) = shape[axis : axis + 2], _follow(call)
    pairs, fill = (*shape[:axis], columns * taps, *shape[axis + 2 :]), call.config.fill
    return gather_or_fill(x.reshape(pairs), pairs, axis, source * taps + tap, margins, fill)


@exports("band_lengths")
def band_lengths(call: Call) -> Tensor:
    inside = call.writer.constant(1).expand((call.config.rows, call.config.taps))
    for margin in _follow(call)[2]:
        inside = inside * (margin >= 0).cast(int64)
    return inside.op("ReduceSum", call.writer.constant([1]), keepdims=0).maximum(1)
