"""Functions of how a float is represented: its sign, its neighbours and its special values."""

import numpy as np

from sdgraph.base.dtypes import FLOATS, bool_
from sdgraph.graph.operands import as_variable, promoted, with_room
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.ops.elementwise.arithmetic import sign
from sdgraph.ops.elementwise.casting import astype, widened
from sdgraph.ops.elementwise.comparison import isfinite, isnan, where
from sdgraph.ops.elementwise.formula_op import Binary, binary, unary
from sdgraph.ops.reductions.basic import all

__all__ = ["allclose", "copysign", "isclose", "nan_to_num", "nextafter", "signbit"]

define("""
    // The bits of the float that is next to `a` on the side of `b`, where `sign` is the sign's bit.
    fn step_bits(a: u32, b: u32, sign: u32) -> u32 {
        let inward = ((a ^ b) >= sign) | (b < a);
        let next = select(select(a + 1u, a - 1u, inward), (b & sign) | 1u, (a & ~sign) == 0u);
        return select(next, b, (a == b) | (((a | b) & ~sign) == 0u));
    }

    fn nextafter_f32(a: f32, b: f32) -> f32 {
        let bits = step_bits(bitcast<u32>(a), bitcast<u32>(b), 0x80000000u);
        return select(nan(), bitcast<f32>(bits), ordered(a, b));
    }

    fn nextafter_f16(a: f32, b: f32) -> f32 {
        let bits = step_bits(f16_bits(a), f16_bits(b), 0x8000u);
        return select(nan(), f32_from_f16(bits), ordered(a, b));
    }
""")

signbit = unary(
    "signbit",
    "Whether the sign bit is set, as it is for -0.0.",
    np.signbit,
    "sign_bit({0})",
    takes=FLOATS,
    gives=bool_,
)
copysign: Binary = binary(
    "copysign",
    "The size of `x1` with the sign of `x2`.",
    np.copysign,
    "copy_sign({0}, {1})",
    lambda g, a, b, y: [g * sign(a) * sign(y), 0 * copysign(1, b)],
    takes=FLOATS,
)
nextafter = binary(
    "nextafter",
    "The float next to `x1` in the direction of `x2`. The gradient goes to `x1`.",
    np.nextafter,
    {"float16": "nextafter_f16({0}, {1})", "float": "nextafter_f32({0}, {1})"},
    lambda g, a, b, y: [g, 0 * copysign(1, b)],
    takes=FLOATS,
    widens=False,
)


@builder
def nan_to_num(
    x: Operand, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Variable:
    """`x` with numbers in place of NaN and infinity. An infinity's default is the dtype's limit."""
    x = as_variable(x)
    if x.dtype.kind != "f":
        return astype(x, x.dtype)
    largest = float(np.finfo(x.dtype).max)
    bounded = where(x == np.inf, largest if posinf is None else posinf, x)
    bounded = where(x == -np.inf, -largest if neginf is None else neginf, bounded)
    return where(isnan(x), nan, bounded)


@builder
def isclose(
    x1: Operand, x2: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Variable:
    """Whether `abs(x1 - x2) <= atol + rtol * abs(x2)`. An infinity is close only to itself."""
    a, b = map(widened, promoted(*with_room(x1, x2), floating=True))
    close = where(isfinite(b), abs(a - b) <= atol + rtol * abs(b), a == b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@builder
def allclose(
    x1: Operand, x2: Operand, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Variable:
    """Whether `isclose` holds for every element."""
    return all(isclose(x1, x2, rtol, atol, equal_nan))
