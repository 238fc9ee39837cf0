"""The mean that declares its own weight, for losses that skip or weigh some of their terms."""

import math

from sdgraph.base.shapes import broadcast_shapes, require_shape
from sdgraph.graph.op import Op, Variables, builtin_op
from sdgraph.graph.operands import promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.elementwise.casting import widened
from sdgraph.ops.elementwise.comparison import isfinite, where
from sdgraph.ops.layout.views import broadcast_to
from sdgraph.ops.reductions.basic import sum

__all__ = ["weighted_mean"]


@builtin_op("weighted_mean")
class WeightedMean(Op):
    def expand(self, values: Variable, weights: Variable) -> Variables:
        values, weights = _aligned(values, weights)
        kept = where(weights == 0, where(isfinite(values), values, 0), values)
        total = sum(weights)
        empty = total == 0  # the result is then NaN, and its gradient 0
        return [where(empty, math.nan, sum(kept * weights) / where(empty, 1, total))]

    def batch_weight(self, inputs: Variables) -> Variable:
        return sum(_aligned(*inputs)[1])


def _aligned(values: Variable, weights: Variable) -> tuple[Variable, Variable]:
    """Both as wide floats, in the shape of the values."""
    shape = broadcast_shapes(values.shape, weights.shape)
    require_shape(shape, values.shape, "the values times the weights")
    values, weights = promoted(widened(values), widened(weights))
    return values, broadcast_to(weights, shape)


@builder
def weighted_mean(values: Operand, weights: Operand) -> Variable:
    """`sum(values * weights) / sum(weights)`, in at least float32. With no weight at all, NaN.

    The weights, which may be a mask of bools, broadcast to the values. A value of weight 0 is left
    out, even if it is NaN. When a trainer joins batches, each counts for the sum of its weights.
    """
    return WeightedMean().single(values, weights)
