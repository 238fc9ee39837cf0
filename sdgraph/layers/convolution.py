"""Convolution layers. Each takes its config as `config=` or as keywords, as its function does."""

import math
from typing import Any, TypeVar

from sdgraph.base.errors import ConfigError
from sdgraph.graph.building import builder
from sdgraph.graph.config import resolve
from sdgraph.graph.initializers import Initializer, uniform
from sdgraph.graph.operands import as_variable
from sdgraph.graph.variable import Variable
from sdgraph.layers.parameters import count, layer, width
from sdgraph.ops import nn
from sdgraph.ops.nn.convolution_config import Conv2DConfig, ConvConfig
from sdgraph.ops.nn.window_config import PerAxis

__all__ = ["conv2d", "depthwise_conv2d"]

_Config = TypeVar("_Config", bound=ConvConfig)


def _describe(
    x: Variable, kind: type[_Config], config: object, kernel: PerAxis | None, settings: Any
) -> tuple[_Config, tuple[int, ...], int]:
    """The whole config, the kernel's sizes, and the number of input channels."""
    resolved = resolve(kind, config, settings if kernel is None else {**settings, "kernel": kernel})
    if not isinstance(resolved.kernel, tuple):
        raise ConfigError("the layer needs a kernel size, as an argument or in its config")
    channels = resolved.shape_channels_last(x.shape)[-1]
    return resolved, resolved.kernel, width(channels, "the input's channels")


def _depthwise_init(kernel: tuple[int, ...], multiplier: int) -> Initializer:
    """Glorot's rule with the fans of one channel, which the weights' shape does not show."""
    bound = math.sqrt(6 / (math.prod(kernel) * (1 + multiplier)))
    return uniform(-bound, bound)


@builder
def conv2d(
    x: Variable,
    filters: int,
    kernel: PerAxis | None = None,
    *,
    name: str | None = None,
    reuse: bool = False,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
    config: Conv2DConfig | None = None,
    **settings: Any,
) -> Variable:
    """`sd.nn.conv2d`, with a `weight` of shape `(kH, kW, inputs / groups, filters)`."""
    x, filters = as_variable(x), count(filters, "filters")
    config, kernel, channels = _describe(x, Conv2DConfig, config, kernel, settings)
    with layer(x, "conv2d", name, reuse) as own:
        weight = own.parameter("weight", (*kernel, channels // config.groups, filters), init)
        return nn.conv2d(x, weight, own.bias(bias, (filters,), bias_init), config=config)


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
    **settings: Any,
) -> Variable:
    """`sd.nn.depthwise_conv2d`, with a `weight` of shape `(kH, kW, channels, multiplier)`."""
    x, multiplier = as_variable(x), count(multiplier, "multiplier")
    config, kernel, channels = _describe(x, Conv2DConfig, config, kernel, settings)
    with layer(x, "depthwise_conv2d", name, reuse) as own:
        init = init or _depthwise_init(kernel, multiplier)
        weight = own.parameter("weight", (*kernel, channels, multiplier), init)
        offset = own.bias(bias, (channels * multiplier,), bias_init)
        return nn.depthwise_conv2d(x, weight, offset, config=config)
