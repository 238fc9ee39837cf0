"""Records for the functions that take or give indices."""

import numpy as np

import sdgraph as sd
from tests.ops.record import Case, Record, bools, floats, ints

NAN, INF = np.nan, np.inf
UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}


def scatter_add(x, indices, updates, axis=0):
    result = x.copy()
    np.add.at(result, (slice(None),) * (axis % x.ndim) + (indices,), updates)
    return result


def put_along_axis(x, indices, values, axis=-1, mode="set"):
    result = x.copy()
    for source in np.ndindex(indices.shape):
        target = list(source)
        target[axis] = indices[source]
        old, new = result[tuple(target)], values[source]
        result[tuple(target)] = new if mode == "set" else UFUNCS[mode](old, new)
    return result


def segments(reduce, empty):
    def oracle(data, ids, count):
        blank = np.full(data.shape[ids.ndim :], empty)
        return np.stack([reduce(data[ids == n], 0) if n in ids else blank for n in range(count)])

    return oracle


def argsort(x, axis=-1, descending=False):
    """Ranks stand in for the values, so that negating them turns the order round for any dtype."""
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x.ravel() if axis is None else x, argsort(x, axis, descending), axis)


def top_k(x, k, axis=-1, largest=True):
    indices = argsort(x, axis, largest).take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def one_hot(indices, count, axis=-1, dtype="float32"):
    return np.moveaxis(np.eye(count, dtype=dtype)[indices], -1, axis)


SEGMENTS = Case(floats(6, 2), np.int32([3, 0, 3, 1, 0, 3]), 4)
AWKWARD = np.float32([NAN, 0.0, INF, -0.0, -NAN, -INF, 0.0, 1e-45, -2])

RECORDS = [
    Record(
        sd.take,
        np.take,
        [
            Case(floats(2, 5, 4), ints(3, 2, low=-5, high=5), axis=-2),
            Case(bools(2, 3), ints(low=0, high=6, dtype="int64")),
            Case(floats(3, 2), ints(0), axis=0),
        ],
    ),
    Record(
        sd.take_along_axis,
        np.take_along_axis,
        [Case(floats(3, 5, 1), ints(1, 4, 2, low=-5, high=5), axis=1)],
    ),
    Record(
        sd.scatter_add,
        scatter_add,
        [
            Case(floats(2, 3), ints(7, low=-3, high=3), floats(2, 7), axis=-1),
            Case(ints(4, dtype="int64"), ints(9, low=0, high=4, dtype="uint8"), 2**40),
        ],
    ),
    Record(
        sd.put_along_axis,
        put_along_axis,
        [
            Case(floats(3, 2), ints(4, 2, low=-2, high=2), floats(4, 2), axis=0, mode=mode)
            for mode in ("set", "min")
        ],
    ),
    Record(sd.segment_sum, segments(np.sum, 0), [SEGMENTS]),
    Record(sd.segment_mean, segments(np.mean, 0), [SEGMENTS]),
    Record(sd.segment_max, segments(np.max, -INF), [Case(floats(4), np.int32([1, 0, 1, 1]), 2)]),
    Record(sd.segment_min, segments(np.min, INF), [Case(*SEGMENTS.args).values_only()]),
    Record(sd.one_hot, one_hot, [Case(ints(2, 3, low=0, high=4), 4, axis=1)]),
    Record(
        sd.argsort,
        argsort,
        [Case(AWKWARD), Case(AWKWARD, descending=True), Case(bools(3, 2), None), Case(ints(2, 0))],
    ),
    Record(sd.sort, sort, [Case(floats(5, 2), axis=0), Case(ints(1, dtype="int64"))]),
    Record(sd.top_k, top_k, [Case(floats(2, 7), 3), Case(ints(6, 2), 2, axis=0, largest=False)]),
    Record(
        sd.searchsorted,
        np.searchsorted,
        [
            Case(np.float32([-INF, 0, 0, 1, NAN]), AWKWARD.reshape(3, 3), side="right"),
            Case(np.int64([2**40, -1, 5]), np.int64([5, 2**41, -2]), sorter=np.int32([1, 2, 0])),
            Case(floats(0), floats()),
        ],
    ),
    Record(sd.isin, np.isin, [Case(AWKWARD, np.float32([[NAN, 0], [-2, 7]]))]),
]
