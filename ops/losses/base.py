"""The base of the losses. Each is an op, so that its symbolic shapes are checked when it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from sdgraph.base.shapes import require_shape
from sdgraph.graph.config import Config
from sdgraph.graph.op import Op
from sdgraph.graph.variable import Variable
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.ops.elementwise.casting import widened
from sdgraph.ops.elementwise.comparison import isinf, where
from sdgraph.ops.reductions.basic import mean, sum

Reduction = Literal["mean", "sum", "none"]


@dataclass(frozen=True)
class LossConfig(Config):
    reduction: Reduction = "mean"


class Loss(Op):
    """A loss for each element or row, and then the reduction that the config names."""

    config: LossConfig

    def reduce(self, losses: Variable) -> Variable:
        if self.config.reduction == "none":
            return losses
        return mean(losses) if self.config.reduction == "mean" else sum(losses)

    def checked(self, x: Variable, condition: Variable, problem: str) -> Variable:
        return Check(CheckConfig(f"{self.name}: {problem}")).single(x, condition)


def input_and_target(input: Variable, target: Variable) -> tuple[Variable, Variable]:
    """Both in at least float32. Their shapes must be equal: broadcasting is nearly always a bug."""
    require_shape(target.shape, input.shape, "the target")
    return widened(input), widened(target)


def zero_safe_product(probability: Variable, logarithm: Variable) -> Variable:
    """The product, in which zero times infinity is zero."""
    return probability * where(probability == 0, where(isinf(logarithm), 0, logarithm), logarithm)
