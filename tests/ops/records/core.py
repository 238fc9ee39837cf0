"""Records for casting, views, slices, joins, gathers, reductions and matrix products."""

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

RECORDS = [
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
