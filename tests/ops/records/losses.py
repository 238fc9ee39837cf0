"""Records for the losses."""

import numpy as np

import sdgraph as sd
from tests.ops.record import Case, Record, bools, floats, ints

losses = sd.losses


def reduced(each):
    """An oracle, from the loss of each element."""

    def oracle(*arrays, reduction="mean", **settings):
        values = each(*arrays, **settings)
        divisors = {"sum": 1, "mean": values.size, "batchmean": len(values)}
        return values if reduction == "none" else values.sum() / divisors[reduction]

    return oracle


def nll_loss(
    x, target, weight=None, ignore_index=-100, reduction="mean", label_smoothing=0, axis=-1
):
    x = np.moveaxis(x, axis, -1)
    classes = x.shape[-1]
    weight = np.ones(classes) if weight is None else weight
    if target.dtype.kind == "f":
        target, shares = np.moveaxis(target, axis, -1), np.ones(x.shape[:-1])
    else:
        kept = target != ignore_index
        target = np.eye(classes)[target * kept]
        shares, weight = kept * (target @ weight), kept[..., None] * weight
    mass = weight * (target * (1 - label_smoothing) + label_smoothing / classes)
    rows = -np.where(mass == 0, 0, mass * x).sum(-1)
    return {"none": rows, "sum": rows.sum(), "mean": rows.sum() / shares.sum()}[reduction]


def cross_entropy(x, *others, axis=-1, **settings):
    return nll_loss(x - np.logaddexp.reduce(x, axis, keepdims=True), *others, axis=axis, **settings)


def huber(x, y, delta=1.0):
    return np.where(abs(x - y) < delta, (x - y) ** 2 / 2, delta * (abs(x - y) - delta / 2))


def binary(p, target, weight=1, pos_weight=1):
    return -weight * (pos_weight * target * np.log(p) + (1 - target) * np.log(1 - p))


def divergence(x, target, log_target=False):
    target = np.exp(target) if log_target else target
    return np.where(target == 0, 0, target * (np.log(target) - x))


def cosine(a, b, target, margin=0.0):
    c = np.sum(a * b, -1) / np.sqrt(np.sum(a * a, -1) * np.sum(b * b, -1))
    return np.where(target == 1, 1 - c, np.maximum(c - margin, 0))


def chances(*shape):
    return floats(*shape, low=0.05, high=0.95)


PAIR = floats(3, 5), floats(3, 5)
LABELS = np.int32([2, 0, 1, 1, 3])
MASKED = np.float32([[1, -np.inf, 2], [-np.inf, 0, -np.inf]])

RECORDS = [
    Record(
        sd.weighted_mean,
        lambda x, w: np.average(np.nan_to_num(x), weights=np.broadcast_to(w, x.shape)),
        [
            Case(floats(3, 5), chances(3, 5)),
            Case(floats(3, 5), chances(3, 1)),
            Case(ints(4), np.array([True, False, True, True])),
            Case(floats(3), np.float32([0, 2, 1])),
            Case(np.float32([1, np.nan, 4]), np.float32([1, 0, 2])).values_only(),
        ],
    ),
    Record(
        losses.mse_loss,
        reduced(lambda x, y: (x - y) ** 2),
        [
            Case(*PAIR),
            Case(floats(4), ints(4), reduction="none"),
            Case(floats(9, high=900, dtype="float16"), floats(9, dtype="float16")).values_only(),
        ],
    ),
    Record(losses.l1_loss, reduced(lambda x, y: abs(x - y)), [Case(*PAIR, reduction="sum")]),
    Record(losses.huber_loss, reduced(huber), [Case(*PAIR), Case(*PAIR, delta=0.4)]),
    Record(
        losses.smooth_l1_loss,
        reduced(lambda x, y, beta: huber(x, y, beta) / beta if beta else abs(x - y)),
        [Case(*PAIR, beta=0.7), Case(*PAIR, beta=0)],
    ),
    Record(
        losses.cosine_embedding_loss,
        reduced(cosine),
        [Case(floats(5, 3), floats(5, 3), np.int32([1, -1, -1, 1, -1]), margin=0.1)],
    ),
    Record(
        losses.cross_entropy,
        cross_entropy,
        [
            Case(floats(5, 4), LABELS),
            Case(floats(5, 4), LABELS, chances(4), ignore_index=1, label_smoothing=0.2),
            Case(
                floats(2, 4, 3), ints(2, 3, low=0, high=4, dtype="int64"), axis=1, reduction="none"
            ),
            Case(floats(5, 4), chances(5, 4), chances(4), label_smoothing=0.1),
            Case(floats(4, dtype="float16"), np.array(3, "uint8")).values_only(),
            Case(MASKED, np.float32([[0.5, 0, 0.5], [0, 1, 0]]), reduction="sum").values_only(),
        ],
    ),
    Record(
        losses.nll_loss, nll_loss, [Case(floats(5, 4), np.int32([2, -100, 1, 1, 3]), chances(4))]
    ),
    Record(
        losses.binary_cross_entropy,
        reduced(binary),
        [Case(chances(3, 5), chances(3, 5), chances(5)), Case(chances(4), bools(4))],
    ),
    Record(
        losses.binary_cross_entropy_with_logits,
        reduced(lambda x, *others, **settings: binary(1 / (1 + np.exp(-x)), *others, **settings)),
        [
            Case(floats(3, 5), chances(3, 5), chances(3, 1), pos_weight=chances(5)),
            Case(floats(4), bools(4), reduction="none"),
        ],
    ),
    Record(
        losses.kl_div,
        reduced(divergence),
        [
            Case(floats(3, 5), chances(3, 5), reduction="batchmean"),
            Case(*PAIR, log_target=True),
            Case(MASKED, np.float32([[0.5, 0, 0.5], [0, 1, 0]]), reduction="none").values_only(),
        ],
    ),
]
