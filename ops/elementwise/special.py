"""The error function and its complement."""

import math

import numpy as np

from sdgraph.graph.variable import Variable
from sdgraph.kernels.codegen.wgsl_functions import define, polynomial
from sdgraph.ops.elementwise.arithmetic import clip, square
from sdgraph.ops.elementwise.exponential import exp
from sdgraph.ops.elementwise.formula_op import float_function

__all__ = ["erf", "erfc"]

#: Beyond this the slope is 0 even in float64, and its own derivative must not be `0 * inf`.
_FLAT = 30.0

# Both polynomials interpolate at Chebyshev points. The first is erf(x) / x as a function of x ** 2,
# for x up to 1. The second is erfc(x) * exp(x ** 2) / t as a function of t - 1 / 2, where
# t = 2 / (2 + x), for x from 0.45 to 10.1.
_NEAR = """
    1.12837911 -0.37612626 0.112835944 -0.0268542115 0.00518908724 -0.00080168643 7.87587487e-05
"""
_TAIL = """
    0.510791361 0.68716079 0.558943629 0.145759135 -0.172032982 -0.103362277 0.0973845422
    0.0502566546 -0.0673965737
"""

define(polynomial("erf_near", map(float, _NEAR.split())))
define(polynomial("erfc_tail", map(float, _TAIL.split())))
define("""
    fn erfc_far(x: f32) -> f32 {
        let t = 2.0 / (2.0 + x);
        return t * erfc_tail(t - 0.5) * exp_f32(-x * x);
    }

    fn erf_f32(x: f32) -> f32 {
        let far = copy_sign(1.0 - erfc_far(abs(x)), x);
        return select(far, x * erf_near(x * x), magnitude_bits(x) < 0x3f800000u);
    }

    fn erfc_f32(x: f32) -> f32 {
        let tail = erfc_far(abs(x));
        let far = select(tail, 2.0 - tail, sign_bit(x));
        return select(far, 1.0 - x * erf_near(x * x), magnitude_bits(x) < 0x3f000000u);
    }
""")


def _slope(x: Variable) -> Variable:
    return 2 / math.sqrt(math.pi) * exp(-square(clip(x, -_FLAT, _FLAT)))


erf = float_function(
    "erf", "The error function.", np.vectorize(math.erf, "d"), lambda g, x, y: g * _slope(x)
)
erfc = float_function(
    "erfc",
    "`1 - erf(x)`, accurate for large `x`.",
    np.vectorize(math.erfc, "d"),
    lambda g, x, y: -g * _slope(x),
)
