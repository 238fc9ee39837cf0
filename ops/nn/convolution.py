"""Convolution, and the ops that give its gradients.

A convolution is linear in its image and in its weights, so it has three forms: the output, the
image's gradient and the weights' gradient. Each is a product of patches with a matrix, and the
gradients of each are the other two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import FLOATS, DType, accumulator, common_dtype, require_dtype
from sdgraph.base.errors import ShapeError
from sdgraph.base.shapes import Shape, require_equal, require_rank, require_shape, size_of
from sdgraph.graph.building import builder
from sdgraph.graph.op import Gradients, Op, Variables, register_op
from sdgraph.graph.operands import cast, literal_of, promoted
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.nn.window_config import PaddingLike, PerAxis, WindowConfig
from sdgraph.ops.nn.windows import Window
from sdgraph.ops.reductions import sum
from sdgraph.ops.views import expand_dims, moveaxis, permute_dims, reshape

__all__ = [
    "Conv2D",
    "Conv2DBp",
    "Conv2DConfig",
    "DepthwiseConv2D",
    "DepthwiseConv2DBp",
    "conv2d",
    "depthwise_conv2d",
]


@dataclass(frozen=True)
class ConvConfig(WindowConfig):
    """The settings of a convolution over any number of spatial axes."""

    kernel: PerAxis | None = None
    stride: PerAxis = 1
    padding: PaddingLike = "valid"
    dilation: PerAxis = 1
    groups: int = 1
    data_format: str = "NHWC"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("groups", self.groups > 0, "positive")

    def output_size(self, *sizes: Size) -> Shape:
        """The spatial sizes of the output, for those of the input."""
        require_rank(sizes, self.rank(), "the spatial sizes")
        known = self.kernel is not None or self.padding == "same"
        self.require("kernel", known, "set, to work out an output size")
        return self.place(sizes, self.per_axis(self.kernel or 1)).positions


@dataclass(frozen=True)
class Conv2DConfig(ConvConfig):
    """The settings of a 2-D convolution. An int stands for both axes.

    Attributes:
        kernel: None to read it from the weights, with which it must otherwise agree.
        padding: `"valid"`, `"same"`, an int, `(h, w)` or `((top, bottom), (left, right))`.
        data_format: `"NHWC"` or `"NCHW"`.
    """


class Products:
    """The three forms of a grouped convolution, as matrix products. Channels are last."""

    def __init__(self, window: Window, groups: Size) -> None:
        self.window, self.groups = window, groups

    def output(self, x: Variable, w: Variable) -> Variable:
        rows = self._matrices(self.window.patches(x)) @ self._matrices(w, taps_first=True)
        return self._image(rows, (x.shape[0], *self.window.positions, w.shape[-1]))

    def image_gradient(self, w: Variable, g: Variable) -> Variable:
        taps, inputs, outputs = size_of(w.shape[:-2]), w.shape[-2], w.shape[-1] // self.groups
        weights = permute_dims(reshape(w, (taps, inputs, self.groups, outputs)), (2, 0, 3, 1))
        weights = reshape(weights, (self.groups, taps * outputs, inputs))
        rows = self._matrices(self.window.spread(g)) @ weights
        return self._image(rows, (g.shape[0], *self.window.pixels, inputs * self.groups))

    def weight_gradient(self, x: Variable, g: Variable) -> Variable:
        rows = self._matrices(self.window.patches(x)).mT @ self._matrices(g, taps_first=True)
        return self._image(rows, (*self.window.kernel, x.shape[-1] // self.groups, g.shape[-1]))

    def _matrices(self, x: Variable, taps_first: bool = False) -> Variable:
        """One matrix for each group, whose columns are its channels for each tap of a patch."""
        split = x.ndim - 1 if taps_first else self.window.tap_axes[0]
        rows, taps = size_of(x.shape[:split]), size_of(x.shape[split:-1])
        channels = x.shape[-1] // self.groups
        grouped = moveaxis(reshape(x, (rows, taps, self.groups, channels)), 2, 0)
        return reshape(grouped, (self.groups, rows, taps * channels))

    def _image(self, matrices: Variable, shape: Shape) -> Variable:
        return reshape(moveaxis(matrices, 0, 1), shape)


class DepthwiseSums(Products):
    """The three forms for one input channel in each group, whose sums are too short for tiles."""

    def output(self, x: Variable, w: Variable) -> Variable:
        total = self._sum(self._patches(x), self._grouped(w), self.window.tap_axes)
        return reshape(total, (*total.shape[:-2], w.shape[-1]))

    def image_gradient(self, w: Variable, g: Variable) -> Variable:
        spread = self.window.spread(g)
        spread = reshape(spread, (*spread.shape[:-1], *self._grouped(w).shape[-2:]))
        return self._sum(spread, self._grouped(w), (*self.window.tap_axes, -1))

    def weight_gradient(self, x: Variable, g: Variable) -> Variable:
        pairs = (self.groups, g.shape[-1] // self.groups)
        weights = expand_dims(reshape(g, (*g.shape[:-1], *pairs)), self.window.tap_axes)
        total = self._sum(self._patches(x), weights, tuple(range(g.ndim - 1)))
        return reshape(total, (*self.window.kernel, 1, g.shape[-1]))

    def _patches(self, x: Variable) -> Variable:
        return expand_dims(self.window.patches(x), -1)

    def _grouped(self, w: Variable) -> Variable:
        return reshape(w, (*w.shape[:-2], self.groups, w.shape[-1] // self.groups))

    def _sum(self, a: Variable, b: Variable, axes: tuple[int, ...]) -> Variable:
        wide = accumulator(a.dtype)
        return cast(sum(cast(a, wide) * cast(b, wide), axes), a.dtype)


class _Convolving(Op):
    """What a convolution and its backprop op share: the rules for `x`, `w` and `b`."""

    config: ConvConfig
    depthwise: ClassVar[bool] = False

    def prepare(self, *inputs: Operand) -> Variables:
        return promoted(*inputs, floating=True)

    def _dtype(self, *dtypes: DType) -> DType:
        require_dtype(common_dtype(*dtypes), FLOATS, "the dtype")
        return dtypes[0]

    def _grouping(self, channels: Size, w: Shape) -> tuple[Size, Shape]:
        """The number of groups, and the weights' shape as `(*kernel, inputs / groups, outputs)`."""
        config, rank = self.config, self.config.rank()
        if not (self.depthwise and len(w) == rank + 1):
            require_rank(w, rank + 2, "the weights")
        if config.kernel is not None:
            require_shape(w[:rank], config.per_axis(config.kernel), "by `kernel`, the window")
        if 0 in w[:rank]:
            raise ShapeError(f"the kernel must not be empty, got weights of shape {w}")
        if self.depthwise:
            config.require("groups", config.groups in (1, channels), "1 in a depthwise convolution")
            channels = require_equal(channels, w[rank], f"the weights {w} must match the channels")
            return channels, (*w[:rank], 1, size_of(w[rank:]))
        groups = config.groups
        for count, what in ((channels, "input"), (w[-1], "output")):
            require_equal(
                count % groups, 0, f"groups={groups} must divide the {count} {what} channels"
            )
        message = f"the weights {w} with groups={groups} must match the input's channels"
        require_equal(w[-2] * groups, channels, message)
        return groups, w

    def _output_shape(self, x: Shape, w: Shape, b: Shape | None) -> Shape:
        batch, *pixels, channels = self.config.shape_channels_last(x)
        w = self._grouping(channels, w)[1]
        if b is not None:
            require_shape(b, w[-1:], "the bias")
        positions = self.config.place(tuple(pixels), w[:-2]).positions
        return self.config.shape_in_format((batch, *positions, w[-1]))

    def _forms(self, x: Variable, w: Variable) -> tuple[Products, Variable, Variable]:
        """The three forms, with `x` and `w` in the layouts that they take."""
        x = self.config.channels_last(x)
        groups, shape = self._grouping(x.shape[-1], w.shape)
        kind = DepthwiseSums if shape[-2] == 1 and groups != 1 else Products
        x = reshape(x, (*x.shape[:-1], shape[-2] * groups))
        return kind(self.config.place(x.shape[1:-1], shape[:-2]), groups), x, reshape(w, shape)


