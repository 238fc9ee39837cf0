"""Records for reductions, running totals and products."""

import numpy as np

import sdgraph as sd
from tests.ops.record import Case, Record, bools, floats, ints

NAN, INF = np.nan, np.inf


def reduction_cases(empty):
    return [
        Case(floats(3, 5)),
        Case(floats(3, 4, 8), axis=-1, keepdims=True),
        Case(floats(37, 8), axis=0),
        Case(floats(2, 3, 131), axis=(0, 2)),
        Case(floats(5, 64, dtype="float16"), axis=1).values_only(),
        Case(floats()),
        Case(ints(7, 3), axis=0),
        Case(ints(5, low=-(2**40), high=2**40, dtype="int64")),
        Case(bools(3, 2), axis=1),
        Case(np.float32([[1, NAN, 2], [-INF, -INF, -INF], [INF, 3e38, 0]]), axis=1).values_only(),
        Case(floats(0, 3), axis=0 if empty else 1),
    ]


POSITION_CASES = [
    Case(floats(3, 5)),
    Case(floats(6, 40), axis=1, keepdims=True),
    Case(ints(9, 4, low=0, high=3), axis=0),
    Case(np.float32([1, NAN, 5, NAN])),
]

SPREAD_CASES = [
    Case(floats(3, 5)),
    Case(floats(4, 7), axis=-1, correction=1, keepdims=True),
    Case(floats(2, 3, 40, dtype="float16", low=200, high=300), axis=(0, 2), ddof=1).values_only(),
    Case(ints(5, 2), axis=0),
]

TRUTH_CASES = [
    Case(bools(9, 2), axis=-1),
    Case(np.float32([[0, NAN], [0, -0.0], [1, 2]]), axis=1, keepdims=True),
    Case(ints(0, 3), axis=0),
]


def running(cumulate, initial):
    """The standard's form of a running total, which NumPy 2.0 lacks."""

    def oracle(x, axis=0, include_initial=False):
        totals = cumulate(x, axis)
        return np.insert(totals, 0, initial, axis) if include_initial else totals

    return oracle


RUNNING_CASES = [
    Case(floats(3, 5, 2), axis=-2, include_initial=True),
    Case(np.float32([2, 0, 3, 0, 5])),
    Case(ints(2, 7, low=1, high=2**9, dtype="int64"), axis=1),
    Case(floats(3, 0), axis=1, include_initial=True),
]


def logsumexp(x, axis=None, keepdims=False):
    return np.logaddexp.reduce(x, axis, keepdims=keepdims)


def einsum_case(subscripts, *shapes):
    return Case(subscripts, *(floats(*shape) for shape in shapes))


RECORDS = [
    Record(sd.any, np.any, TRUTH_CASES),
    Record(sd.all, np.all, TRUTH_CASES),
    Record(sd.count_nonzero, np.count_nonzero, TRUTH_CASES[1:]),
    Record(sd.var, np.var, SPREAD_CASES),
    Record(sd.std, np.std, SPREAD_CASES[1:3]),
    Record(
        sd.prod,
        np.prod,
        [
            Case(floats(2, 3, 5), axis=(0, 2), keepdims=True),
            Case(np.float32([[2, 0, 3], [0, 0, 3]]), axis=1),
            Case(ints(3, 4, dtype="uint8", low=1), axis=0),
            Case(floats(0, 3), axis=0),
        ],
    ),
    Record(
        sd.logsumexp,
        logsumexp,
        [
            Case(floats(3, 5), axis=-1, keepdims=True),
            Case(np.float32([[1e3, 1e3], [-INF, -INF], [INF, 1], [NAN, 1]]), axis=1).values_only(),
            Case(floats(0, 3), axis=0).values_only(),
        ],
    ),
    Record(
        sd.vector_norm,
        np.linalg.vector_norm,
        [
            Case(floats(3, 5)),
            Case(floats(3, 5), axis=0, ord=INF, keepdims=True),
            Case(floats(3, 5), axis=-1, ord=0.5),
        ],
    ),
    Record(sd.cumulative_sum, running(np.cumsum, 0), RUNNING_CASES),
    Record(sd.cumulative_prod, running(np.cumprod, 1), RUNNING_CASES),
    Record(sd.cumsum, np.cumsum, [Case(bools(2, 3)), Case(floats())]),
    Record(sd.cumprod, np.cumprod, [Case(floats(2, 3, dtype="float16")).values_only()]),
    Record(
        sd.einsum,
        np.einsum,
        [einsum_case("...ij,...kj->k...i", (2, 1, 3, 4), (2, 5, 4)), einsum_case("iij", (3, 3, 2))],
    ),
    Record(sd.tensordot, np.tensordot, [Case(floats(2, 3, 4), floats(4, 5, 2), ([0, -1], [2, 0]))]),
    Record(sd.vecdot, np.vecdot, [Case(floats(4, 1), floats(2, 4, 3), axis=-2)]),
    Record(sd.dot, np.dot, [Case(ints(2, 3), ints(4, 3, 5))]),
    Record(
        sd.cross, np.cross, [Case(floats(2, 3), floats(3)), Case(ints(3, 2), ints(3, 2), axis=0)]
    ),
    Record(
        sd.median,
        np.median,
        [
            Case(floats(3, 4), 1),
            Case(ints(3, 5), keepdims=True),
            Case(
                np.float32([[1, np.nan, 0], [np.inf, 2, np.inf], [3e38] * 3]), -1, keepdims=True
            ).values_only(),
        ],
    ),
    Record(sd.outer, np.outer, [Case(floats(2, 2), floats(3))]),
    Record(sd.trace, np.trace, [Case(floats(3, 4, 2), 1)]),
    Record(sd.sum, np.sum, reduction_cases(empty=True)),
    Record(sd.mean, np.mean, reduction_cases(empty=False)),
    Record(sd.max, np.max, reduction_cases(empty=False)),
    Record(sd.min, np.min, reduction_cases(empty=False)),
    Record(sd.argmax, np.argmax, POSITION_CASES),
    Record(sd.argmin, np.argmin, POSITION_CASES),
    Record(
        sd.matmul,
        np.matmul,
        [
            Case(floats(5, 7), floats(7, 3)),
            Case(floats(2, 3, 8), floats(8, 12)),
            Case(floats(2, 1, 3, 4), floats(5, 4, 6)),
            Case(floats(7), floats(7)),
            Case(floats(2, 0), floats(0, 3)),
            Case(floats(3, 6, dtype="float16"), floats(6, 5, dtype="float16")).values_only(),
            Case(ints(3, 4), ints(4)),
        ],
    ),
]
