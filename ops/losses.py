"""Losses, by PyTorch's definitions, with classes last. They are worked out in at least float32."""

from typing import Literal

from sdgraph.base.dtypes import INTEGERS, accumulator, int32, promote, require_dtype
from sdgraph.base.errors import ConfigError
from sdgraph.base.shapes import require_shape
from sdgraph.graph.building import builder
from sdgraph.graph.operands import as_variables, cast, promoted
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.arithmetic import square
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.ops.comparison import where
from sdgraph.ops.creation import iota
from sdgraph.ops.nn.softmax import log_softmax
from sdgraph.ops.reductions import mean, sum
from sdgraph.ops.views import expand_dims

__all__ = ["cross_entropy", "mse_loss"]

Reduction = Literal["mean", "sum", "none"]


def _reduce(losses: Variable, reduction: Reduction) -> Variable:
    if reduction not in ("mean", "sum", "none"):
        raise ConfigError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else sum(losses)


@builder
def mse_loss(input: Operand, target: Operand, *, reduction: Reduction = "mean") -> Variable:
    """The squared error. The shapes must be equal: broadcasting here is nearly always a bug."""
    input, target = promoted(input, target, floating=True)
    require_shape(target.shape, input.shape, "the target")
    wide = accumulator(input.dtype)
    return _reduce(square(cast(input, wide) - cast(target, wide)), reduction)


@builder
def cross_entropy(input: Operand, target: Operand, *, reduction: Reduction = "mean") -> Variable:
    """The negative log-probability of the classes `target`, from logits with classes last."""
    logits, labels = as_variables(input, target)
    require_dtype(labels.dtype, INTEGERS, "the labels' dtype")
    require_shape(labels.shape, logits.shape[:-1], "the labels")
    classes, labels = logits.shape[-1], cast(labels, promote(labels.dtype, int32))
    check = Check(CheckConfig(f"cross_entropy: a label is outside [0, {classes})"))
    labels = check.single(labels, where(labels < 0, False, labels < classes))
    chosen = expand_dims(labels, -1) == iota(logits.graph, classes)
    log_probabilities = log_softmax(cast(logits, accumulator(logits.dtype)))
    return _reduce(-sum(where(chosen, log_probabilities, 0), -1), reduction)
