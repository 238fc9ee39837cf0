"""Losses, by PyTorch's definitions, with classes last. They are worked out in at least float32.

A prediction and its target must have equal shapes: broadcasting them is nearly always a bug. An
outcome whose probability is zero adds nothing to a loss, even if its log-probability is `-inf`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from sdgraph.base.dtypes import INTEGERS, int32, promote, require_dtype
from sdgraph.base.errors import ConfigError
from sdgraph.base.shapes import broadcast_shapes, require_shape, size_of
from sdgraph.graph.building import builder
from sdgraph.graph.config import Config
from sdgraph.graph.op import Gradients, Op, Variables, register_op
from sdgraph.graph.operands import as_variables, cast
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.arithmetic import abs, maximum, square
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.ops.comparison import isinf, where
from sdgraph.ops.creation import iota
from sdgraph.ops.exponential import exp, log, log1p, rsqrt
from sdgraph.ops.lookups import take
from sdgraph.ops.nn.activations import hardtanh, logsigmoid, relu
from sdgraph.ops.nn.normalization import widened
from sdgraph.ops.nn.softmax import log_softmax
from sdgraph.ops.reductions import mean, sum
from sdgraph.ops.views import expand_dims, moveaxis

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


def _pair(input: Variable, target: Variable) -> tuple[Variable, Variable]:
    require_shape(target.shape, input.shape, "the target")
    return widened(input), widened(target)


def _weigh(probability: Variable, logarithm: Variable) -> Variable:
    """The product, in which zero times infinity is zero."""
    return probability * where(probability == 0, where(isinf(logarithm), 0, logarithm), logarithm)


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
        input, target = _pair(input, target)
        return [self.reduce(square(input - target))]


@register_op("l1_loss")
class L1Loss(Loss):
    def expand(self, input: Variable, target: Variable) -> Variables:
        input, target = _pair(input, target)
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
        input, target = _pair(input, target)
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


# One class of many


@dataclass(frozen=True)
class ClassConfig(LossConfig):
    ignore_index: int = -100
    label_smoothing: float = 0.0
    axis: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("label_smoothing", 0 <= self.label_smoothing <= 1, "from 0 to 1")


@register_op("nll_loss")
class NllLoss(Loss):
    """Takes `(input, target)`, or with class weights `(input, target, weight)`."""

    config: ClassConfig

    def log_probabilities(self, scores: Variable) -> Variable:
        return scores

    def expand(
        self, input: Variable, target: Variable, weight: Variable | None = None
    ) -> Variables:
        scores = widened(moveaxis(input, self.config.axis, -1))
        if weight is not None:
            require_shape(weight.shape, scores.shape[-1:], "the class weights")
        if target.dtype.kind == "f" and target.ndim == input.ndim:
            return [
                self._soft(scores, moveaxis(_pair(input, target)[1], self.config.axis, -1), weight)
            ]
        require_dtype(target.dtype, INTEGERS, "the labels' dtype")
        require_shape(target.shape, scores.shape[:-1], "the labels")
        return [self._hard(scores, cast(target, promote(target.dtype, int32)), weight)]

    def _hard(self, scores: Variable, labels: Variable, weight: Variable | None) -> Variable:
        classes, smoothing = scores.shape[-1], self.config.label_smoothing
        ignored = labels == self.config.ignore_index
        valid = where(ignored, True, where(labels < 0, False, labels < classes))
        problem = f"a label is outside [0, {classes}), and is not ignore_index"
        labels = self.checked(cast(where(ignored, -1, labels), int32), valid, problem)
        column = expand_dims(labels, -1)
        chosen = column == iota(scores.graph, classes)
        # An ignored row may hold anything, as padding does, so its scores are replaced.
        logarithms = self.log_probabilities(where(column < 0, 0, scores))
        losses, shares = -sum(where(chosen, logarithms, 0), -1), cast(labels >= 0, scores.dtype)
        if weight is not None:
            shares = where(labels < 0, 0, take(widened(weight), labels))
            losses = _weigh(shares, losses)
        if smoothing:
            spread = -sum(logarithms if weight is None else _weigh(weight, logarithms), -1)
            losses = (1 - smoothing) * losses + smoothing * where(labels < 0, 0, spread) / classes
        if self.config.reduction != "mean":
            return self.reduce(losses)
        return sum(losses) / sum(shares)

    def _soft(self, scores: Variable, target: Variable, weight: Variable | None) -> Variable:
        config, classes = self.config, scores.shape[-1]
        config.require("ignore_index", config.ignore_index < 0, "left out with soft labels")
        if smoothing := config.label_smoothing:
            target = (1 - smoothing) * target + smoothing / scores.graph.literal(
                classes, target.dtype
            )
        target = target if weight is None else target * weight
        return self.reduce(-sum(_weigh(target, self.log_probabilities(scores)), -1))


@register_op("cross_entropy")
class CrossEntropy(NllLoss):
    def log_probabilities(self, scores: Variable) -> Variable:
        return log_softmax(scores)


@builder
def cross_entropy(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Variable:
    """The negative log-probability of `target`, from logits whose classes lie along `axis`.

    Args:
        target: integer labels, or probabilities of the shape of `input`. A label that is neither a
            class nor `ignore_index` fails the run.
        weight: one for each class. With labels, the mean divides by the sum of their weights.
        ignore_index: rows with this label give no loss and no gradient, and a mean omits them.
        label_smoothing: the part of the target that is spread evenly over all classes.
    """
    op = CrossEntropy(ClassConfig(reduction, ignore_index, label_smoothing, axis))
    return op.single(input, target, *([] if weight is None else [weight]))


@builder
def nll_loss(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    axis: int = -1,
) -> Variable:
    """`cross_entropy`, from log-probabilities."""
    op = NllLoss(ClassConfig(reduction, ignore_index, axis=axis))
    return op.single(input, target, *([] if weight is None else [weight]))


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
        p, target = _pair(input, target)
        outside = where(p < 0, True, p > 1)
        p = self.checked(p, where(outside, False, True), "a probability is outside [0, 1]")
        return [self.reduce(_times(BinaryLogLoss().single(p, target), weight, "weight"))]


@register_op("binary_cross_entropy_with_logits")
class BinaryCrossEntropyWithLogits(Loss):
    def expand(
        self, input: Variable, target: Variable, weight: Variable, pos_weight: Variable
    ) -> Variables:
        x, target = _pair(input, target)
        yes = _weigh(_times(target, pos_weight, "pos_weight"), logsigmoid(x))
        losses = -(yes + _weigh(1 - target, logsigmoid(-x)))
        return [self.reduce(_times(losses, weight, "weight"))]


@dataclass(frozen=True)
class DivergenceConfig(LossConfig):
    log_target: bool = False


@register_op("kl_div")
class KlDiv(Loss):
    config: DivergenceConfig

    def expand(self, input: Variable, target: Variable) -> Variables:
        input, target = _pair(input, target)
        if self.config.log_target:
            p, log_p = exp(target), where(target == -math.inf, 0, target)
        else:
            p, log_p = target, log(where(target == 0, 1, target))
        return [self.reduce(_weigh(p, log_p - input))]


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
