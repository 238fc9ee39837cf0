"""Losses, by PyTorch's definitions, with classes last. They are worked out in at least float32.

An outcome whose probability is zero adds nothing to a loss, even if its log-probability is `-inf`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from sdgraph.base.errors import ConfigError
from sdgraph.base.shapes import broadcast_shapes, require_shape, size_of
from sdgraph.graph.building import builder
from sdgraph.graph.op import Gradients, Op, Variables, register_op
from sdgraph.graph.operands import as_variables
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.arithmetic import abs, maximum, square
from sdgraph.ops.casting import widened
from sdgraph.ops.comparison import where
from sdgraph.ops.exponential import exp, log, log1p, rsqrt
from sdgraph.ops.nn.activations import hardtanh, logsigmoid, relu
from sdgraph.ops.nn.class_losses import cross_entropy, nll_loss
from sdgraph.ops.nn.loss_base import Loss, LossConfig, Reduction, paired, weigh
from sdgraph.ops.reductions import sum

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
]


def _times(losses: Variable, weight: Variable, name: str) -> Variable:
    shape = broadcast_shapes(losses.shape, weight.shape)
    require_shape(shape, losses.shape, f"the input times {name}")
    return losses * weight


def _or_one(weight: Operand | None) -> Operand:
    return 1 if weight is None else weight


# Regression


@register_op("mse_loss")
class MseLoss(Loss):
    def expand(self, input: Variable, target: Variable) -> Variables:
        input, target = paired(input, target)
        return [self.reduce(square(input - target))]


@register_op("l1_loss")
class L1Loss(Loss):
    def expand(self, input: Variable, target: Variable) -> Variables:
        input, target = paired(input, target)
        return [self.reduce(abs(input - target))]


@dataclass(frozen=True)
class HuberConfig(LossConfig):
    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("delta", 0 < self.delta < math.inf, "positive and finite")


@register_op("huber_loss")
class HuberLoss(Loss):
    config: HuberConfig

    def expand(self, input: Variable, target: Variable) -> Variables:
        input, target = paired(input, target)
        error = input - target
        slope = hardtanh(error, -self.config.delta, self.config.delta)
        return [self.reduce(slope * (error - 0.5 * slope))]


@dataclass(frozen=True)
class CosineConfig(LossConfig):
    margin: float = 0.0


@register_op("cosine_embedding_loss")
class CosineEmbeddingLoss(Loss):
    config: CosineConfig

    def expand(self, first: Variable, second: Variable, target: Variable) -> Variables:
        require_shape(second.shape, first.shape, "the second input")
        require_shape(target.shape, first.shape[:-1], "the target")
        a, b = widened(first), widened(second)
        cosine = sum(a * b, -1) * rsqrt(sum(a * a, -1) + 1e-12) * rsqrt(sum(b * b, -1) + 1e-12)
        alike = self.checked(target > 0, abs(widened(target)) == 1, "a target is not 1 or -1")
        return [self.reduce(where(alike, 1 - cosine, relu(cosine - self.config.margin)))]


@builder
def mse_loss(input: Operand, target: Operand, *, reduction: Reduction = "mean") -> Variable:
    """The squared error."""
    return MseLoss(reduction=reduction).single(input, target)


@builder
def l1_loss(input: Operand, target: Operand, *, reduction: Reduction = "mean") -> Variable:
    """The absolute error."""
    return L1Loss(reduction=reduction).single(input, target)


@builder
def huber_loss(
    input: Operand, target: Operand, *, reduction: Reduction = "mean", delta: float = 1.0
) -> Variable:
    """Half the squared error up to `delta`, and beyond it a line of slope `delta`."""
    return HuberLoss(reduction=reduction, delta=delta).single(input, target)


@builder
def smooth_l1_loss(
    input: Operand, target: Operand, *, reduction: Reduction = "mean", beta: float = 1.0
) -> Variable:
    """`huber_loss` with `delta=beta`, divided by `beta`. With 0 it is `l1_loss`."""
    if not 0 <= beta < math.inf:
        raise ConfigError(f"beta must be finite and at least 0, got {beta!r}")
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return huber_loss(input, target, reduction=reduction, delta=beta) / beta


@builder
def cosine_embedding_loss(
    input1: Operand,
    input2: Operand,
    target: Operand,
    *,
    margin: float = 0.0,
    reduction: Reduction = "mean",
) -> Variable:
    """For the cosine `c` of two rows: `1 - c` where `target` is 1, `relu(c - margin)` where -1."""
    return CosineEmbeddingLoss(reduction=reduction, margin=margin).single(input1, input2, target)


# Probabilities


@register_op("binary_log_loss")
class BinaryLogLoss(Op):
    """Each logarithm is at least -100, and the slope is finite too: both as in PyTorch."""

    def expand(self, p: Variable, target: Variable) -> Variables:
        yes, no = self._logarithms(p)
        return [-(target * yes + (1 - target) * no)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        (p, target), (g,) = inputs, cotangents
        yes, no = self._logarithms(p)
        return [g * (p - target) / maximum(p * (1 - p), 1e-12), g * (no - yes)]

    def _logarithms(self, p: Variable) -> tuple[Variable, Variable]:
        return maximum(log(p), -100), maximum(log1p(-p), -100)


@register_op("binary_cross_entropy")
class BinaryCrossEntropy(Loss):
    def expand(self, input: Variable, target: Variable, weight: Variable) -> Variables:
        p, target = paired(input, target)
        outside = where(p < 0, True, p > 1)
        p = self.checked(p, where(outside, False, True), "a probability is outside [0, 1]")
        return [self.reduce(_times(BinaryLogLoss().single(p, target), weight, "weight"))]


@register_op("binary_cross_entropy_with_logits")
class BinaryCrossEntropyWithLogits(Loss):
    def expand(
        self, input: Variable, target: Variable, weight: Variable, pos_weight: Variable
    ) -> Variables:
        x, target = paired(input, target)
        yes = weigh(_times(target, pos_weight, "pos_weight"), logsigmoid(x))
        losses = -(yes + weigh(1 - target, logsigmoid(-x)))
        return [self.reduce(_times(losses, weight, "weight"))]


@dataclass(frozen=True)
class DivergenceConfig(LossConfig):
    log_target: bool = False


@register_op("kl_div")
class KlDiv(Loss):
    config: DivergenceConfig

    def expand(self, input: Variable, target: Variable) -> Variables:
        input, target = paired(input, target)
        if self.config.log_target:
            p, log_p = exp(target), where(target == -math.inf, 0, target)
        else:
            p, log_p = target, log(where(target == 0, 1, target))
        return [self.reduce(weigh(p, log_p - input))]


@builder
def binary_cross_entropy(
    input: Operand, target: Operand, weight: Operand | None = None, *, reduction: Reduction = "mean"
) -> Variable:
    """`-(t * log(p) + (1 - t) * log(1 - p))`, by `weight`. A `p` outside [0, 1] fails the run."""
    return BinaryCrossEntropy(reduction=reduction).single(input, target, _or_one(weight))


@builder
def binary_cross_entropy_with_logits(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: Reduction = "mean",
    pos_weight: Operand | None = None,
) -> Variable:
    """`binary_cross_entropy` of `sigmoid(input)`, exact for logits of any size.

    `pos_weight` multiplies the term of the positive outcome. Both weights broadcast to `input`.
    """
    op = BinaryCrossEntropyWithLogits(reduction=reduction)
    return op.single(input, target, _or_one(weight), _or_one(pos_weight))


@builder
def kl_div(
    input: Operand,
    target: Operand,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Variable:
    """`target * (log(target) - input)`, for log-probabilities `input`.

    `"batchmean"` divides the sum by the size of the first axis, which gives the mean divergence.
    """
    if reduction != "batchmean":
        return KlDiv(reduction=reduction, log_target=log_target).single(input, target)
    input, target = as_variables(input, target)
    return kl_div(input, target, reduction="sum", log_target=log_target) / size_of(input.shape[:1])
