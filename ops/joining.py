"""Joining arrays along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import Array
from sdgraph.base.errors import ShapeError
from sdgraph.base.shapes import ArrayType, Shape, as_axis, require_equal
from sdgraph.graph.building import builder
from sdgraph.graph.config import Config
from sdgraph.graph.kinds import IndexMapOp
from sdgraph.graph.op import Gradients, Variables, register_op
from sdgraph.graph.operands import promoted
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.code import Code
from sdgraph.kernels.index import Index
from sdgraph.kernels.scalars import Expr
from sdgraph.kernels.values import Value
from sdgraph.ops.slicing import slice_axis
from sdgraph.ops.views import expand_dims, reshape

__all__ = ["concat", "stack"]

#: More inputs than this are joined as a tree, since a shader can bind only so many buffers.
_FAN_IN = 4


@dataclass(frozen=True)
class AxisConfig(Config):
    axis: int = 0


@register_op("concat")
class Concat(IndexMapOp):
    config: AxisConfig

    def prepare(self, *inputs: Operand) -> Variables:
        return promoted(*inputs)

    def infer_shapes(self, first: Shape, *others: Shape) -> Sequence[Shape]:
        axis, result = as_axis(self.config.axis, len(first)), list(first)
        for shape in others:
            message = f"{first} and {shape} must be equal except along axis {axis}"
            if len(shape) != len(first):
                raise ShapeError(message)
            for place, size in enumerate(shape):
                known = result[place]
                result[place] = (
                    known + size if place == axis else require_equal(known, size, message)
                )
        return [tuple(result)]

    def has_kernel(self, inputs: Variables) -> bool:
        return len(inputs) <= _FAN_IN

    def expand(self, *inputs: Variable) -> Variables:
        share = -(-len(inputs) // _FAN_IN)
        pieces = [inputs[start : start + share] for start in range(0, len(inputs), share)]
        return self.apply(*(self.single(*piece) for piece in pieces))

    def element(self, code: Code, inputs: Sequence[Value], output: ArrayType, index: Index) -> Expr:
        axis = self.config.axis % len(index)
        result = None
        for x, start in zip(inputs, self._starts([x.shape for x in inputs]), strict=False):
            position = index[axis] - start
            value = x.at(code, (*index[:axis], position, *index[axis + 1 :]))
            result = code.select(code.nonnegative(position), value, result) if result else value
        assert result is not None
        return result

    def reference(self, *arrays: Array) -> Sequence[Array]:
        return [np.concatenate(arrays, self.config.axis)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        axis, starts = self.config.axis % outputs[0].ndim, self._starts([x.shape for x in inputs])
        return [
            reshape(slice_axis(cotangents[0], axis, start, x.shape[axis]), x.shape)
            for x, start in zip(inputs, starts, strict=False)
        ]

    def simplify(self, inputs: Variables, output: Variable) -> Variable | None:
        return inputs[0] if len(inputs) == 1 else None

    def _starts(self, shapes: Sequence[Shape]) -> list[Size]:
        return [0, *accumulate(shape[self.config.axis] for shape in shapes)]


@builder
def concat(arrays: Sequence[Operand], /, *, axis: int | None = 0) -> Variable:
    """The arrays end to end along `axis`. With None they are flattened first."""
    parts = _parts(arrays)
    if axis is None:
        parts, axis = [reshape(x, (x.size,)) for x in parts], 0
    return Concat(AxisConfig(as_axis(axis, parts[0].ndim))).single(*parts)


@builder
def stack(arrays: Sequence[Operand], /, *, axis: int = 0) -> Variable:
    """Arrays of one shape, side by side along a new axis."""
    return concat([expand_dims(x, axis) for x in _parts(arrays)], axis=axis)


def _parts(arrays: Sequence[Operand]) -> list[Variable]:
    if not isinstance(arrays, list | tuple) or not arrays:
        raise ShapeError(f"arrays must be a list or a tuple that is not empty, got {arrays!r}")
    return promoted(*arrays)
