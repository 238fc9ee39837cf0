"""Exponentials, logarithms, roots and powers.

WGSL promises little for these at the edges of their domains, and drivers deliver less, so the
special values are handled here and the built-ins see only ordinary arguments.
"""

import numpy as np

from sdgraph.base.dtypes import FLOATS, Array
from sdgraph.graph.building import core
from sdgraph.graph.op import Gradients
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.library import define
from sdgraph.ops.arithmetic import square
from sdgraph.ops.comparison import where
from sdgraph.ops.formulas import binary, unary

__all__ = ["exp", "expm1", "log", "log1p", "pow", "rsqrt", "sigmoid", "sqrt", "tanh"]

define("""
    fn exp_f32(x: f32) -> f32 {
        let ordinary = exp(clamp(x, -104.0, 88.72283));
        let bounded = select(select(ordinary, 0.0, x < -104.0), infinity(), x > 88.72283);
        return select(bounded, x, is_nan(x));
    }

    fn expm1_f32(x: f32) -> f32 {
        let end = 1.0 / 720.0 + x * (1.0 / 5040.0 + x / 40320.0);
        let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * end);
        let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * tail));
        return select(exp_f32(x) - 1.0, series, magnitude_bits(x) < 0x3f000000u);
    }

    // log((1 + s) / (1 - s)) for small s. Near 1, the built-in's error is only bounded absolutely.
    fn log_ratio(s: f32) -> f32 {
        let t = s * s;
        return 2.0 * s * (1.0 + t * (1.0 / 3.0 + t * (0.2 + t * (1.0 / 7.0 + t / 9.0))));
    }

    fn log_f32(x: f32) -> f32 {
        let ordinary = select(log(x), log_ratio((x - 1.0) / (x + 1.0)), abs(x - 1.05) < 0.35);
        let positive = select(x, ordinary, is_finite(x));
        return select(select(positive, nan(), sign_bit(x)), -infinity(), (x == 0.0) & !is_nan(x));
    }

    fn log1p_f32(x: f32) -> f32 {
        return select(log_f32(1.0 + x), log_ratio(x / (2.0 + x)), magnitude_bits(x) < 0x3e999999u);
    }

    fn sqrt_f32(x: f32) -> f32 { return select(sqrt(x), nan(), x < 0.0); }

    fn tanh_f32(x: f32) -> f32 {
        let grown = expm1_f32(2.0 * min(abs(x), 10.0));
        return select(copy_sign(grown / (grown + 2.0), x), x, is_nan(x));
    }

    fn sigmoid_f32(x: f32) -> f32 {
        let small = exp_f32(-abs(x));
        return select(1.0, small, sign_bit(x)) / (1.0 + small);
    }

    fn pow_f32(x: f32, y: f32) -> f32 {
        let whole = floor(y) == y;
        let odd = whole & (abs(y) < 16777216.0) & (fract(0.5 * y) != 0.0);
        let magnitude = exp_f32(y * log_f32(abs(x)));
        let signed = select(magnitude, -magnitude, sign_bit(x) & odd);
        let real = select(signed, nan(), (x < 0.0) & is_finite(x) & !whole);
        let unit = (magnitude_bits(x) == 0x3f800000u) & (!sign_bit(x) | is_inf(y));
        return select(real, 1.0, unit | (magnitude_bits(y) == 0u));
    }
""")


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)  # type: ignore[no-any-return]


def _pow_gradient(g: Variable, x: Variable, y: Variable, power: Variable) -> Gradients:
    # The inner `where`s keep infinities out of the branches not taken, for higher derivatives.
    slope = y * _pow(x, where(y == 0, 1, y - 1))
    return [g * slope, g * power * log(where(x == 0, 1, x))]


exp = unary("exp", "`e ** x`.", np.exp, "exp_f32({0})", lambda g, x, y: g * y, takes=FLOATS)
expm1 = unary(
    "expm1",
    "`exp(x) - 1`, accurate near 0.",
    np.expm1,
    "expm1_f32({0})",
    lambda g, x, y: g * exp(x),
    takes=FLOATS,
)
log = unary(
    "log", "The natural logarithm.", np.log, "log_f32({0})", lambda g, x, y: g / x, takes=FLOATS
)
log1p = unary(
    "log1p",
    "`log(1 + x)`, accurate near 0.",
    np.log1p,
    "log1p_f32({0})",
    lambda g, x, y: g / (1 + x),
    takes=FLOATS,
)
sqrt = unary(
    "sqrt", "The square root.", np.sqrt, "sqrt_f32({0})", lambda g, x, y: g / (2 * y), takes=FLOATS
)
rsqrt = unary(
    "rsqrt",
    "`1 / sqrt(x)`.",
    lambda x: 1 / np.sqrt(x),
    "1.0 / sqrt_f32({0})",
    lambda g, x, y: -0.5 * g * y * y * y,
    takes=FLOATS,
)
tanh = unary(
    "tanh",
    "The hyperbolic tangent.",
    np.tanh,
    "tanh_f32({0})",
    lambda g, x, y: g * (1 - square(y)),
    takes=FLOATS,
)
sigmoid = unary(
    "sigmoid",
    "`1 / (1 + exp(-x))`.",
    _sigmoid,
    "sigmoid_f32({0})",
    lambda g, x, y: g * y * (1 - y),
    takes=FLOATS,
)
_pow = binary("power", "", np.power, "pow_f32({0}, {1})", _pow_gradient, takes=FLOATS)


@core
def pow(x1: Operand, x2: Operand, /) -> Variable:
    """`x1 ** x2`. A small whole exponent, given as a number, is worked out by multiplying."""
    if isinstance(x1, Variable) and isinstance(x2, int | float) and x2 in (1, 2, 3, 4):
        base = x1 * type(x2)(1)
        return base if x2 == 1 else base * pow(base, 2) if x2 == 3 else square(pow(base, x2 // 2))
    return _pow(x1, x2)
