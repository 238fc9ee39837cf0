"""Normalisation layers. A `weight` starts as ones and a `bias` as zeros; either can be left out."""

from collections.abc import Sequence

from sdgraph.base.dtypes import accumulator
from sdgraph.base.shapes import Axes, Shape, as_axes, as_axis
from sdgraph.graph.initializers import Initializer, ones, zeros
from sdgraph.graph.operands import as_variable
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Variable
from sdgraph.layers.parameters import Parameters, layer, width
from sdgraph.ops import nn

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]


def _sizes(x: Variable, axes: Sequence[int]) -> Shape:
    return tuple(width(x.shape[axis], f"axis {axis} of the input") for axis in sorted(axes))


def _weight(
    own: Parameters, wanted: bool, shape: Shape, init: Initializer | None
) -> Variable | None:
    return own.parameter("weight", shape, init or ones()) if wanted else None


@builder
def layer_norm(
    x: Variable,
    *,
    name: str | None = None,
    reuse: bool = False,
    axis: Axes = -1,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> Variable:
    """`sd.nn.layer_norm`, with a `weight` and a `bias` that have the sizes of `axis`."""
    x = as_variable(x)
    shape = _sizes(x, as_axes(axis, x.ndim))
    with layer(x, "layer_norm", name, reuse) as own:
        affine = _weight(own, weight, shape, init), own.bias(bias, shape, bias_init)
        return nn.layer_norm(x, *affine, axis=axis, eps=eps)


@builder
def batch_norm(
    x: Variable,
    *,
    name: str | None = None,
    reuse: bool = False,
    training: bool | Variable | None = None,
    axis: int = -1,
    momentum: float = 0.1,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> Variable:
    """`sd.nn.batch_norm`, with `weight`, `bias` and the states `running_mean` and `running_var`."""
    x = as_variable(x)
    shape = _sizes(x, [as_axis(axis, x.ndim)])
    with layer(x, "batch_norm", name, reuse) as own:
        affine = _weight(own, weight, shape, init), own.bias(bias, shape, bias_init)
        mean = own.state("running_mean", shape, zeros(), accumulator(own.dtype))
        variance = own.state("running_var", shape, ones(), accumulator(own.dtype))
        return nn.batch_norm(
            x, mean, variance, *affine, training=training, axis=axis, momentum=momentum, eps=eps
        )


@builder
def group_norm(
    x: Variable,
    num_groups: int,
    *,
    name: str | None = None,
    reuse: bool = False,
    axis: int = -1,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> Variable:
    """`sd.nn.group_norm`, with a `weight` and a `bias` for each channel."""
    x = as_variable(x)
    shape = _sizes(x, [as_axis(axis, x.ndim)])
    with layer(x, "group_norm", name, reuse) as own:
        affine = _weight(own, weight, shape, init), own.bias(bias, shape, bias_init)
        return nn.group_norm(x, num_groups, *affine, axis=axis, eps=eps)


@builder
def instance_norm(
    x: Variable,
    *,
    name: str | None = None,
    reuse: bool = False,
    axis: int = -1,
    eps: float = 1e-5,
    weight: bool = True,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> Variable:
    """`sd.nn.instance_norm`, with a `weight` and a `bias` for each channel."""
    x = as_variable(x)
    shape = _sizes(x, [as_axis(axis, x.ndim)])
    with layer(x, "instance_norm", name, reuse) as own:
        affine = _weight(own, weight, shape, init), own.bias(bias, shape, bias_init)
        return nn.instance_norm(x, *affine, axis=axis, eps=eps)


@builder
def rms_norm(
    x: Variable,
    *,
    name: str | None = None,
    reuse: bool = False,
    axis: Axes = -1,
    eps: float | None = None,
    weight: bool = True,
    init: Initializer | None = None,
) -> Variable:
    """`sd.nn.rms_norm`, with a `weight` that has the sizes of `axis`."""
    x = as_variable(x)
    shape = _sizes(x, as_axes(axis, x.ndim))
    with layer(x, "rms_norm", name, reuse) as own:
        return nn.rms_norm(x, _weight(own, weight, shape, init), axis=axis, eps=eps)
