"""Softmax and its logarithm. Over the last axis, each is one dispatch."""

from sdgraph.base.shapes import as_axis
from sdgraph.graph.op import Gradients, Op, Variables, builtin_op
from sdgraph.graph.operands import cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.elementwise.casting import stop_gradient, widened
from sdgraph.ops.elementwise.comparison import where
from sdgraph.ops.elementwise.exponential import exp, expm1
from sdgraph.ops.layout.joining import AxisConfig
from sdgraph.ops.reductions.basic import max, sum
from sdgraph.ops.reductions.logsumexp import log_sum_exp_shifted, softmax_cotangent

__all__ = ["log_softmax", "softmax", "softmin"]


class _SoftmaxBase(Op):
    config: AxisConfig

    def prepare(self, *inputs: Operand) -> Variables:
        return promoted(*inputs, floating=True)

    def shifted(self, x: Variable) -> Variable:
        """`x` less its maximum, so that no exponential overflows."""
        x = widened(x)
        if x.shape[as_axis(self.config.axis, x.ndim)] == 0:
            return x
        return x - stop_gradient(max(x, self.config.axis, keepdims=True))

    def total(self, x: Variable) -> Variable:
        return sum(x, self.config.axis, keepdims=True)


@builtin_op("softmax")
class Softmax(_SoftmaxBase):
    def expand(self, x: Variable) -> Variables:
        weights = exp(self.shifted(x))
        return [cast(weights / self.total(weights), x.dtype)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        return [softmax_cotangent(widened(outputs[0]), widened(cotangents[0]), self.config.axis)]


@builtin_op("log_softmax")
class LogSoftmax(_SoftmaxBase):
    def expand(self, x: Variable) -> Variables:
        shifted = self.shifted(x)
        return [cast(shifted - log_sum_exp_shifted(shifted, self.config.axis), x.dtype)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        y, g = widened(outputs[0]), widened(cotangents[0])
        # For the one class, if any, whose probability is near 1, `g - p * total` would cancel.
        likely = y > -0.5
        others = self.total(where(likely, 0, g))
        return [where(likely, -expm1(y), 1) * g - exp(y) * where(likely, others, self.total(g))]


@builder
def softmax(x: Operand, axis: int = -1) -> Variable:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return Softmax(axis=axis).single(x)


@builder
def log_softmax(x: Operand, axis: int = -1) -> Variable:
    """The logarithm of `softmax(x)`, without its underflow."""
    return LogSoftmax(axis=axis).single(x)


@builder
def softmin(x: Operand, axis: int = -1) -> Variable:
    """`softmax(-x)`."""
    return softmax(-promoted(x, floating=True)[0], axis)
