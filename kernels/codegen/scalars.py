"""How each dtype looks in a shader's registers: its type, its literals, its wrapping.

A float16 is an `f32` that holds a float16's value, a uint8 is a `u32` below 256, and an int64 is
two words. So no shader needs an optional feature, and every adapter gives the same integers.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from sdgraph.base.dtypes import DType, bool_, float16, float32, int32, int64, uint8

_TYPES = {
    bool_: "bool",
    uint8: "u32",
    int32: "i32",
    int64: "vec2<u32>",
    float16: "f32",
    float32: "f32",
}

#: One WGSL format string, or one for each of some dtypes. The keys are tried in this order: the
#: dtype's name, `"float"` for any float, and `"other"`.
Formula = str | Mapping[str, str]


class Expr(str):
    """The WGSL text of a scalar, with its dtype. It needs no parentheses, and is free to repeat."""

    dtype: DType

    def __new__(cls, text: str, dtype: DType) -> Expr:
        self = super().__new__(cls, text)
        self.dtype = dtype
        return self


def wgsl_type(dtype: DType) -> str:
    """The type that holds `dtype` in a register."""
    return _TYPES[dtype]


def select(if_false: str, if_true: Expr, condition: str) -> str:
    """WGSL for one of two values."""
    function = "select_bool" if if_true.dtype == bool_ else "select"
    return f"{function}({if_false}, {if_true}, {condition})"


def apply_formula(formula: Formula, dtype: DType, *operands: str) -> str:
    """The variant of `formula` for `dtype`, with the operands filled in."""
    if not isinstance(formula, str):
        keys = (dtype.name, "float" if dtype.kind == "f" else "other", "other")
        formula = formula[next(key for key in keys if key in formula)]
    return formula.format(*operands)


def literal(value: float, dtype: DType) -> str:
    """WGSL for exactly `value`.

    Zero, infinity and NaN go through `opaque`, which the driver cannot evaluate. WGSL refuses
    constants that are not finite, and drivers fold `x * 0.0` to zero even where `x` is NaN.
    """
    if dtype == bool_:
        return "true" if value else "false"
    if dtype == uint8:
        return f"{int(value)}u"
    if dtype == int32:
        return f"i32({int(value)})"
    if dtype == int64:
        return f"vec2({int(value) & 0xFFFFFFFF}u, {(int(value) >> 32) & 0xFFFFFFFF}u)"
    with np.errstate(over="ignore"):
        number = np.float32(dtype.type(value))
    if np.isfinite(number) and abs(number) >= np.finfo(float32).tiny:
        return _float_text(number)
    return f"opaque({int(number.view(np.uint32)):#x}u)"


def _float_text(number: np.float32) -> str:
    """Nine digits name a float32. Tint refuses them for the greatest, as they lie just above it."""
    digits = 9 if abs(number) < np.finfo(float32).max else 17
    return f"{float(number):.{digits}g}f"


def wrap(text: str, dtype: DType) -> str:
    """The result of arithmetic in a register, rounded or wrapped to a value of `dtype`."""
    if dtype.kind == "f":
        return f"round_f{8 * dtype.itemsize}({text})"
    return f"({text}) & 255u" if dtype == uint8 else text
