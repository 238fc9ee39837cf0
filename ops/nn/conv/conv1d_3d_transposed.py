"""Convolution over one and three axes, and its transposed and separable forms.

All are the ops of `convolution.py` with other configs, and run on the same kernels.
"""

from __future__ import annotations

from typing import Unpack

from sdgraph.graph.op import builtin_op
from sdgraph.graph.operands import as_variable, graph_of
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.nn.conv.config import (
    Conv1DConfig,
    Conv2DConfig,
    Conv3DConfig,
    ConvConfig,
    ConvKeywords,
    ConvTranspose1DConfig,
    ConvTranspose2DConfig,
    ConvTranspose3DConfig,
    ConvTransposeKeywords,
)
from sdgraph.ops.nn.conv.convolution import Conv2D, Convolution, ConvolutionBp, DepthwiseConv2D

__all__ = [
    "Conv1DConfig",
    "Conv3DConfig",
    "ConvTranspose1DConfig",
    "ConvTranspose2DConfig",
    "ConvTranspose3DConfig",
    "conv1d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "separable_conv2d",
]


def _register(name: str, config: type[ConvConfig]) -> type[Convolution]:
    """Register the convolution `name` and its backprop op, `<name>_bp`, and return the former."""
    op = type(name, (Convolution,), {"config_class": config, "__module__": __name__})
    backprop = type(f"{name}_bp", (ConvolutionBp,), {"forward": op, "__module__": __name__})
    builtin_op(f"{name}_bp")(backprop)
    return builtin_op(name)(op)


Conv1D = _register("conv1d", Conv1DConfig)
Conv3D = _register("conv3d", Conv3DConfig)
ConvTranspose1D = _register("conv_transpose1d", ConvTranspose1DConfig)
ConvTranspose2D = _register("conv_transpose2d", ConvTranspose2DConfig)
ConvTranspose3D = _register("conv_transpose3d", ConvTranspose3DConfig)


@builder
def conv1d(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    config: Conv1DConfig | None = None,
    **settings: Unpack[ConvKeywords],
) -> Variable:
    """Cross-correlate sequences with weights of shape `(k, inputs / groups, outputs)`.

    The fields of `Conv1DConfig` may be given as keywords.
    """
    return Conv1D(config, **settings).convolve(x, w, b)


@builder
def conv3d(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    config: Conv3DConfig | None = None,
    **settings: Unpack[ConvKeywords],
) -> Variable:
    """Cross-correlate volumes with weights of shape `(kD, kH, kW, inputs / groups, outputs)`.

    The fields of `Conv3DConfig` may be given as keywords.
    """
    return Conv3D(config, **settings).convolve(x, w, b)


@builder
def conv_transpose1d(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    config: ConvTranspose1DConfig | None = None,
    **settings: Unpack[ConvTransposeKeywords],
) -> Variable:
    """The transpose of `conv1d`, with weights of shape `(k, outputs / groups, inputs)`.

    The fields of `ConvTranspose1DConfig` may be given as keywords.
    """
    return ConvTranspose1D(config, **settings).convolve(x, w, b)


@builder
def conv_transpose2d(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    config: ConvTranspose2DConfig | None = None,
    **settings: Unpack[ConvTransposeKeywords],
) -> Variable:
    """The transpose of `conv2d`, with weights of shape `(kH, kW, outputs / groups, inputs)`.

    It is the gradient for the image of `conv2d` with the same weights and settings.
    The fields of `ConvTranspose2DConfig` may be given as keywords.
    """
    return ConvTranspose2D(config, **settings).convolve(x, w, b)


@builder
def conv_transpose3d(
    x: Operand,
    w: Operand,
    b: Operand | None = None,
    *,
    config: ConvTranspose3DConfig | None = None,
    **settings: Unpack[ConvTransposeKeywords],
) -> Variable:
    """The transpose of `conv3d`, with weights of shape `(kD, kH, kW, outputs / groups, inputs)`.

    The fields of `ConvTranspose3DConfig` may be given as keywords.
    """
    return ConvTranspose3D(config, **settings).convolve(x, w, b)


@builder
def separable_conv2d(
    x: Operand,
    depthwise: Operand,
    pointwise: Operand,
    b: Operand | None = None,
    *,
    config: Conv2DConfig | None = None,
    **settings: Unpack[ConvKeywords],
) -> Variable:
    """`depthwise_conv2d`, then a 1x1 convolution and the bias.

    The weights have shapes `(kH, kW, channels, multiplier)` and
    `(1, 1, channels * multiplier, outputs)`. The fields of `Conv2DConfig` may be given as keywords,
    and describe the depthwise step.
    """
    first = DepthwiseConv2D(config, **settings)
    second = Conv2D(kernel=1, data_format=first.config.data_format)
    x = as_variable(x, graph_of(x, depthwise, pointwise, b))
    return second.convolve(first.single(x, depthwise), pointwise, b)
