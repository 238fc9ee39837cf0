"""Metrics that are right over a whole data set, however it is cut into batches.

Each is a scalar variable, and a formula of `total`s. Run on a batch, it gives that batch's value. A
trainer adds up the totals over all batches, and only then works out the formula.
"""

from collections.abc import Sequence
from typing import Literal

from sdgraph import ops
from sdgraph.base.dims import Size
from sdgraph.base.dtypes import INTEGERS, Array, accumulator, float32, int32, promote, require_dtype
from sdgraph.base.errors import ConfigError, ShapeError
from sdgraph.base.shapes import require_shape
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.op import Gradients, Variables, builtin_op
from sdgraph.graph.operands import as_variable, as_variables, cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.ops.creation import iota

__all__ = [
    "accuracy",
    "f1",
    "mean",
    "mean_absolute_error",
    "mean_squared_error",
    "precision",
    "recall",
    "root_mean_squared_error",
    "top_k_accuracy",
    "total",
]

Average = Literal["binary", "macro", "micro", "weighted"]


@builtin_op("total")
class Total(ElementwiseOp):
    """The identity, as a mark that its value adds up over batches."""

    def expression(self, x: str) -> str:
        return x

    def reference(self, x: Array) -> Sequence[Array]:
        return [x]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        return cotangents

    def linear_in(self, inputs: Variables) -> Sequence[Sequence[int]]:
        return [(0,)]

    def simplify(self, inputs: Variables, output: Variable) -> Variable | None:
        return inputs[0]


@builder
def total(x: Operand, /) -> Variable:
    """A batch's count or sum, as a float, marked so that a trainer adds it up over batches."""
    x = as_variable(x)
    if not all(isinstance(size, int) for size in x.shape):
        raise ShapeError(f"a total must have a static shape, got {x}; sum over its rows first")
    return Total().single(cast(x, promote(x.dtype, float32)))


@builder
def mean(x: Operand, /, weights: "Operand | None" = None) -> Variable:
    """The mean of all elements, perhaps weighted. One of weight 0 is left out, even if NaN."""
    (x,) = promoted(x, floating=True)
    x = cast(x, accumulator(x.dtype))
    if weights is None:
        return total(ops.sum(x)) / total(as_variable(x.size, x.graph))
    weights = ops.broadcast_to(cast(as_variable(weights, x.graph), x.dtype), x.shape)
    return total(ops.sum(ops.where(weights == 0, 0, x * weights))) / total(ops.sum(weights))


def _errors(predictions: Operand, targets: Operand) -> Variable:
    predictions, targets = promoted(predictions, targets, floating=True)
    require_shape(targets.shape, predictions.shape, "the targets")
    wide = accumulator(predictions.dtype)
    return cast(predictions, wide) - cast(targets, wide)


@builder
def mean_absolute_error(predictions: Operand, targets: Operand) -> Variable:
    """The mean of `abs(predictions - targets)`, whose shapes must be equal."""
    return mean(ops.abs(_errors(predictions, targets)))


@builder
def mean_squared_error(predictions: Operand, targets: Operand) -> Variable:
    """The mean of `(predictions - targets) ** 2`, whose shapes must be equal."""
    return mean(ops.square(_errors(predictions, targets)))


@builder
def root_mean_squared_error(predictions: Operand, targets: Operand) -> Variable:
    """The root of `mean_squared_error`."""
    return ops.sqrt(mean_squared_error(predictions, targets))


def _checked_labels(
    labels: Variable, classes: Size, ignore_index: int | None
) -> tuple[Variable, Variable | None]:
    """The labels as range-checked int32s, and a mask of those not ignored, or None."""
    labels = cast(labels, promote(labels.dtype, int32))
    whole = cast(labels, int32)
    valid = (whole == labels) & (whole >= 0) & (whole < classes)
    counted = None if ignore_index is None else labels != ignore_index
    check = Check(CheckConfig(f"a metric's label is not a whole number in [0, {classes})"))
    return check.single(whole, valid if counted is None else valid | ~counted), counted


def _is_binary(scores: Variable, labels: Variable) -> bool:
    """Whether there is one score for each label, and not one for each class."""
    if scores.ndim == labels.ndim:
        require_shape(labels.shape, scores.shape, "with one score for each, the labels")
        if scores.ndim > 1 and scores.shape[-1] != 1 and labels.dtype.kind == "f":
            raise ShapeError(
                f"{labels} look one-hot; pass sd.argmax(labels, axis=-1), or make them bools if "
                "each is a yes or no of its own"
            )
        return True
    require_shape(labels.shape, scores.shape[:-1], "with classes last in the scores, the labels")
    if scores.shape[-1] == 1:
        raise ShapeError(f"{scores} has one class; for a yes or no, give it the labels' shape")
    return False


def _predicted(
    scores: Variable, labels: Variable, threshold: float | None
) -> tuple[Variable, Size]:
    """The class that is chosen for each label, and the number of classes."""
    if not _is_binary(scores, labels):
        return ops.argmax(scores, axis=-1), scores.shape[-1]
    if scores.dtype.kind != "f":
        return _checked_labels(scores, 2, None)[0], 2
    if threshold is None:
        message = "a metric's score is not a probability; for logits, pass threshold=0"
        scores = Check(CheckConfig(message)).single(scores, ~((scores < 0) | (scores > 1)))
        threshold = 0.5
    return cast(scores > threshold, int32), 2


