"""Changing the resolution of images, whose shape is `(batch, *pixels, channels)`.

Source positions are worked out as exact fractions, so every device picks the same pixels.
"""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import int64
from sdgraph.base.errors import ConfigError, ShapeError
from sdgraph.base.shapes import require_at_least, require_equal, require_rank
from sdgraph.graph.config import Config
from sdgraph.graph.op import Op, Variables, builtin_op
from sdgraph.graph.operands import as_variable, cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.creation import iota
from sdgraph.ops.elementwise.arithmetic import maximum, minimum
from sdgraph.ops.elementwise.casting import widened
from sdgraph.ops.elementwise.comparison import where
from sdgraph.ops.indexing.lookups import take
from sdgraph.ops.layout.views import aligned_with, broadcast_to, expand_dims, permute_dims, reshape
from sdgraph.ops.nn.argument_checks import as_count

__all__ = ["depth_to_space", "interpolate", "pixel_shuffle", "pixel_unshuffle", "space_to_depth"]

Mode = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear"]
Order = Literal["DCR", "CRD"]

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}


@dataclass(frozen=True)
class InterpolateConfig(Config):
    size: Size | tuple[Size, ...] | None = None
    scale_factor: float | tuple[float, ...] | None = None
    mode: Mode = "nearest"
    align_corners: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        one = (self.size is None) != (self.scale_factor is None)
        self.require("size", one, "given if and only if scale_factor is not")
        linear = self.mode in _LINEAR_RANKS
        self.require("align_corners", linear or not self.align_corners, "False in a nearest mode")


