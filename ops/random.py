"""Random arrays. Each is a fixed function of 64 random bits for each element.

A variable has one value throughout a run, and a new one in the next, in training or not. The
parameters of a distribution may be variables, which broadcast to `shape` and get gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import (
    FLOATS,
    INTEGERS,
    Array,
    DType,
    accumulator,
    as_dtype,
    bool_,
    float32,
    int32,
    int64,
    promote,
    require_dtype,
)
from sdgraph.base.errors import ConfigError
from sdgraph.base.shapes import Shape, ShapeLike, as_shape, as_size
from sdgraph.graph.config import Config
from sdgraph.graph.graph import Graph
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.op import builtin_op
from sdgraph.graph.operands import as_variable, cast, graph_of, is_scalar
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.ops.elementwise.casting import widened
from sdgraph.ops.elementwise.exponential import log, log1p, sqrt
from sdgraph.ops.elementwise.trigonometry import cos
from sdgraph.ops.layout.views import ShapeConfig, broadcast_to
from sdgraph.ops.random_bits import RandomBits, set_rank
from sdgraph.ops.ranges_grids import range_scale
from sdgraph.ops.reductions.basic import argmax
from sdgraph.ops.reductions.logsumexp import stable_shift
from sdgraph.ops.reductions.sorting import argsort

__all__ = [
    "bernoulli",
    "categorical",
    "exponential",
    "gumbel",
    "normal",
    "permutation",
    "randint",
    "set_rank",
    "uniform",
]

define("""
    // The upper half of the 128-bit product of two unsigned numbers.
    fn multiply_high_u64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
        let first = add_i64(multiply_wide(a.y, b.x), vec2(multiply_high(a.x, b.x), 0u));
        let second = add_i64(multiply_wide(a.x, b.y), vec2(first.x, 0u));
        return add_i64(add_i64(multiply_wide(a.y, b.y), vec2(first.y, 0u)), vec2(second.y, 0u));
    }

    fn multiply_wide(a: u32, b: u32) -> vec2<u32> { return vec2(a * b, multiply_high(a, b)); }