class Convolution(_Convolving):
    """Takes `(x, w)` or `(x, w, b)`."""

    backprop: ClassVar[type[ConvolutionBp]]

    def infer_dtypes(self, *dtypes: DType) -> Sequence[DType]:
        return [self._dtype(*dtypes)]

    def infer_shapes(self, x: Shape, w: Shape, b: Shape | None = None) -> Sequence[Shape]:
        return [self._output_shape(x, w, b)]

    def expand(self, x: Variable, w: Variable, b: Variable | None = None) -> Variables:
        forms, x, w = self._forms(x, w)
        y = forms.output(x, w)
        return [self.config.in_format(y if b is None else y + b)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        return self.backprop(self.config).apply(*inputs, *cotangents)


class ConvolutionBp(_Convolving):
    """Takes `(x, w, grad)` to `(dx, dw)`, or `(x, w, b, grad)` to `(dx, dw, db)`."""

    forward: ClassVar[type[Convolution]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.forward.backprop, cls.depthwise = cls, cls.forward.depthwise
        cls.config_class = cls.forward.config_class

    def infer_dtypes(self, *dtypes: DType) -> Sequence[DType]:
        return [self._dtype(*dtypes)] * (len(dtypes) - 1)

    def infer_shapes(
        self, x: Shape, w: Shape, third: Shape, g: Shape | None = None
    ) -> Sequence[Shape]:
        b, g = (None, third) if g is None else (third, g)
        require_shape(g, self._output_shape(x, w, b), "the output's gradient")
        return [x, w] if b is None else [x, w, b]

    def expand(self, x: Variable, w: Variable, *rest: Variable) -> Variables:
        forms, image, weights = self._forms(x, w)
        g = self.config.channels_last(rest[-1])
        g = reshape(g, (image.shape[0], *forms.window.positions, weights.shape[-1]))
        dx = self.config.in_format(forms.image_gradient(weights, g))
        dw = reshape(forms.weight_gradient(image, g), w.shape)
        return [dx, dw, sum(g, range(g.ndim - 1))][: len(rest) + 1]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        (x, w, *b, g), (ddx, ddw, *ddb) = inputs, cotangents
        forward = self.forward(self.config)
        # An unused output's cotangent is a literal zero, which is not worth convolving.
        by_image, by_weights = literal_of(ddx) != 0, literal_of(ddw) != 0
        dg = forward.single(ddx, w, *ddb) if by_image or not by_weights else None
        if by_weights:
            dg = forward.single(x, ddw, *ddb) if dg is None else dg + forward.single(x, ddw)
        dx = self.apply(x, ddw, g)[0] if by_weights else x.graph.literal(0, x.dtype, x.shape)
        dw = self.apply(ddx, w, g)[1] if by_image else w.graph.literal(0, w.dtype, w.shape)
        return [dx, dw, *(bias.graph.literal(0, bias.dtype, bias.shape) for bias in b), dg]


@register_op("conv2d")
class Conv2D(Convolution):
    """`conv2d` as an op: takes `(x, w)` or `(x, w, b)`."""

    config: Conv2DConfig


@register_op("conv2d_bp")
class Conv2DBp(ConvolutionBp):
    """`conv2d`'s gradients: `(x, w, grad)` gives `(dx, dw)`; `(x, w, b, grad)` adds `db`."""

    forward = Conv2D


@register_op("depthwise_conv2d")
class DepthwiseConv2D(Convolution):
    """`depthwise_conv2d` as an op: takes `(x, w)` or `(x, w, b)`."""

    config: Conv2DConfig
    depthwise = True


@register_op("depthwise_conv2d_bp")
class DepthwiseConv2DBp(ConvolutionBp):
    """The gradients of `depthwise_conv2d`, with the inputs and outputs of `Conv2DBp`."""

    forward = DepthwiseConv2D


@builder
def conv2d(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    config: Conv2DConfig | None = None,
    **settings: Any,
) -> Variable:
    """Cross-correlate images with weights of shape `(kH, kW, inputs / groups, outputs)`.

    The fields of `Conv2DConfig` may be given as keywords.
    """
    return Conv2D(config, **settings).single(x, w, *([] if b is None else [b]))


@builder
def depthwise_conv2d(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    config: Conv2DConfig | None = None,
    **settings: Any,
) -> Variable:
    """Filter each channel by itself, with weights of shape `(kH, kW, channels, multiplier)`.

    Output channel `c * multiplier + m` comes from input channel `c`. Weights of shape
    `(kH, kW, channels)` have multiplier 1. The fields of `Conv2DConfig` may be given as keywords.
    """
    return DepthwiseConv2D(config, **settings).single(x, w, *([] if b is None else [b]))
