"""Reading and writing at positions that are data. Each is the gradient of the other.

The two primitives work on arrays of shape `(batch, rows, columns)`, with int32 positions of shape
`(batch, count)` that have been checked. Every other form is a reshape of that one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sdgraph.base.dtypes import Array, DType, accumulator, common_dtype, int32, require_dtype
from sdgraph.base.shapes import (
    ArrayType,
    Shape,
    as_axis,
    require_equal,
    require_rank,
    require_shape,
    size_of,
)
from sdgraph.graph.building import builder
from sdgraph.graph.kinds import AnchorOp, IndexMapOp
from sdgraph.graph.op import Gradients, Op, Variables, register_op
from sdgraph.graph.operands import as_variable, cast, graph_of
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.code import Code
from sdgraph.kernels.index import Index
from sdgraph.kernels.kernel import Kernel
from sdgraph.kernels.scalars import Expr
from sdgraph.kernels.scatter import Scatter
from sdgraph.kernels.values import Tensor, Value
from sdgraph.ops.arithmetic import ADD
from sdgraph.ops.checks import checked_positions
from sdgraph.ops.creation import zeros_like
from sdgraph.ops.joining import AxisConfig
from sdgraph.ops.views import broadcast_to, reshape

__all__ = ["take"]


def _gathered_shape(table: Shape, positions: Shape) -> Shape:
    require_rank(table, 3, "the table")
    require_rank(positions, 2, "the positions")
    return require_equal(table[0], positions[0], "the batches"), positions[1], table[2]


@register_op("gather_rows")
class GatherRows(IndexMapOp):
    """`output[a, m, c] = table[a, positions[a, m], c]`."""

    def infer_dtypes(self, table: DType, positions: DType) -> Sequence[DType]:
        require_dtype(positions, (int32,), "the positions' dtype")
        return [table]

    def infer_shapes(self, table: Shape, positions: Shape) -> Sequence[Shape]:
        return [_gathered_shape(table, positions)]

    def element(self, code: Code, inputs: Sequence[Value], output: ArrayType, index: Index) -> Expr:
        table, positions = inputs
        row = code.as_index(positions.at(code, index[:2]), table.shape[1])
        return table.at(code, (index[0], row, index[2]))

    def rereads(self, operand: Shape, output: Shape) -> bool:
        return True

    def is_view(self, inputs: Variables) -> bool:
        return False

    def reference(self, table: Array, positions: Array) -> Sequence[Array]:
        return [table[np.arange(len(table))[:, None], positions]]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        (table, positions), wide = inputs, accumulator(inputs[0].dtype)
        base, updates = zeros_like(table, dtype=wide), cast(cotangents[0], wide)
        return [ScatterAddRows().single(base, positions, updates), None]


@register_op("scatter_add_rows")
class ScatterAddRows(AnchorOp):
    """A copy of `base`, with `updates[a, m, c]` added to `[a, positions[a, m], c]`."""

    def infer_dtypes(self, base: DType, positions: DType, updates: DType) -> Sequence[DType]:
        require_dtype(positions, (int32,), "the positions' dtype")
        return [common_dtype(base, updates)]

    def infer_shapes(self, base: Shape, positions: Shape, updates: Shape) -> Sequence[Shape]:
        require_shape(updates, _gathered_shape(base, positions), "the updates")
        return [base]

    def kernel(self, inputs: Sequence[Value], outputs: Sequence[Tensor]) -> Kernel[Any]:
        base, positions, updates = inputs
        return Scatter(base, positions, updates, ADD, outputs[0])

    def reference(self, base: Array, positions: Array, updates: Array) -> Sequence[Array]:
        result = base.copy()
        np.add.at(result, (np.arange(len(base))[:, None], positions), updates)
        return [result]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        return [cotangents[0], None, GatherRows().single(cotangents[0], inputs[1])]


@register_op("take")
class Take(Op):
    config: AxisConfig

    def expand(self, x: Variable, indices: Variable) -> Variables:
        axis = as_axis(self.config.axis, x.ndim)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        positions = reshape(checked_positions(indices, size, self.name), (indices.size,))
        rows = GatherRows().single(
            reshape(x, (size_of(before), size, size_of(after))),
            broadcast_to(positions, (size_of(before), indices.size)),
        )
        return [reshape(rows, before + indices.shape + after)]


@builder
def take(x: Operand, indices: Operand, /, *, axis: int | None = None) -> Variable:
    """The slices of `x` at `indices` along `axis`, or with None the elements of the flattened `x`.

    A negative index counts from the end. One that is out of range fails the run.
    """
    graph = graph_of(x, indices)
    x, indices = as_variable(x, graph), as_variable(indices, graph)
    if axis is None:
        x, axis = reshape(x, (x.size,)), 0
    return Take(AxisConfig(as_axis(axis, x.ndim))).single(x, indices)