@builder
def accuracy(
    scores: Operand,
    labels: Operand,
    *,
    threshold: float | None = None,
    ignore_index: int | None = None,
) -> Variable:
    """The share of the labels that are predicted.

    Args:
        scores: logits or probabilities with classes last. Or, in the shape of `labels`: the
            predicted classes as integers, or floats that mean class 1 above `threshold`.
        threshold: 0 for logits. None means 0.5, and fails on a score that is no probability.
        ignore_index: a label that counts for nothing, such as padding.
    """
    scores, labels = as_variables(scores, labels)
    if scores.dtype in INTEGERS and scores.ndim == labels.ndim:
        require_shape(labels.shape, scores.shape, "the labels")
        return mean(scores == labels, None if ignore_index is None else labels != ignore_index)
    predicted, classes = _predicted(scores, labels, threshold)
    labels, counted = _checked_labels(labels, classes, ignore_index)
    return mean(predicted == labels, counted)


@builder
def top_k_accuracy(
    scores: Operand, labels: Operand, k: int = 5, *, ignore_index: int | None = None
) -> Variable:
    """The share of the labels among the `k` best scores. As in `argmax`, the first wins a tie."""
    scores, labels = as_variables(scores, labels)
    if not hasattr(k, "__index__") or k < 1:
        raise ConfigError(f"k must be an int of at least 1, got {k!r}")
    require_dtype(labels.dtype, INTEGERS, "the labels' dtype")
    require_shape(labels.shape, scores.shape[:-1], "with classes last in the scores, the labels")
    labels, counted = _checked_labels(labels, scores.shape[-1], ignore_index)
    classes, label = iota(scores.graph, scores.shape[-1]), ops.expand_dims(labels, -1)
    own = ops.sum(ops.where(classes == label, scores, 0), -1, keepdims=True)
    behind = (scores < own) | ((scores == own) & (classes >= label))
    return mean(ops.sum(cast(~behind, int32), -1) < k, counted)


def _ratio(part: Variable, whole: Variable) -> Variable:
    return ops.where(whole > 0, part / whole, 0)


def _f_score(
    operands: tuple[Operand, Operand],
    recall_weight: float,
    average: Average | None,
    threshold: float | None,
    ignore_index: int | None,
) -> Variable:
    """Hits over a mix of predicted and actual counts: precision at 0, F1 at ½, recall at 1."""
    scores, labels = as_variables(*operands)
    average = average or ("binary" if _is_binary(scores, labels) else "macro")
    chosen, classes = _predicted(scores, labels, threshold)
    if average not in ("macro", "micro", "weighted") and (average, classes) != ("binary", 2):
        raise ConfigError(
            f"average must be 'macro', 'micro', 'weighted' or, for two classes, 'binary'; got "
            f"{average!r} for {classes} classes"
        )
    labels, counted = _checked_labels(labels, classes, ignore_index)
    each = iota(scores.graph, classes)

    def count(of: Variable, where: Variable | None) -> Variable:
        kept = of if where is None else ops.where(where, of, -1)
        return total(ops.sum(cast(ops.reshape(kept, (kept.size, 1)) == each, int32), 0))

    right = chosen == labels  # an ignored label may be a class too, as padding often is
    hits = count(labels, right if counted is None else right & counted)
    predicted, actual = count(chosen, counted), count(labels, counted)
    blend = (1 - recall_weight) * predicted + recall_weight * actual
    if average == "micro":
        return _ratio(ops.sum(hits), ops.sum(blend))
    if average == "binary":
        return _ratio(hits[1], blend[1])
    weights = actual if average == "weighted" else cast(predicted + actual > 0, float32)
    return _ratio(ops.sum(weights * _ratio(hits, blend)), ops.sum(weights))


@builder
def precision(
    scores: Operand,
    labels: Operand,
    *,
    average: Average | None = None,
    threshold: float | None = None,
    ignore_index: int | None = None,
) -> Variable:
    """The share of a class's predictions that are right, or 0 if there are none.

    Args:
        scores: with classes last, or one for each label, which means class 1 above `threshold`.
        average: as in scikit-learn. `"binary"` is class 1 alone, and the default for one score a
            label. Otherwise it is `"macro"`, the mean over the classes that occur or are
            predicted. `"weighted"` weighs them by their labels, and `"micro"` pools them.
    """
    return _f_score((scores, labels), 0.0, average, threshold, ignore_index)


@builder
def recall(
    scores: Operand,
    labels: Operand,
    *,
    average: Average | None = None,
    threshold: float | None = None,
    ignore_index: int | None = None,
) -> Variable:
    """The share of a class's labels that are predicted. The arguments are those of `precision`."""
    return _f_score((scores, labels), 1.0, average, threshold, ignore_index)


@builder
def f1(
    scores: Operand,
    labels: Operand,
    *,
    average: Average | None = None,
    threshold: float | None = None,
    ignore_index: int | None = None,
) -> Variable:
    """The harmonic mean of a class's precision and recall. The arguments are `precision`'s."""
    return _f_score((scores, labels), 0.5, average, threshold, ignore_index)
