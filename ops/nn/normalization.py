"""Normalisation. Statistics are taken in at least float32, and the variance around the mean."""

from dataclasses import dataclass

from sdgraph.base.dtypes import accumulator
from sdgraph.base.shapes import Axes, as_axes, as_axis, require_shape, size_of
from sdgraph.graph.building import builder
from sdgraph.graph.config import Config
from sdgraph.graph.op import Gradients, Op, Variables, register_op
from sdgraph.graph.operands import as_variable, cast, promoted
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.arithmetic import square
from sdgraph.ops.comparison import where
from sdgraph.ops.exponential import rsqrt
from sdgraph.ops.reductions import mean
from sdgraph.ops.views import reshape

__all__ = ["batch_norm", "layer_norm"]


@dataclass(frozen=True)
class StandardizeConfig(Config):
    axes: tuple[int, ...]
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("eps", self.eps >= 0, "at least 0")


@register_op("standardize")
class Standardize(Op):
    """Zero mean and unit variance over some axes."""

    config: StandardizeConfig

    def prepare(self, *inputs: Operand) -> Variables:
        return promoted(*inputs, floating=True)

    def expand(self, x: Variable) -> Variables:
        centred, scale = self._statistics(x)
        return [cast(centred * scale, x.dtype)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        scale = self._statistics(inputs[0])[1]
        y, g = cast(outputs[0], scale.dtype), cast(cotangents[0], scale.dtype)
        return [scale * (g - self._mean(g) - y * self._mean(g * y))]

    def _mean(self, x: Variable) -> Variable:
        return mean(x, self.config.axes, keepdims=True)

    def _statistics(self, x: Variable) -> tuple[Variable, Variable]:
        x = cast(x, accumulator(x.dtype))
        centred = x - self._mean(x)
        return centred, rsqrt(self._mean(square(centred)) + self.config.eps)


def scale_and_shift(
    x: Variable, axes: tuple[int, ...], weight: "Operand | None", bias: "Operand | None"
) -> Variable:
    """`x * weight + bias`, where both have the sizes of `axes`, and either may be None."""

    def aligned(operand: Operand, what: str) -> Variable:
        variable = as_variable(operand, x.graph)
        require_shape(variable.shape, tuple(x.shape[axis] for axis in axes), what)
        return reshape(variable, [n if axis in axes else 1 for axis, n in enumerate(x.shape)])

    scaled = x if weight is None else x * aligned(weight, "the weight")
    return scaled if bias is None else scaled + aligned(bias, "the bias")


@builder
def layer_norm(
    x: Operand,
    weight: "Operand | None" = None,
    bias: "Operand | None" = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> Variable:
    """`x` with zero mean and unit variance over `axis`, times `weight`, plus `bias`."""
    x = as_variable(x)
    axes = tuple(sorted(as_axes(axis, x.ndim)))
    return scale_and_shift(Standardize(axes=axes, eps=eps).single(x), axes, weight, bias)


@builder
def batch_norm(
    x: Operand,
    running_mean: Variable,
    running_var: Variable,
    weight: "Operand | None" = None,
    bias: "Operand | None" = None,
    *,
    axis: int = -1,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Variable:
    """Standardise each channel: by the batch in training, else by the running statistics."""
    x = as_variable(x)
    graph, axis = x.graph, as_axis(axis, x.ndim)
    others = tuple(other for other in range(x.ndim) if other != axis)
    centred = scale_and_shift(x, (axis,), None, -running_mean)
    running = cast(scale_and_shift(centred, (axis,), rsqrt(running_var + eps), None), x.dtype)
    y = where(graph.training, Standardize(axes=others, eps=eps).single(x), running)
    wide, count = cast(x, accumulator(x.dtype)), size_of(x.shape[other] for other in others)
    centre = mean(wide, others, keepdims=True)
    variance = mean(square(wide - centre), others) * count / (count - 1)
    for state, new in ((running_mean, reshape(centre, variance.shape)), (running_var, variance)):
        moved = cast(state + momentum * (new - state), state.dtype)
        graph.add_update(state, where(graph.training, moved, state), trigger=y)
    return scale_and_shift(y, (axis,), weight, bias)
