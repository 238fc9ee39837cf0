"""Conversions between dtypes, and the identities that stop and mark gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from sdgraph.base.dtypes import (
    Array,
    DType,
    accumulator,
    as_dtype,
    bool_,
    float16,
    int32,
    int64,
    promote,
    uint8,
)
from sdgraph.graph.config import Config
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.op import Gradients, Op, Variables, builtin_op
from sdgraph.graph.operands import cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.codegen.scalars import Expr, wgsl_type
from sdgraph.kernels.codegen.wgsl_functions import define

__all__ = ["astype", "stop_gradient"]

define("""
    fn i32_from_f32(x: f32) -> i32 {
        let inside = i32(clamp(x, -2147483648.0, 2147483520.0));
        return select(select(inside, 2147483647, x >= 2147483648.0), 0, is_nan(x));
    }

    fn i64_from_f32(x: f32) -> vec2<u32> {
        let size = min(trunc(abs(x)), 9223372036854775808.0);
        let high = floor(size / 4294967296.0);
        let words = vec2(u32(size - high * 4294967296.0), u32(high));
        let top = select(words, vec2(0xffffffffu, 0x7fffffffu), words.y == 0x80000000u);
        return select(select(top, negate_i64(words), sign_bit(x)), vec2(0u), is_nan(x));
    }

    // Both halves convert exactly, so only their sum rounds. SwiftShader's own would round twice.
    fn f32_from_u32(x: u32) -> f32 { return f32(i32(x >> 16u)) * 65536.0 + f32(i32(x & 0xffffu)); }

    // The top 32 bits, with the rest ORed into the last, round as the whole number would.
    fn f32_from_i64(x: vec2<u32>) -> f32 {
        let negative = bitcast<i32>(x.y) < 0;
        let size = select(x, negate_i64(x), negative);
        let zeros = countLeadingZeros(size.y) & 31u;
        let rest = u32((size.x << zeros) != 0u);
        let top = (size.y << zeros) | ((size.x >> 1u) >> (31u - zeros)) | rest;
        let large = round_f32(f32_from_u32(top)) * bitcast<f32>((159u - zeros) << 23u);
        return select(large, f32_from_u32(size.x), size.y == 0u) * select(1.0, -1.0, negative);
    }
""")


@dataclass(frozen=True)
class CastConfig(Config):
    dtype: str

    def __post_init__(self) -> None:
        self._set("dtype", as_dtype(self.dtype).name)


@builtin_op("astype")
class Cast(ElementwiseOp):
    config: CastConfig

    def infer_dtypes(self, x: DType) -> Sequence[DType]:
        return [as_dtype(self.config.dtype)]

    def expression(self, x: Expr) -> str:
        source, target = x.dtype, as_dtype(self.config.dtype)
        if source == target or source.kind == target.kind == "f":
            return x
        if source.kind == "f":
            if target == bool_:
                return f"magnitude_bits({x}) != 0u"
            whole = f"i64_from_f32({x})" if target == int64 else f"i32_from_f32({x})"
            return f"u32({whole})" if target == uint8 else whole
        if source == int64:
            if target.kind in "fb":
                return f"f32_from_i64({x})" if target.kind == "f" else f"any({x} != vec2(0u))"
            return f"bitcast<i32>({x}.x)" if target == int32 else f"{x}.x"
        if source == bool_ and target.kind == "f":
            return f"select(opaque(0u), 1.0, {x})"  # or `mask * NaN` would be folded to a select
        return f"widen_i64(i32({x}))" if target == int64 else f"{wgsl_type(target)}({x})"

    def reference(self, x: Array) -> Sequence[Array]:
        target = as_dtype(self.config.dtype)
        if x.dtype.kind != "f" or target.kind not in "iu":
            return [x.astype(target)]
        limits = np.iinfo(int64 if target == int64 else int32)
        wide = np.nan_to_num(x.astype(np.float64))
        inside = np.clip(wide, limits.min, np.nextafter(limits.max, 0)).astype(limits.dtype)
        return [np.where(wide >= limits.max, limits.max, inside).astype(target)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        return cotangents

    def simplify(self, inputs: Variables, output: Variable) -> Variable | None:
        return inputs[0] if inputs[0].dtype == output.dtype else None

    def linear_in(self, inputs: Variables) -> Sequence[Sequence[int]]:
        return [(0,)] if as_dtype(self.config.dtype).kind == "f" else []

    def is_view(self, inputs: Variables) -> bool:
        return inputs[0].dtype == float16 and self.config.dtype == "float32"


@builtin_op("stop_gradient")
class StopGradient(ElementwiseOp):
    stops_gradient = True

    def expression(self, x: str) -> str:
        return x

    def reference(self, x: Array) -> Sequence[Array]:
        return [x]

    def linear_in(self, inputs: Variables) -> Sequence[Sequence[int]]:
        return [(0,)]

    def simplify(self, inputs: Variables, output: Variable) -> Variable | None:
        return inputs[0]


@dataclass(frozen=True)
class GradientConfig(Config):
    of: str
    wrt: str


@builtin_op("gradient")
class Gradient(Op):
    """An identity that marks a result of `sd.grad`, so that no two gradients share a variable.

    Gradients share their nodes, so its input may be another gradient too, or a step to one.
    Differentiating for that, substituting it or renaming it would touch them all.
    """

    config: GradientConfig

    def expand(self, x: Variable) -> Variables:
        return [x]


@builder
def astype(x: Operand, dtype: DTypeLike, /, *, copy: bool = True) -> Variable:
    """`x` in another dtype. Floats round toward zero and saturate, and NaN becomes 0."""
    return Cast(dtype=as_dtype(dtype).name).single(x)


@builder
def stop_gradient(x: Operand, /) -> Variable:
    """The value of `x`, through which no gradient passes."""
    return StopGradient().single(x)


def at_least_int32(x: Variable) -> Variable:
    """`x`, with bools and uint8s converted to int32, as for indices and counts."""
    return cast(x, promote(x.dtype, int32))


def widened(x: Variable) -> Variable:
    """`x` as a float of at least 32 bits."""
    (x,) = promoted(x, floating=True)
    return cast(x, accumulator(x.dtype))
