"""Sliding windows: where they lie, and the views of them that a convolution multiplies.

Images here are `(batch, *spatial, channels)`. Their patches are `(batch, *positions, *kernel,
channels)`, and exist only as index arithmetic inside the kernel that reads them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from sdgraph.base.dims import Size, ceil_divide, is_nonnegative, maximum, minimum
from sdgraph.base.dtypes import Array
from sdgraph.base.shapes import ArrayType, Shape, require_at_least, require_rank, static
from sdgraph.graph.config import Config
from sdgraph.graph.kinds import IndexMapOp
from sdgraph.graph.op import Gradients, Variables, register_op
from sdgraph.graph.variable import Variable
from sdgraph.kernels.code import Code
from sdgraph.kernels.index import Index
from sdgraph.kernels.scalars import Expr
from sdgraph.kernels.values import Value
from sdgraph.ops.views import broadcast_to, expand_dims

Padding = Literal["valid", "same"] | tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class SlideConfig(Config):
    """Tap `k` of the window at position `p` lies on pixel `p * stride + k * dilation - pad`.

    `sizes` are the output's spatial sizes.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Shape
    sizes: Shape
    transposed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("strides", all(step > 0 for step in self.strides), "positive")
        for name in ("dilations", "pads", "sizes"):
            self.require(name, len(getattr(self, name)) == len(self.strides), "one for each stride")


@register_op("slide")
class Slide(IndexMapOp):
    """Takes `(batch, *pixels, *taps, channels)` to `(batch, *positions, *taps, channels)`.

    Transposed, it goes the other way, so each form is the gradient of the other. Where there is no
    element to take, the result is 0.
    """

    config: SlideConfig

    def infer_shapes(self, x: Shape) -> Sequence[Shape]:
        rank = len(self.config.sizes)
        require_rank(x, 2 * rank + 2, "the input")
        return [(x[0], *self.config.sizes, *x[rank + 1 :])]

    def element(self, code: Code, inputs: Sequence[Value], output: ArrayType, index: Index) -> Expr:
        (x,), config, rank = inputs, self.config, len(self.config.sizes)
        source, margins = list(index), []
        for axis, (stride, dilation, pad) in enumerate(self._axes(), 1):
            offset, last = index[axis + rank] * dilation - pad, x.shape[axis] - 1
            if config.transposed:
                distance = index[axis] - offset
                source[axis] = distance // stride
                margins += [distance, -(distance % stride), last - source[axis]]
                continue
            source[axis] = index[axis] * stride + offset
            reach = (output.shape[axis] - 1) * stride + (x.shape[axis + rank] - 1) * dilation - pad
            margins += [] if is_nonnegative(-pad) else [source[axis]]
            margins += [] if is_nonnegative(last - reach) else [last - source[axis]]
        inside, element = code.nonnegative(*margins), x.at(code, tuple(source))
        return code.select(inside, element, code.zero(x.dtype))

    def reference(self, x: Array) -> Sequence[Array]:
        config, rank = self.config, len(self.config.sizes)
        result = np.zeros(static(self.infer_shapes(x.shape)[0]), x.dtype)
        pixels, patches = (result, x) if config.transposed else (x, result)
        for taps in np.ndindex(x.shape[rank + 1 : -1]):
            on_pixels, on_patches = [slice(None)], [slice(None)]
            for axis, (stride, dilation, pad) in enumerate(self._axes(), 1):
                (offset,) = static((taps[axis - 1] * dilation - pad,))
                first = max(-(offset // stride), 0)
                stop = max(
                    min(-((offset - pixels.shape[axis]) // stride), patches.shape[axis]), first
                )
                on_patches.append(slice(first, stop))
                on_pixels.append(slice(first * stride + offset, stop * stride + offset, stride))
            source, target = (
                (on_patches, on_pixels) if config.transposed else (on_pixels, on_patches)
            )
            result[(*target, *taps)] = x[(*source, *taps)]
        return [result]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        config = self.config
        sizes = inputs[0].shape[1 : len(config.sizes) + 1]
        back = config.replace(sizes=sizes, transposed=not config.transposed)
        return Slide(back).apply(*cotangents)

    def _axes(self) -> Iterator[tuple[int, int, Size]]:
        return zip(self.config.strides, self.config.dilations, self.config.pads, strict=True)


class Window(NamedTuple):
    """How a kernel moves over an image. Each field has one entry for each spatial axis."""

    kernel: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    pixels: Shape
    positions: Shape

    def patches(self, image: Variable) -> Variable:
        """What each tap of each window sees, with 0 in the padding."""
        return self._slide(self._for_each_tap(image), self.positions, transposed=False)

    def spread(self, outputs: Variable) -> Variable:
        """For each pixel and tap, the output whose window puts that tap there, or 0."""
        return self._slide(self._for_each_tap(outputs), self.pixels, transposed=True)

    @property
    def tap_axes(self) -> tuple[int, ...]:
        """The axes of the kernel, in an array of patches."""
        rank = len(self.kernel)
        return tuple(range(rank + 1, 2 * rank + 1))

    def _for_each_tap(self, image: Variable) -> Variable:
        shape = (*image.shape[:-1], *self.kernel, image.shape[-1])
        return broadcast_to(expand_dims(image, self.tap_axes), shape)

    def _slide(self, x: Variable, sizes: Shape, transposed: bool) -> Variable:
        before = tuple(pad for pad, _ in self.pads)
        config = SlideConfig(self.strides, self.dilations, before, sizes, transposed)
        return Slide(config).single(x)


def place_window(
    pixels: Shape,
    kernel: Shape,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    padding: Padding,
    ceil_mode: bool = False,
) -> Window:
    """Work out the padding and the positions. With `"same"`, an odd pixel goes at the end."""
    pads: list[tuple[Size, Size]] = []
    positions: list[Size] = []
    for axis, (size, stride) in enumerate(zip(pixels, strides, strict=True)):
        extent = (kernel[axis] - 1) * dilations[axis] + 1
        if padding == "same":
            count = ceil_divide(size, stride)
            total = maximum((count - 1) * stride + extent - size, 0)
            pads.append((total // 2, total - total // 2))
        else:
            pads.append((0, 0) if padding == "valid" else padding[axis])
            slack = size + sum(pads[-1]) - extent
            count = slack // stride + 1
            if ceil_mode:  # the last window may overhang, but must start before the image ends
                starts = ceil_divide(size + pads[-1][0], stride)
                count = minimum(ceil_divide(slack, stride) + 1, starts)
        message = (
            f"kernel={kernel} with dilation={dilations} must fit in the image {pixels} with "
            f"padding={padding!r}, for an output size of at least 1"
        )
        require_at_least(count, 1, message)
        positions.append(count)
    return Window(kernel, strides, dilations, tuple(pads), pixels, tuple(positions))
