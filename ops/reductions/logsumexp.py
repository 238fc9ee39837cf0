"""`logsumexp`, and what it has in common with softmax, which is its gradient."""

import math

from sdgraph.base.shapes import Axes
from sdgraph.graph.op import Gradients, Op, Variables, builtin_op
from sdgraph.graph.operands import cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.elementwise.casting import stop_gradient, widened
from sdgraph.ops.elementwise.comparison import isfinite, where
from sdgraph.ops.elementwise.exponential import exp, log1p
from sdgraph.ops.layout.views import reshape
from sdgraph.ops.reductions.basic import ReduceConfig, Supremum, reduce_with, sum

__all__ = ["logsumexp"]


def detached_max(x: Variable, axis: Axes) -> Variable:
    """The maximum, with its axes kept and no gradient. That of no elements is `-inf`."""
    return stop_gradient(reduce_with(Supremum, x, axis, keepdims=True))


def stable_shift(x: Variable, axis: Axes) -> Variable:
    """The shift that keeps `exp` from overflowing: the maximum if it is finite, otherwise 0."""
    peak = detached_max(x, axis)
    return where(isfinite(peak), peak, 0)


def log_sum_exp_shifted(shifted: Variable, axis: Axes) -> Variable:
    """`log(sum(exp(shifted)))`, where the greatest element is 0."""
    # The peak's own 1 is kept out of the sum, or a total near 1 would lose its digits.
    peaks = sum(cast(shifted == 0, shifted.dtype), axis, keepdims=True)
    return log1p(sum(where(shifted == 0, 0, exp(shifted)), axis, keepdims=True) + (peaks - 1))


def softmax_cotangent(y: Variable, g: Variable, axis: Axes) -> Variable:
    """The cotangent of the logits, from that of their probabilities `y`."""
    # Where one probability is nearly 1, the rounded mean of `g` is all its own. What the others add
    # is found by a second mean, of what the first one leaves.
    rest = g - stop_gradient(sum(g * y, axis, keepdims=True))
    return y * (rest - sum(rest * y, axis, keepdims=True))


@builtin_op("logsumexp")
class LogSumExp(Op):
    config: ReduceConfig

    def expand(self, x: Variable) -> Variables:
        axes, wide = self.config.axes, widened(x)
        shift = stable_shift(wide, axes)
        result = cast(log_sum_exp_shifted(wide - shift, axes) + shift, x.dtype)
        kept = tuple(x.shape[axis] for axis in self.config.split(x.shape)[0])
        return [result if self.config.keepdims else reshape(result, kept)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        (x,), (g,) = inputs, cotangents
        slopes = LogSumExpSlope(self.config).single(widened(x))
        return [reshape(g, self.config.kept_shape(x.shape)) * slopes]


@builtin_op("logsumexp_slope")
class LogSumExpSlope(Op):
    """Softmax with its limits: infinite elements share the 1, and a row of `-inf` gets zeros."""

    config: ReduceConfig

    def expand(self, x: Variable) -> Variables:
        peak = detached_max(x, self.config.axes)
        weights = exp(where(x == math.inf, 0, x - where(peak == -math.inf, 0, peak)))
        total = sum(weights, self.config.axes, keepdims=True)
        return [weights / where(total == 0, 1, total)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        return [softmax_cotangent(outputs[0], cotangents[0], self.config.axes)]


@builder
def logsumexp(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Variable:
    """`log(sum(exp(x)))`, with no overflow. Where it is `-inf`, its gradient is 0."""
    (x,) = promoted(x, floating=True)
    return reduce_with(LogSumExp, x, axis, keepdims)