""")


@dataclass(frozen=True)
class FractionConfig(Config):
    dtype: Literal["float16", "float32", "float64"]


@builtin_op("bits_to_fraction")
class UnitFloat(ElementwiseOp):
    """A float in `[0, 1)`, from as many of the highest bits as it holds exactly."""

    config: FractionConfig

    @property
    def precision(self) -> int:
        return int(np.finfo(self.config.dtype).nmant) + 1

    def infer_dtypes(self, bits: DType) -> Sequence[DType]:
        require_dtype(bits, (int64,), "the bits' dtype")
        return [as_dtype(self.config.dtype)]

    def expression(self, bits: str) -> str:
        return f"f32(i32({bits}.y >> {32 - self.precision}u)) * 0x1p-{self.precision}f"

    def reference(self, bits: Array) -> Sequence[Array]:
        return [(bits.astype(np.uint64) >> (64 - self.precision)) / 2.0**self.precision]


@builtin_op("bits_below")
class BoundedInteger(ElementwiseOp):
    """An integer in `[0, count)`, whose bias is below `count / 2**64`. Both are unsigned."""

    def infer_dtypes(self, bits: DType, count: DType) -> Sequence[DType]:
        require_dtype(bits, (int64,), "the bits' dtype")
        require_dtype(count, (int64,), "the count's dtype")
        return [int64]

    def expression(self, bits: str, count: str) -> str:
        return f"multiply_high_u64({bits}, {count})"

    def reference(self, bits: Array, count: Array) -> Sequence[Array]:
        (a_high, a_low), (b_high, b_low) = (
            np.divmod(x.astype(np.uint64), 1 << 32) for x in (bits, count)
        )
        first = a_high * b_low + (a_low * b_low >> 32)
        second = a_low * b_high + (first & 0xFFFFFFFF)
        return [(a_high * b_high + (first >> 32) + (second >> 32)).astype(int64)]


class _Sampler:
    """What the distributions share: one graph, one shape, and arithmetic in one float dtype."""

    def __init__(
        self, shape: ShapeLike, dtype: DTypeLike | None, graph: Graph | None, *parameters: Operand
    ) -> None:
        self.shape = as_shape(shape)
        self.graph = graph_of(*parameters, *self.shape, graph=graph)
        floats = [x.dtype for x in parameters if isinstance(x, Variable) and x.dtype in FLOATS]
        self.dtype = as_dtype(dtype, promote(*floats) if floats else float32)
        require_dtype(self.dtype, FLOATS, "dtype")
        self.wide = accumulator(self.dtype)

    def parameter(self, x: Operand) -> Variable:
        return _operand(self.graph, x, self.wide, self.shape)

    def fraction(self, dtype: DType) -> Variable:
        return UnitFloat(dtype=dtype.name).single(_bits(self.graph, self.shape))

    def exponential(self) -> Variable:
        return -log1p(-self.fraction(self.wide))


def _bits(graph: Graph, shape: Shape) -> Variable:
    return graph.add_node(RandomBits(ShapeConfig(shape)), ()).outputs[0]


def _operand(graph: Graph, x: Operand, dtype: DType, shape: Shape) -> Variable:
    if is_scalar(x):
        return graph.literal(x, dtype)
    return broadcast_to(cast(as_variable(x, graph), dtype), shape)


def _require_order(low: Operand, high: Operand, requirement: str) -> None:
    """Check two parameters, where both are plain numbers."""
    numbers = (int, float, np.integer, np.floating)
    if isinstance(low, numbers) and isinstance(high, numbers) and not low <= high:
        raise ConfigError(requirement)


@builder
def uniform(
    shape: ShapeLike,
    low: Operand = 0.0,
    high: Operand = 1.0,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Variable:
    """Floats spread evenly over `[low, high)`. Rounding may give `high`, unless it is `[0, 1)`."""
    _require_order(low, high, f"low must be at most high, got {low!s} and {high!s}")
    sampler = _Sampler(shape, dtype, graph, low, high)
    start, stop = sampler.parameter(low), sampler.parameter(high)
    unit = range_scale(start, stop)
    start, stop = start / unit, stop / unit
    return cast((start + (stop - start) * sampler.fraction(sampler.dtype)) * unit, sampler.dtype)


@builder
def normal(
    shape: ShapeLike,
    mean: Operand = 0.0,
    std: Operand = 1.0,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Variable:
    """Normally distributed floats, by the Box-Muller transform. In float32 they end at 5.8 std."""
    _require_order(0, std, f"std must be at least 0, got {std!s}")
    sampler = _Sampler(shape, dtype, graph, mean, std)
    angle = (sampler.fraction(sampler.wide) - 0.5) * (2 * np.pi)
    standard = sqrt(2 * sampler.exponential()) * cos(angle)
    return cast(sampler.parameter(mean) + sampler.parameter(std) * standard, sampler.dtype)


@builder
def exponential(
    shape: ShapeLike,
    scale: Operand = 1.0,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Variable:
    """Exponentially distributed floats, whose mean is `scale`."""
    _require_order(0, scale, f"scale must be at least 0, got {scale!s}")
    sampler = _Sampler(shape, dtype, graph, scale)
    return cast(sampler.parameter(scale) * sampler.exponential(), sampler.dtype)


@builder
def gumbel(
    shape: ShapeLike, *, dtype: DTypeLike | None = None, graph: Graph | None = None
) -> Variable:
    """Floats from the standard Gumbel distribution. All are finite."""
    sampler = _Sampler(shape, dtype, graph)
    half_step = float(np.finfo(sampler.wide).epsneg) / 2
    return cast(-log(sampler.exponential() + half_step), sampler.dtype)


@builder
def bernoulli(
    shape: ShapeLike,
    p: Operand = 0.5,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Variable:
    """True with probability `p`, and otherwise false. With another `dtype`, ones and zeros."""
    for low, high in ((0, p), (p, 1)):
        _require_order(low, high, f"p must be from 0 to 1, got {p!s}")
    sampler = _Sampler(shape, None, graph, p)
    return cast(sampler.fraction(sampler.wide) < sampler.parameter(p), as_dtype(dtype, bool_))


@builder
def randint(
    shape: ShapeLike,
    low: Operand,
    high: Operand | None = None,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Variable:
    """Integers spread evenly over `[low, high)`, or over `[0, low)` if `high` is left out.

    The bounds may be symbolic dims or variables. A run in which they do not fit fails.
    """
    low, high = (0, low) if high is None else (low, high)
    shape, dtype = as_shape(shape), as_dtype(dtype, int32)
    graph = graph_of(low, high, *shape, graph=graph)
    require_dtype(dtype, INTEGERS, "dtype")
    for bound in (low, high):
        require_dtype(as_variable(bound, graph).dtype, INTEGERS, "the dtype of a bound")
    limits = np.iinfo(dtype)
    requirement = f"low must be below high, and the range must fit in {dtype}"
    start, stop = (_operand(graph, bound, int64, shape) for bound in (low, high))
    count = stop - start
    if isinstance(low, int | np.integer) and isinstance(high, int | np.integer):
        if not limits.min <= int(low) < int(high) <= limits.max + 1:
            raise ConfigError(f"{requirement}, got {low} and {high}")
    else:
        for holds in (start < stop, start >= limits.min, stop - 1 <= limits.max):
            count = Check(CheckConfig(f"randint: {requirement}")).single(count, holds)
    return cast(start + BoundedInteger().single(_bits(graph, shape), count), dtype)


@builder
def categorical(logits: Operand, axis: int = -1) -> Variable:
    """An int32 position along `axis`, drawn with the probabilities `softmax(logits, axis)`."""
    return argmax(with_gumbel_noise(widened(as_variable(logits)), axis), axis=axis)


def with_gumbel_noise(logits: Variable, axis: int) -> Variable:
    """The logits plus noise. Their peak is taken off first, or rounding could swallow the noise."""
    noise = gumbel(logits.shape, dtype=logits.dtype, graph=logits.graph)
    return logits - stable_shift(logits, axis) + noise


@builder
def permutation(length: Size, *, graph: Graph | None = None) -> Variable:
    """The int32s from 0 up to `length`, in a random order. Index with it to shuffle an array."""
    return argsort(_bits(graph_of(length, graph=graph), (as_size(length),)))
