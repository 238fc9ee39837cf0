"""Records for the pools."""

import numpy as np

import sdgraph as sd
from tests.ops.nn.loops import adaptive_windows, pool, sliding_windows
from tests.ops.record import Case, Record, floats, ints

SLIDING = {
    "max_pool1d": [Case(ints(2, 7, 3, low=-9, high=0), kernel=3, padding=1)],
    "max_pool2d": [
        Case(floats(2, 5, 6, 4), kernel=3, stride=2, padding="same"),
        Case(floats(2, 3, 6, 5), dilation=(2, 1), ceil_mode=True, data_format="NCHW"),
    ],
    "max_pool3d": [Case(floats(1, 4, 3, 5, 2), kernel=(2, 1, 2))],
    "min_pool1d": [
        Case(ints(2, 3, 6, low=1, high=255, dtype="uint8"), padding=1, data_format="NCW")
    ],
    "min_pool2d": [Case(floats(2, 5, 4, 3), stride=1, padding=((1, 0), (0, 2)), dilation=2)],
    "min_pool3d": [Case(ints(1, 2, 3, 4, 2, low=2**40, high=2**41, dtype="int64"), padding="same")],
    "avg_pool1d": [Case(ints(2, 9, 3), kernel=3, stride=2, dilation=2, padding=2)],
    "avg_pool2d": [
        Case(floats(2, 5, 6, 4), kernel=3, stride=2, padding="same"),
        Case(floats(1, 6, 7, 3), kernel=3, padding=1, ceil_mode=True, count_include_pad=True),
    ],
    "avg_pool3d": [Case(floats(1, 2, 4, 2, 4, low=2e4, high=6e4, dtype="float16")).values_only()],
}
ADAPTIVE = {
    "adaptive_max_pool1d": [Case(floats(2, 3, 4), 5)],
    "adaptive_max_pool2d": [Case(floats(2, 3, 7, 6), (3, 2), data_format="NCHW")],
    "adaptive_max_pool3d": [Case(ints(1, 4, 3, 5, 2), (2, None, 1))],
    "adaptive_avg_pool1d": [Case(floats(2, 6, 4), 1)],
    "adaptive_avg_pool2d": [Case(floats(2, 7, 3, 4), (3, 4))],
    "adaptive_avg_pool3d": [Case(ints(1, 4, 3, 5, 2), 2)],
}


def over_pixels(reduce):
    axes = {
        "NHWC": {2: 0, 3: (0, 1), 4: (1, 2)},
        "NCHW": {2: 1, 3: (1, 2), 4: (2, 3)},
    }
    return lambda x, data_format="NHWC": reduce(x, axes[data_format][x.ndim])


RECORDS = [
    *(Record(getattr(sd.nn, n), pool(n[:3], sliding_windows), c) for n, c in SLIDING.items()),
    *(Record(getattr(sd.nn, n), pool(n[9:12], adaptive_windows), c) for n, c in ADAPTIVE.items()),
    Record(sd.nn.global_max_pool, over_pixels(np.max), [Case(floats(3, 4, 5), "NCHW")]),
    Record(sd.nn.global_min_pool, over_pixels(np.min), [Case(floats(5, 3))]),
    Record(sd.nn.global_avg_pool, over_pixels(np.mean), [Case(floats(2, 3, 5, 4))]),
]
