"""Convolution layers. Each takes its config as `config=` or as keywords, as its function does."""

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, Unpack

from sdgraph.base.errors import ConfigError
from sdgraph.base.public_names import named
from sdgraph.base.shapes import require_equal
from sdgraph.graph import axis_roles
from sdgraph.graph.config import resolve
from sdgraph.graph.initializers import Initializer, uniform
from sdgraph.graph.operands import as_variable
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Variable
from sdgraph.layers.parameters import Parameters, layer, width
from sdgraph.ops import nn
from sdgraph.ops.nn.argument_checks import as_count
from sdgraph.ops.nn.conv.config import (
    Conv1DConfig,
    Conv2DConfig,
    Conv3DConfig,
    ConvConfig,
    ConvOptions,
    ConvTranspose1DConfig,
    ConvTranspose2DConfig,
    ConvTranspose3DConfig,
    ConvTransposeConfig,
    ConvTransposeOptions,
)
from sdgraph.ops.nn.window_config import PerAxis

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "depthwise_conv2d",
    "separable_conv2d",
]

_Config = TypeVar("_Config", bound=ConvConfig)


def _configure(
    x: Variable, kind: type[_Config], config: object, kernel: PerAxis | None, settings: Any
) -> tuple[_Config, tuple[int, ...], int]:
    """The whole config, the kernel's sizes, and the number of input channels."""
    resolved = resolve(kind, config, settings if kernel is None else {**settings, "kernel": kernel})
    if not isinstance(resolved.kernel, tuple):
        raise ConfigError("the layer needs a kernel size, as an argument or in its config")
    channels = resolved.shape_channels_last(x.shape)[-1]
    return resolved, resolved.kernel, width(channels, "the input's channels")


def _depthwise_weight(
    own: Parameters, name: str, shape: tuple[int, ...], init: Initializer | None
) -> Variable:
    """A depthwise filter. Its default is Glorot uniform, with the fans of a single channel."""
    *kernel, _, multiplier = shape
    bound = math.sqrt(6 / (math.prod(kernel) * (1 + multiplier)))
    roles = axis_roles.convolution(len(kernel), depthwise=True)
    return own.parameter(name, shape, init or uniform(-bound, bound), roles)


class ConvLayer(Protocol):
    """A layer that convolves `x` into `filters` channels."""

    def __call__(
        self,
        x: Variable,
        filters: int,
        kernel: PerAxis | None = None,
        *,
        name: str | None = None,
        reuse: bool = False,
        bias: bool = True,
        init: Initializer | None = None,
        bias_init: Initializer | None = None,
        config: ConvConfig | None = None,
        **settings: Unpack[ConvOptions],
    ) -> Variable: ...


class ConvTransposeLayer(Protocol):
    """A `ConvLayer` that also takes `output_padding`."""

    def __call__(
        self,
        x: Variable,
        filters: int,
        kernel: PerAxis | None = None,
        *,
        name: str | None = None,
        reuse: bool = False,
        bias: bool = True,
        init: Initializer | None = None,
        bias_init: Initializer | None = None,
        config: ConvConfig | None = None,
        **settings: Unpack[ConvTransposeOptions],
    ) -> Variable: ...


def _convolution(
    function: Callable[..., Variable], kind: type[ConvConfig]
) -> Callable[..., Variable]:
    """The layer for one of `sd.nn`'s convolutions."""
    transposed = issubclass(kind, ConvTransposeConfig)

    def convolve(
        x: Variable,
        filters: int,
        kernel: PerAxis | None = None,
        *,
        name: str | None = None,
        reuse: bool = False,
        bias: bool = True,
        init: Initializer | None = None,
        bias_init: Initializer | None = None,
        config: ConvConfig | None = None,
        **settings: Any,
    ) -> Variable:
        x, filters = as_variable(x), as_count(filters, "filters")
        config, kernel, channels = _configure(x, kind, config, kernel, settings)
        grouped, whole = (filters, channels) if transposed else (channels, filters)
        groups = config.groups
        require_equal(grouped % groups, 0, f"groups={groups} must divide the {grouped} channels")
        with layer(x, function.__name__, name, reuse) as own:
            roles = axis_roles.convolution(len(kernel), transposed=transposed)
            weight = own.parameter("weight", (*kernel, grouped // groups, whole), init, roles)
            return function(x, weight, own.bias(bias, (filters,), bias_init), config=config)

    channels = "filters / groups, inputs" if transposed else "inputs / groups, filters"
    doc = f"`sd.nn.{function.__name__}`, with a `weight` of `(*kernel, {channels})`."
    return builder(named(convolve, function.__name__, doc))


conv1d: ConvLayer = _convolution(nn.conv1d, Conv1DConfig)
conv2d: ConvLayer = _convolution(nn.conv2d, Conv2DConfig)
conv3d: ConvLayer = _convolution(nn.conv3d, Conv3DConfig)
conv_transpose1d: ConvTransposeLayer = _convolution(nn.conv_transpose1d, ConvTranspose1DConfig)
conv_transpose2d: ConvTransposeLayer = _convolution(nn.conv_transpose2d, ConvTranspose2DConfig)
conv_transpose3d: ConvTransposeLayer = _convolution(nn.conv_transpose3d, ConvTranspose3DConfig)


@builder
def depthwise_conv2d(
    x: Variable,
    kernel: PerAxis | None = None,
    *,
    multiplier: int = 1,
    name: str | None = None,
    reuse: bool = False,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
    config: Conv2DConfig | None = None,
    **settings: Unpack[ConvOptions],
) -> Variable:
    """`sd.nn.depthwise_conv2d`, with a `weight` of shape `(kH, kW, channels, multiplier)`."""
    x, multiplier = as_variable(x), as_count(multiplier, "multiplier")
    config, kernel, channels = _configure(x, Conv2DConfig, config, kernel, settings)
    with layer(x, "depthwise_conv2d", name, reuse) as own:
        weight = _depthwise_weight(own, "weight", (*kernel, channels, multiplier), init)
        offset = own.bias(bias, (channels * multiplier,), bias_init)
        return nn.depthwise_conv2d(x, weight, offset, config=config)


@builder
def separable_conv2d(
    x: Variable,
    filters: int,
    kernel: PerAxis | None = None,
    *,
    multiplier: int = 1,
    name: str | None = None,
    reuse: bool = False,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
    config: Conv2DConfig | None = None,
    **settings: Unpack[ConvOptions],
) -> Variable:
    """`sd.nn.separable_conv2d`, with `depthwise_weight`, `pointwise_weight` and `bias`."""
    x = as_variable(x)
    filters, multiplier = as_count(filters, "filters"), as_count(multiplier, "multiplier")
    config, kernel, channels = _configure(x, Conv2DConfig, config, kernel, settings)
    with layer(x, "separable_conv2d", name, reuse) as own:
        first = _depthwise_weight(own, "depthwise_weight", (*kernel, channels, multiplier), init)
        shape = (1, 1, channels * multiplier, filters)
        second = own.parameter("pointwise_weight", shape, init, axis_roles.convolution(2))
        offset = own.bias(bias, (filters,), bias_init)
        return nn.separable_conv2d(x, first, second, offset, config=config)
