"""Rounding, and division that rounds down. Remainders are exact in every dtype.

No negative number meets WGSL's `/` or `%`, which some drivers get wrong. No function has a loop,
which would count against the iterations of whatever kernel it is fused into.
"""

from collections.abc import Callable

import numpy as np

from sdgraph.base.dtypes import NUMBERS, Array
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.ops.elementwise.formula_op import Unary, binary, unary

__all__ = ["ceil", "floor", "floor_divide", "fmod", "remainder", "round", "trunc"]

define("""
    fn floor_divide_u32(a: u32, b: u32) -> u32 { return select(a / max(b, 1u), 0u, b == 0u); }

    fn floor_divide_i32(a: i32, b: i32) -> i32 {
        let divisor = bitcast<u32>(abs(b));
        let negative = (a < 0) != (b < 0);
        let dividend = bitcast<u32>(abs(a)) + select(0u, divisor - 1u, negative);
        let size = bitcast<i32>(floor_divide_u32(dividend, divisor));
        return select(size, -size, negative);
    }

    fn remainder_i32(a: i32, b: i32) -> i32 {
        return select(a - floor_divide_i32(a, b) * b, 0, b == 0);
    }

    fn fmod_i32(a: i32, b: i32) -> i32 {
        let size = bitcast<i32>(bitcast<u32>(abs(a)) % max(bitcast<u32>(abs(b)), 1u));
        return select(size, -size, a < 0);
    }

    // Adds 18 or more right bits to a quotient that is too small, and never overshoots.
    fn refine_u64(quotient: vec2<u32>, a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
        let rest = subtract_i64(a, multiply_i64(quotient, b));
        let words = vec2(1.0, 4294967296.0);
        let guess = floor(dot(vec2<f32>(rest), words) / dot(vec2<f32>(b), words) * 0.999998);
        let high = floor(guess / 4294967296.0);
        return add_i64(quotient, vec2(u32(guess - high * 4294967296.0), u32(high)));
    }

    fn divide_u64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
        let rough = refine_u64(refine_u64(vec2(0u), a, b), a, b);
        let near = refine_u64(refine_u64(rough, a, b), a, b);
        let rest = subtract_i64(a, multiply_i64(near, b));
        let short = select_bool(rest.y > b.y, rest.x >= b.x, rest.y == b.y);
        return select(add_i64(near, vec2(u32(short), 0u)), vec2(0u), all(b == vec2(0u)));
    }

    fn floor_divide_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
        let negative = is_negative_i64(a ^ b);
        let extra = select(vec2(0u), subtract_i64(abs_i64(b), vec2(1u, 0u)), negative);
        let size = divide_u64(add_i64(abs_i64(a), extra), abs_i64(b));
        return select(size, negate_i64(size), negative);
    }

    fn remainder_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
        let rest = subtract_i64(a, multiply_i64(floor_divide_i64(a, b), b));
        return select(rest, vec2(0u), all(b == vec2(0u)));
    }

    fn fmod_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
        let rest = remainder_i64(a, b);
        let overshot = any(rest != vec2(0u)) & is_negative_i64(a ^ b);
        return select(rest, subtract_i64(rest, b), overshot);
    }

    // For a < m < 2^24 and b < 2 m. The float quotient is off by less than 32.
    fn multiply_modulo(a: u32, b: u32, m: u32) -> u32 {
        return (a * b + (32u - u32(f32(a) * f32(b) / f32(m))) * m) % m;
    }

    // The significand of a, times 2 to the difference of the exponents, modulo that of b.
    fn fmod_f32(a: f32, b: f32) -> f32 {
        let bits = vec2(magnitude_bits(a), magnitude_bits(b));
        let exponents = max(bits >> vec2(23u), vec2(1u));
        let digits = bits - ((exponents - 1u) << vec2(23u));
        let m = max(digits.y, 1u);
        let gap = exponents.x - exponents.y;
        var power = (1u << (gap >> 4u)) % m;
        power = multiply_modulo(power, power << ((gap >> 3u) & 1u), m);
        power = multiply_modulo(power, power << ((gap >> 2u) & 1u), m);
        power = multiply_modulo(power, power << ((gap >> 1u) & 1u), m);
        power = multiply_modulo(power, power << (gap & 1u), m);
        let left = multiply_modulo(power, digits.x % m, m);
        let normal = disguise(f32(left) / 8388608.0) * bitcast<f32>(exponents.y << 23u);
        let subnormal = countLeadingZeros(left) >= exponents.y + 8u;  // which a product would flush
        let size = select(normal, bitcast<f32>(left << (exponents.y - 1u)), subnormal);
        let rest = select(copy_sign(size, a), a, bits.x < bits.y);
        return select(nan(), rest, is_finite(a) & !is_nan(b) & (bits.y != 0u));
    }

    fn remainder_f32(a: f32, b: f32) -> f32 {
        let rest = fmod_f32(a, b);
        let overshot = (magnitude_bits(rest) != 0u) & (sign_bit(a) != sign_bit(b));
        return copy_sign(select(rest, rest + b, overshot), b);
    }

    fn floor_divide_f32(a: f32, b: f32) -> f32 {
        let rest = fmod_f32(a, b);
        let negative = sign_bit(a) != sign_bit(b);
        let whole = round(abs(divide_f32(a - rest, b)));
        let size = whole + f32(negative & (magnitude_bits(rest) != 0u));
        return select(copy_sign(size, select(1.0, -1.0, negative)), a / b, magnitude_bits(b) == 0u);
    }
""")


def _rounding(name: str, doc: str, numpy: Callable[[Array], Array]) -> Unary:
    def reference(x: Array) -> Array:
        return numpy(x) if x.dtype.kind == "f" else x

    formula = {"float": f"copy_sign({name}({{0}}), {{0}})", "other": "{0}"}
    return unary(name, doc, reference, formula, takes=NUMBERS)


floor = _rounding("floor", "The nearest whole number that is not greater.", np.floor)
ceil = _rounding("ceil", "The nearest whole number that is not less.", np.ceil)
trunc = _rounding("trunc", "The nearest whole number toward zero.", np.trunc)
round = _rounding("round", "The nearest whole number; a tie goes to the even one.", np.rint)

floor_divide = binary(
    "floor_divide",
    "`x1 // x2`, rounded down. An integer divided by 0 gives 0.",
    np.floor_divide,
    {
        "uint8": "floor_divide_u32({0}, {1})",
        "int32": "floor_divide_i32({0}, {1})",
        "int64": "floor_divide_i64({0}, {1})",
        "float": "floor_divide_f32({0}, disguise({1}))",
    },
    takes=NUMBERS,
)
remainder = binary(
    "remainder",
    "`x1 % x2`, which has the sign of `x2`. An integer divided by 0 leaves 0.",
    np.remainder,
    {
        "uint8": "{0} % max({1}, 1u)",
        "int32": "remainder_i32({0}, {1})",
        "int64": "remainder_i64({0}, {1})",
        "float": "remainder_f32({0}, {1})",
    },
    lambda g, a, b, y: [g, -g * floor_divide(a, b)],
    takes=NUMBERS,
)
fmod = binary(
    "fmod",
    "The remainder that has the sign of `x1`, as in C. An integer divided by 0 leaves 0.",
    np.fmod,
    {
        "uint8": "{0} % max({1}, 1u)",
        "int32": "fmod_i32({0}, {1})",
        "int64": "fmod_i64({0}, {1})",
        "float": "fmod_f32({0}, {1})",
    },
    lambda g, a, b, y: [g, -g * round((a - y) / b)],
    takes=NUMBERS,
)
