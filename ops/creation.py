"""Constant arrays and counting. They take no memory: kernels compute their elements in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from sdgraph.base.dims import Dim, Size
from sdgraph.base.dtypes import Array, DType, as_dtype, float32, int32, to_array
from sdgraph.base.errors import DTypeError
from sdgraph.base.shapes import ArrayType, Shape, ShapeLike, as_shape, require_at_least, static
from sdgraph.graph.config import Config
from sdgraph.graph.graph import Graph
from sdgraph.graph.kinds import InlineOp
from sdgraph.graph.op import builtin_op
from sdgraph.graph.operands import as_variable, cast, graph_of, is_scalar
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.codegen.index import Index
from sdgraph.kernels.codegen.scalars import Expr
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.values import Value
from sdgraph.ops.layout.views import broadcast_to

__all__ = ["empty", "empty_like", "full", "full_like", "ones", "ones_like", "zeros", "zeros_like"]


@dataclass(frozen=True)
class FullConfig(Config):
    value: bool | int | float | Dim
    dtype: str = "float32"
    shape: Shape = ()


@builtin_op("full")
class Full(InlineOp):
    """One number everywhere, or one symbolic dim in a dtype of at least 32 bits."""

    config: FullConfig

    def infer_dtypes(self) -> Sequence[DType]:
        value, dtype = self.config.value, as_dtype(self.config.dtype)
        if isinstance(value, Dim) and dtype.itemsize < 4:
            raise DTypeError(f"a symbolic dim needs a dtype of at least 32 bits, not {dtype}")
        if dtype.kind != "f" and not isinstance(value, Dim):
            to_array(value, dtype)
        return [dtype]

    def infer_shapes(self) -> Sequence[Shape]:
        value, dtype = self.config.value, as_dtype(self.config.dtype)
        if isinstance(value, Dim) and dtype.kind == "i":
            for size in (value, -1 - value):
                require_at_least(np.iinfo(dtype).max, size, f"{value} must fit in {dtype}")
        return [self.config.shape]

    @property
    def literal(self) -> bool | int | float | None:
        return None if isinstance(self.config.value, Dim) else self.config.value

    def element(self, code: Code, inputs: Sequence[Value], output: ArrayType, index: Index) -> Expr:
        value = self.config.value
        if isinstance(value, Dim):
            return code.size(value, output.dtype)
        return code.constant(value, output.dtype)

    def reference(self) -> Sequence[Array]:
        config = self.config
        return [np.broadcast_to(np.asarray(config.value, config.dtype), static(config.shape))]


@dataclass(frozen=True)
class LengthConfig(Config):
    length: Size


@builtin_op("iota")
class Iota(InlineOp):
    """The int32s from 0 up to a length."""

    config: LengthConfig

    def infer_dtypes(self) -> Sequence[DType]:
        return [int32]

    def infer_shapes(self) -> Sequence[Shape]:
        return [(self.config.length,)]

    def element(self, code: Code, inputs: Sequence[Value], output: ArrayType, index: Index) -> Expr:
        return code.let(f"i32({code.index(index[0])})", int32)

    def reference(self) -> Sequence[Array]:
        return [np.arange(*static((self.config.length,)), dtype=int32)]


@builder
def literal(value: Any, dtype: DType, shape: Shape) -> Variable:
    """A number or a dim as a variable of the graph being built. Equal requests share one node."""
    if isinstance(value, Dim) and dtype.itemsize < 4:
        return cast(literal(value, float32 if dtype.kind == "f" else int32, shape), dtype)
    return graph_of().add_node(_full(value, dtype, shape), (), shared=True).outputs[0]


def iota(graph: Graph, length: Size) -> Variable:
    """The int32s from 0 up to `length`."""
    return graph.add_node(Iota(LengthConfig(length)), (), shared=True).outputs[0]


@builder
def full(
    shape: ShapeLike,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Variable:
    """An array with `fill_value` everywhere. `graph` is needed only where nothing else tells it."""
    shape = as_shape(shape)
    graph = graph_of(fill_value, *shape, graph=graph)
    if isinstance(fill_value, Dim) or not is_scalar(fill_value):
        value = as_variable(fill_value, graph)
        return broadcast_to(cast(value, as_dtype(dtype, value.dtype)), shape)
    dtype = to_array(fill_value).dtype if dtype is None else as_dtype(dtype)
    return graph.add_node(_full(fill_value, dtype, shape), ()).outputs[0]


@builder
def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, graph: Graph | None = None
) -> Variable:
    """An array of zeros, float32 by default."""
    return full(shape, False, dtype=as_dtype(dtype, float32), graph=graph)


@builder
def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, graph: Graph | None = None
) -> Variable:
    """An array of ones, float32 by default."""
    return full(shape, True, dtype=as_dtype(dtype, float32), graph=graph)


@builder
def empty(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, graph: Graph | None = None
) -> Variable:
    """`zeros`: a graph has no memory that is left unset."""
    return zeros(shape, dtype, graph=graph)


@builder
def full_like(x: Variable, /, fill_value: Operand, *, dtype: DTypeLike | None = None) -> Variable:
    """An array with the shape of `x`, and by default its dtype, with `fill_value` everywhere."""
    x = as_variable(x)
    return full(x.shape, fill_value, dtype=as_dtype(dtype, x.dtype), graph=x.graph)


@builder
def zeros_like(x: Variable, /, *, dtype: DTypeLike | None = None) -> Variable:
    """Zeros with the shape of `x`, and by default its dtype."""
    return full_like(x, False, dtype=dtype)


@builder
def ones_like(x: Variable, /, *, dtype: DTypeLike | None = None) -> Variable:
    """Ones with the shape of `x`, and by default its dtype."""
    return full_like(x, True, dtype=dtype)


@builder
def empty_like(x: Variable, /, *, dtype: DTypeLike | None = None) -> Variable:
    """`zeros_like`: a graph has no memory that is left unset."""
    return zeros_like(x, dtype=dtype)


def _full(value: Any, dtype: DType, shape: Shape) -> Full:
    if not isinstance(value, Dim):
        value = float(value) if dtype.kind == "f" else to_array(value, dtype).item()
    return Full(FullConfig(value, dtype.name, shape))
