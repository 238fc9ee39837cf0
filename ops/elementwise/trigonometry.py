"""Circular and hyperbolic functions, and their inverses, accurate over the whole range of floats.

WGSL bounds the error of its own only absolutely, and of `sin` and `cos` only within one turn, so
none of them is used.
"""

import math

import numpy as np

from sdgraph.base.dtypes import FLOATS
from sdgraph.graph.op import Gradients
from sdgraph.graph.variable import Variable
from sdgraph.kernels.codegen.wgsl_functions import define, polynomial
from sdgraph.ops.elementwise.arithmetic import square
from sdgraph.ops.elementwise.comparison import where
from sdgraph.ops.elementwise.exponential import HypotSlope, hypot, rsqrt, safe_hypot
from sdgraph.ops.elementwise.formula_op import Unary, binary, float_function, wide_range_function

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "sin",
    "sinh",
    "tan",
]

define(polynomial("sin_series", [(-1) ** n / math.factorial(2 * n + 1) for n in range(5)]))
define(polynomial("cos_series", [(-1) ** n / math.factorial(2 * n) for n in range(6)]))
define(polynomial("atan_series", [(-1) ** n / (2 * n + 1) for n in range(9)]))
define("""
    // The 96 bits of 2 / pi that matter at this exponent. Earlier ones only add whole turns.
    fn quarter_turn_bits(exponent: u32) -> vec3<u32> {
        let first = exponent - 120u;
        var words = vec4(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
        words = select(words, vec4(words.yzw, 0xf534ddc0u), first >= 32u);
        words = select(words, vec4(words.yzw, 0xdb629599u), first >= 64u);
        words = select(words, vec4(words.yzw, 0x3c439041u), first >= 96u);
        words = select(words, vec4(words.yzw, 0xfe5163abu), first >= 128u);
        let shift = vec3(first & 31u);
        return (words.xyz << shift) | ((words.yzw >> vec3(1u)) >> (31u - shift));
    }

    // The angle is reduced in integers, where no driver can reorder away the digits that cancel.
    fn sin_cos(x: f32) -> vec2<f32> {
        let bits = magnitude_bits(x);
        let digits = (bits & 0x7fffffu) | 0x800000u;
        let scale = quarter_turn_bits(bits >> 23u);
        let last = vec2(multiply_high(digits, scale.z), 0u);
        let turns = add_i64(multiply_i64(vec2(digits, 0u), scale.yx), last);
        let small = bits < 0x3f490fdbu;
        let quarter = select((turns.y + 0x20000000u) >> 30u, 0u, small);
        let rest = f32_from_i64(vec2(turns.x, turns.y - (quarter << 30u)));
        let r = select(rest * 3.40612158e-19, abs(x), small);  // (pi / 2) / 2^62
        let near = vec2(r * sin_series(r * r), cos_series(r * r));
        let sizes = bitcast<vec2<u32>>(select(near, near.yx, (quarter & 1u) == 1u));
        let flips = vec2((quarter >> 1u) ^ u32(sign_bit(x)), (quarter + 1u) >> 1u) << vec2(31u);
        return select(vec2(nan()), bitcast<vec2<f32>>(sizes ^ flips), is_finite(x));
    }

    fn sin_f32(x: f32) -> f32 { return sin_cos(x).x; }
    fn cos_f32(x: f32) -> f32 { return sin_cos(x).y; }

    fn tan_f32(x: f32) -> f32 {
        let both = sin_cos(x);
        return both.x / both.y;
    }

    fn atan2_f32(y: f32, x: f32) -> f32 {
        let bits = vec2(magnitude_bits(x), magnitude_bits(y));
        let ratio = bitcast<f32>(min(bits.x, bits.y)) / bitcast<f32>(max(bits.x, bits.y));
        let t = select(ratio, f32(bits.x != 0u), bits.x == bits.y);
        let r = select(t, (t - 1.0) / (t + 1.0), t > 0.41421356);
        let eighth = r * atan_series(r * r) + select(0.0, 0.785398163, t > 0.41421356);
        let quarter = select(eighth, 1.57079633 - eighth, bits.y > bits.x);
        let angle = select(quarter, 3.14159265 - quarter, sign_bit(x));
        return select(nan(), copy_sign(angle, y), ordered(x, y));
    }

    fn other_leg(x: f32) -> f32 { return abs(sqrt_f32((1.0 - x) * (1.0 + x))); }
    fn atan_f32(x: f32) -> f32 { return atan2_f32(x, 1.0); }
    fn asin_f32(x: f32) -> f32 { return atan2_f32(x, other_leg(x)); }
    fn acos_f32(x: f32) -> f32 { return atan2_f32(other_leg(x), x); }

    // exp(x) / 2, which is finite for some x where exp(x) is not.
    fn half_exp(x: f32) -> f32 {
        let root = exp_f32(0.5 * x);
        return disguise(0.5 * root) * root;
    }

    fn sinh_f32(x: f32) -> f32 {
        let grown = expm1_f32(abs(x));
        let moderate = 0.5 * (grown + grown / (grown + 1.0));
        return copy_sign(select(half_exp(abs(x)), moderate, magnitude_bits(x) < 0x41800000u), x);
    }

    fn cosh_f32(x: f32) -> f32 {
        let large = half_exp(abs(x));
        return large + 0.25 / large;
    }

    fn asinh_f32(x: f32) -> f32 {
        let a = abs(x);
        let moderate = log1p_f32(a + a * a / (1.0 + sqrt(1.0 + a * a)));
        let large = log_f32(a) + 0.693147181;
        return copy_sign(select(large, moderate, magnitude_bits(x) < 0x46000000u), x);
    }

    fn acosh_f32(x: f32) -> f32 {
        let above = disguise(x - 1.0);
        let moderate = log1p_f32(above + sqrt(above * (x + 1.0)));
        let size = select(log_f32(x) + 0.693147181, moderate, magnitude_bits(x) < 0x46000000u);
        return select(size, nan(), bitcast<i32>(x) < 0x3f800000);
    }

    fn atanh_f32(x: f32) -> f32 {
        let size = 0.5 * log1p_f32(2.0 * abs(x) / (1.0 - abs(x)));
        return select(copy_sign(size, x), nan(), magnitude_bits(x) > 0x3f800000u);
    }
""")


