"""Operations on the bits of integers, and on truth values. Integers are two's complement."""

import numpy as np

from sdgraph.base.dtypes import INTEGERS, bool_
from sdgraph.graph.operands import cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.ops.elementwise.formula_op import binary, unary

__all__ = [
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
]

_BITS = (bool_, *INTEGERS)

# WGSL takes a shift's count modulo 32. As in NumPy, ours shift every bit out once the count, read
# as an unsigned number, reaches the width.
define("""
    fn shift_left_u32(x: u32, count: u32) -> u32 { return select(0u, x << count, count < 32u); }
    fn shift_right_u32(x: u32, count: u32) -> u32 { return select(0u, x >> count, count < 32u); }
    fn shift_count(n: vec2<u32>) -> u32 { return select(64u, min(n.x, 64u), n.y == 0u); }

    fn shift_left_i64(x: vec2<u32>, n: u32) -> vec2<u32> {
        let carried = shift_right_u32(x.x, 32u - n) | shift_left_u32(x.x, n - 32u);
        return vec2(shift_left_u32(x.x, n), shift_left_u32(x.y, n) | carried);
    }

    fn shift_right_i64(x: vec2<u32>, n: u32) -> vec2<u32> {
        let sign = vec2(0u - (x.y >> 31u));
        let size = x ^ sign;
        let carried = shift_left_u32(size.y, 32u - n) | shift_right_u32(size.y, n - 32u);
        return vec2(shift_right_u32(size.x, n) | carried, shift_right_u32(size.y, n)) ^ sign;
    }
""")

bitwise_and = binary("bitwise_and", "`x1 & x2`.", np.bitwise_and, "{0} & {1}", takes=_BITS)
bitwise_or = binary("bitwise_or", "`x1 | x2`.", np.bitwise_or, "{0} | {1}", takes=_BITS)
bitwise_xor = binary(
    "bitwise_xor",
    "`x1 ^ x2`.",
    np.bitwise_xor,
    {"bool": "{0} != {1}", "other": "{0} ^ {1}"},
    takes=_BITS,
)
bitwise_invert = unary(
    "bitwise_invert", "`~x`.", np.invert, {"bool": "!{0}", "other": "~{0}"}, takes=_BITS
)
bitwise_left_shift = binary(
    "bitwise_left_shift",
    "`x1 << x2`. A count that is negative, or at least the width, gives 0.",
    np.left_shift,
    {
        "uint8": "shift_left_u32({0}, {1})",
        "int32": "bitcast<i32>(shift_left_u32(bitcast<u32>({0}), bitcast<u32>({1})))",
        "int64": "shift_left_i64({0}, shift_count({1}))",
    },
    takes=INTEGERS,
)
bitwise_right_shift = binary(
    "bitwise_right_shift",
    "`x1 >> x2`, which keeps the sign. A count that is negative, or too large, leaves only that.",
    np.right_shift,
    {
        "uint8": "shift_right_u32({0}, {1})",
        "int32": "{0} >> min(bitcast<u32>({1}), 31u)",
        "int64": "shift_right_i64({0}, shift_count({1}))",
    },
    takes=INTEGERS,
)


@builder
def logical_and(x1: Operand, x2: Operand, /) -> Variable:
    """Whether both are true. A number is true unless it is zero."""
    return bitwise_and(*_as_bools(x1, x2))


@builder
def logical_or(x1: Operand, x2: Operand, /) -> Variable:
    """Whether either is true. A number is true unless it is zero."""
    return bitwise_or(*_as_bools(x1, x2))


@builder
def logical_xor(x1: Operand, x2: Operand, /) -> Variable:
    """Whether just one is true. A number is true unless it is zero."""
    return bitwise_xor(*_as_bools(x1, x2))


@builder
def logical_not(x: Operand, /) -> Variable:
    """Whether each element is false, or zero."""
    return bitwise_invert(*_as_bools(x))


def _as_bools(*operands: Operand) -> list[Variable]:
    return [cast(x, bool_) for x in promoted(*operands)]
