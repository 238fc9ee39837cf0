"""Subtracting a mean without cancellation, however far the data lies from zero.

A rounded mean may be off by more than the whole spread. So a pivot, a typical element of the data,
is subtracted first, which is exact for everything near it, and the mean is kept as two floats.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sdgraph.base.dims import Size, minimum
from sdgraph.base.dtypes import FLOATS, DType, require_dtype
from sdgraph.base.shapes import ArrayType, Shape
from sdgraph.graph.kinds import InlineOp
from sdgraph.graph.op import Variables, builtin_op
from sdgraph.graph.variable import Variable
from sdgraph.kernels.codegen.index import Index, unflatten
from sdgraph.kernels.codegen.scalars import Expr
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.values import Computed, Result, Value
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.kernels.templates.reduction import Reduction
from sdgraph.ops.elementwise import arithmetic
from sdgraph.ops.elementwise.casting import stop_gradient
from sdgraph.ops.elementwise.comparison import isfinite, where
from sdgraph.ops.layout.slicing import Slice, SliceConfig
from sdgraph.ops.reductions.basic import ReduceConfig, Supremum, sum

#: Where the three candidates for the pivot lie along each axis, in sixths of its length.
_SIXTHS = (1, 3, 5)

define("""
    fn pivot_f32(a: f32, b: f32, c: f32) -> f32 {
        let middle = max(min(a, b), min(max(a, b), c));
        return select(0.0, middle, is_finite(middle));
    }
""")


@builtin_op("pivot")
class Pivot(InlineOp):
    """The median of three elements of each row, so that no single outlier is chosen; 0 if infinite.

    It is a view, which its readers work out for themselves. The reduced axes are kept.
    """

    config: ReduceConfig
    stops_gradient = True

    def infer_dtypes(self, x: DType) -> Sequence[DType]:
        require_dtype(x, FLOATS, "the dtype")
        return [x]

    def infer_shapes(self, x: Shape) -> Sequence[Shape]:
        return [self.config.kept_shape(x)]

    def expand(self, x: Variable) -> Variables:
        axes = self.config.split(x.shape)[1]
        counts = tuple(minimum(n, 1) if axis in axes else n for axis, n in enumerate(x.shape))
        starts = self._candidates(x.shape, (0,) * x.ndim)
        slices = (Slice(SliceConfig(start, (1,) * x.ndim, counts)).single(x) for start in starts)
        a, b, c = (sum(each, axes, keepdims=True) for each in slices)  # 0 for an empty row
        low, high = arithmetic.minimum(a, b), arithmetic.maximum(a, b)
        middle = arithmetic.maximum(low, arithmetic.minimum(high, c))
        return [where(isfinite(middle), middle, 0)]

    def element(self, code: Code, inputs: Sequence[Value], output: ArrayType, index: Index) -> Expr:
        (x,) = inputs
        candidates = (x.at(code, place) for place in self._candidates(x.shape, index))
        return code.let(f"pivot_f32({', '.join(candidates)})", x.dtype)

    def is_view(self, inputs: Variables) -> bool:
        return True

    def simplify(self, inputs: Variables, output: Variable) -> Variable | None:
        """Use the reduction where it can fuse, since random access would force `x` into memory."""
        (x,), in_rows = inputs, _RowPivot(self.config)
        node = x.node
        while (
            node and node.inputs and isinstance(node.op, InlineOp) and node.op.is_view(node.inputs)
        ):
            node = node.inputs[0].node
        fusible = node and node.inputs and isinstance(node.op, InlineOp)
        return in_rows.single(x) if fusible and in_rows.row_length(x.shape) is not None else None

    def _candidates(self, shape: Shape, index: Index) -> list[tuple[Size, ...]]:
        axes = self.config.split(shape)[1]
        return [
            tuple(n * sixths // 6 if axis in axes else index[axis] for axis, n in enumerate(shape))
            for sixths in _SIXTHS
        ]


class _RowPivot(Supremum):
    """`Pivot` as a reduction whose terms are all the same, which can share a row's kernel."""

    def expand(self, x: Variable) -> Variables:
        return Pivot(self.config).expand(x)

    def reduction(self, operand: Value, result: Result) -> Reduction:
        pivot, output = Pivot(self.config), ArrayType(result.shape, result.dtype)

        def term(code: Code, index: Index) -> Expr:
            return pivot.element(code, [operand], output, unflatten(index[0], result.shape))

        rows = super().reduction(operand, result)
        terms = Computed(rows.operand.shape, operand.dtype, term)
        return replace(rows, operand=terms, combine="max({0}, {1})")

    def simplify(self, inputs: Variables, output: Variable) -> Variable | None:
        return None


class SplitMean(NamedTuple):
    """A mean as the sum of two floats: the mean rounded, and what the rounding left out."""

    rounded: Variable
    remainder: Variable

    def deviations(self, x: Variable) -> Variable:
        """`x` less the mean."""
        return x - self.rounded - self.remainder

    def squares(self, x: Variable) -> Variable:
        """The squared deviations. They do not reuse `deviations`, which would then be stored."""
        return arithmetic.square(self.rounded - x + self.remainder)


def split_mean(x: Variable, axes: tuple[int, ...]) -> SplitMean:
    """The mean of `x` over `axes`, which are kept. Its gradient passes through the remainder."""
    config = ReduceConfig(axes, keepdims=True)
    pivot = Pivot(config).single(x)
    offset = sum(x - pivot, axes, keepdims=True) / config.count(x.shape)
    rounded = stop_gradient(pivot + offset)
    return SplitMean(rounded, offset - (rounded - pivot))
