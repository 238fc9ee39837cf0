"""Records for the elementwise functions. `test_elementwise.py` has their dtypes and their edges."""

import math

import numpy as np

import sdgraph as sd
from tests.ops.record import Case, Record, bools, floats, ints

#: The oracles that NumPy 2.0 does not have under the same name, or with the same arguments.
ORACLES = {
    "clip": lambda x, min=None, max=None: np.clip(x, min, max),
    "erf": np.vectorize(math.erf, "d"),
    "erfc": np.vectorize(math.erfc, "d"),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}

ANYWHERE = """
    abs asinh atan ceil cos cosh erf erfc exp exp2 expm1 floor isfinite isinf isnan negative
    positive round sigmoid sign signbit sin sinh square tanh trunc
"""
PAIRS = """
    add atan2 copysign equal greater greater_equal hypot less less_equal logaddexp maximum minimum
    multiply not_equal subtract
"""


def oracle_for(name):
    return ORACLES.get(name) or getattr(np, name)


def each(names, *cases):
    return [Record(getattr(sd, name), oracle_for(name), list(cases)) for name in names.split()]


def float32_nextafter(x1, x2):
    return np.nextafter(np.float32(x1), np.float32(x2))


RECORDS = [
    *each(ANYWHERE, Case(floats(7))),
    *each("acos asin atanh tan", Case(floats(7, low=-0.9, high=0.95))),
    *each("acosh log log10 log1p log2 reciprocal rsqrt sqrt", Case(floats(7, low=1.1, high=9))),
    *each(PAIRS, Case(floats(7), floats(7))),
    *each("divide floor_divide fmod remainder", Case(floats(7, high=9), floats(7, low=0.5))),
    *each("bitwise_and bitwise_or bitwise_xor", Case(ints(3, 1), ints(5))),
    *each("bitwise_left_shift bitwise_right_shift", Case(ints(3, 1), ints(5, low=0))),
    *each("bitwise_invert logical_not", Case(ints(7, low=-1, high=2))),
    *each("logical_and logical_or logical_xor", Case(bools(3, 1), np.float32([0, 0.5, np.nan]))),
    *each("pow", Case(floats(7, low=0.2), floats(7)), Case(floats(7), 3), Case(2, ints(7, low=0))),
    *each("where", Case(bools(3, 1), floats(5), floats(3, 5)), Case(bools(4), floats(), -9)),
    *each("clip", Case(floats(3, 5), floats(5, high=0), 1.0), Case(ints(7), max=2)),
    *each("nan_to_num", Case(np.float32([np.nan, np.inf, 1]), posinf=9).values_only()),
    *each("isclose allclose", Case(np.float32([1, 1, np.inf]), np.float32([1.05, 2, np.inf]), 0.1)),
    Record(sd.nextafter, float32_nextafter, [Case(floats(7), floats(7)).values_only()]),
    Record(sd.astype, np.astype, [Case(floats(7), "int32"), Case(ints(3), "float16")]),
    Record(sd.stop_gradient, np.copy, [Case(floats(7)).values_only()]),
]