@builtin_op("interpolate")
class Interpolate(Op):
    """Resamples one axis after another."""

    config: InterpolateConfig

    def expand(self, x: Variable) -> Variables:
        linear = self.config.mode in _LINEAR_RANKS
        rank = _LINEAR_RANKS.get(self.config.mode, max(x.ndim - 2, 1))
        require_rank(x.shape, rank + 2, f"in {self.config.mode} mode, the input")
        y = widened(x) if linear else x
        for axis, (size, old, new) in enumerate(self._targets(x.shape[1:-1]), 1):
            require_at_least(x.shape[axis], 1, "the input must have pixels")
            require_at_least(size, 1, "the output must have pixels")
            if old != new:
                y = (self._linear if linear else self._nearest)(y, axis, size, old, new)
        return [cast(y, promoted(x, floating=linear)[0].dtype)]

    def _targets(self, pixels: tuple[Size, ...]) -> list[tuple[Size, Size, Size]]:
        """For each axis, its new size and its scale, as a ratio of old pixels to new ones."""
        config = self.config
        name = "scale_factor" if config.size is None else "size"
        given = getattr(config, name)
        values = given if isinstance(given, tuple) else (given,) * len(pixels)
        config.require(name, len(values) == len(pixels), f"one number, or {len(pixels)}")
        if config.size is not None:
            return [(new, old, new) for old, new in zip(pixels, values, strict=True)]
        config.require(name, all(1e-6 < value < 1e6 for value in values), "positive and finite")
        ratios = [Fraction(value).limit_denominator(1_000_000) for value in values]
        return [
            (count * ratio.numerator // ratio.denominator, ratio.denominator, ratio.numerator)
            for count, ratio in zip(pixels, ratios, strict=True)
        ]

    def _nearest(self, x: Variable, axis: int, size: Size, old: Size, new: Size) -> Variable:
        if (times := new // old) * old == new and isinstance(times, int):  # a view, with no gather
            before, count, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = broadcast_to(expand_dims(x, axis + 1), (*before, count, times, *after))
            return reshape(copies, (*before, size, *after))
        halves = 2 * cast(iota(x.graph, size), int64) + int(self.config.mode == "nearest-exact")
        return take(x, halves * old // (2 * new), axis=axis)

    def _linear(self, x: Variable, axis: int, size: Size, old: Size, new: Size) -> Variable:
        index, last = cast(iota(x.graph, size), int64), x.shape[axis] - 1
        if self.config.align_corners:
            position, unit = index * last, maximum(x.graph.literal(size - 1, int64), 1)
        else:
            position = maximum((2 * index + 1) * old - new, 0)
            unit = x.graph.literal(2 * new, int64)
            # As in PyTorch, a factor too near 1 to change the size changes nothing.
            same = x.graph.literal(size, int64) == x.shape[axis]
            position = where(same, index * unit, position)
        below = position // unit
        fraction = cast(position - below * unit, x.dtype) / cast(unit, x.dtype)
        a, b = take(x, below, axis=axis), take(x, minimum(below + 1, last), axis=axis)
        fraction = aligned_with(a, [axis], fraction, "the fractions")
        return where(fraction == 0, a, (1 - fraction) * a + fraction * where(fraction == 0, 0, b))


@builder
def interpolate(
    x: Operand,
    size: Size | tuple[Size, ...] | None = None,
    scale_factor: float | tuple[float, ...] | None = None,
    mode: Mode = "nearest",
    align_corners: bool = False,
) -> Variable:
    """Resize `(batch, *pixels, channels)` to `size`, which may be symbolic, or by `scale_factor`.

    Args:
        mode: `"nearest"` takes the pixel under each new pixel's corner, and `"nearest-exact"` that
            under its centre. `"linear"`, `"bilinear"` and `"trilinear"` are for 1, 2 and 3 axes.
        align_corners: line up the centres of the outer pixels, and not their outer edges.
    """
    return Interpolate(InterpolateConfig(size, scale_factor, mode, align_corners)).single(x)


def _image(x: Operand, order: Order) -> Variable:
    if order not in ("DCR", "CRD"):
        raise ConfigError(f"order must be 'DCR' or 'CRD', got {order!r}")
    x = as_variable(x)
    if x.ndim != 4:
        raise ShapeError(f"the input must be (batch, height, width, channels), got {x.shape}")
    return x


@builder
def depth_to_space(x: Operand, block: int, order: Order = "DCR") -> Variable:
    """Spread each pixel's channels over a square of `block` by `block` pixels.

    The channels are read as `(row, column, channel)`, or in order `"CRD"` as `(channel, row,
    column)`. The orders have ONNX's names.
    """
    x, block = _image(x, order), as_count(block, "the block's size")
    batch, height, width, depth = x.shape
    channels = depth // block**2
    require_equal(channels * block**2, depth, f"{block} squared must divide the channels")
    if order == "DCR":
        x, axes = reshape(x, (batch, height, width, block, block, channels)), (0, 1, 3, 2, 4, 5)
    else:
        x, axes = reshape(x, (batch, height, width, channels, block, block)), (0, 1, 4, 2, 5, 3)
    return reshape(permute_dims(x, axes), (batch, height * block, width * block, channels))


@builder
def space_to_depth(x: Operand, block: int, order: Order = "DCR") -> Variable:
    """The inverse of `depth_to_space`."""
    x, block = _image(x, order), as_count(block, "the block's size")
    batch, height, width, channels = x.shape
    for size in (height, width):
        require_equal(size // block * block, size, f"{block} must divide the height and width")
    x = reshape(x, (batch, height // block, block, width // block, block, channels))
    x = permute_dims(x, (0, 1, 3, 2, 4, 5) if order == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(x, (batch, height // block, width // block, channels * block**2))


@builder
def pixel_shuffle(x: Operand, upscale_factor: int) -> Variable:
    """`depth_to_space` in PyTorch's order, `"CRD"`."""
    return depth_to_space(x, upscale_factor, "CRD")


@builder
def pixel_unshuffle(x: Operand, downscale_factor: int) -> Variable:
    """The inverse of `pixel_shuffle`."""
    return space_to_depth(x, downscale_factor, "CRD")