def _atan2_gradient(g: Variable, x1: Variable, x2: Variable, angle: Variable) -> Gradients:
    cosine, sine = HypotSlope().single(x2, x1), HypotSlope().single(x1, x2)
    length = safe_hypot(x1, x2)
    return [g * (cosine / length), -g * (sine / length)]


def _atan_gradient(g: Variable, x: Variable, angle: Variable) -> Variable:
    """Far out, the derivative of `1 / (1 + x ** 2)` would multiply a zero by an overflow."""
    far = abs(x) > 1e9
    return g * where(far, square(1 / where(far, x, 1)), 1 / (1 + square(where(far, 0, x))))


def _one_minus_square(x: Variable) -> Variable:
    """`1 - x ** 2`. As a product it is accurate near 1, and as a difference its slope is near 0."""
    return where(abs(x) < 0.5, 1 - square(x), (1 - x) * (1 + x))


sin: Unary = float_function("sin", "The sine.", np.sin, lambda g, x, y: g * cos(x))
cos: Unary = float_function("cos", "The cosine.", np.cos, lambda g, x, y: -g * sin(x))
tan = wide_range_function("tan", "The tangent.", np.tan, lambda g, x, y: g * (1 + square(y)))
asin = float_function(
    "asin", "The inverse sine.", np.arcsin, lambda g, x, y: g * rsqrt(_one_minus_square(x))
)
acos = float_function(
    "acos", "The inverse cosine.", np.arccos, lambda g, x, y: -g * rsqrt(_one_minus_square(x))
)
atan = float_function("atan", "The inverse tangent.", np.arctan, _atan_gradient)
atan2 = binary(
    "atan2",
    "The angle of the point `(x2, x1)`, from `-pi` to `pi`. Its gradient at the origin is 0.",
    np.arctan2,
    "atan2_f32({0}, {1})",
    _atan2_gradient,
    takes=FLOATS,
)
sinh: Unary = wide_range_function(
    "sinh", "The hyperbolic sine.", np.sinh, lambda g, x, y: g * cosh(x)
)
cosh: Unary = wide_range_function(
    "cosh", "The hyperbolic cosine.", np.cosh, lambda g, x, y: g * sinh(x)
)
asinh = float_function(
    "asinh", "The inverse hyperbolic sine.", np.arcsinh, lambda g, x, y: g / hypot(x, 1)
)
acosh = float_function(
    "acosh",
    "The inverse hyperbolic cosine.",
    np.arccosh,
    lambda g, x, y: g * rsqrt(x - 1) * rsqrt(x + 1),
)
atanh = float_function(
    "atanh", "The inverse hyperbolic tangent.", np.arctanh, lambda g, x, y: g / _one_minus_square(x)
)
