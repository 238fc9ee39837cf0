"""The global L2 norm of some arrays, even where their squares would overflow or underflow.

One reduction adds up the squares at three scales, which are powers of two and so round nothing. The
length comes from the greatest scale at which the sum is finite.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from sdgraph import ops
from sdgraph.graph.variable import Variable

#: What PyTorch's `clip_grad_norm_` adds to the length.
_EPSILON = 1e-6


class GlobalNorm:
    """The Euclidean length of all the elements of some arrays of one dtype.

    Attributes:
        value: the length. It is infinite if the dtype cannot hold it.
        is_finite: whether every element is, whatever the length.
    """

    def __init__(self, arrays: Sequence[Variable]) -> None:
        graph, dtype = arrays[0].graph, arrays[0].dtype
        self._step = step = 2.0 ** (np.finfo(dtype).maxexp * 3 // 4)
        scales = graph.constant([[1 / step], [1], [step]], dtype)
        squares = (ops.sum(ops.square(scales * ops.reshape(x, (x.size,))), 1) for x in arrays)
        self._sums = functools.reduce(operator.add, squares)
        self._shrunk, plain, grown = ops.unstack(ops.sqrt(self._sums))
        self._is_huge = ~ops.isfinite(plain)
        large = ops.where(self._is_huge, self._shrunk * step, plain)
        self.value = ops.where(ops.isfinite(grown), grown / step, large)
        self.is_finite = ops.isfinite(self._shrunk)

    def differentiable(self) -> Variable:
        """`value`, with the gradient of the unscaled sum. Those of the scaled ones underflow."""
        root = ops.sqrt(self._sums[1])
        zero = ops.where(self._is_huge, 0, root - ops.stop_gradient(root))
        return ops.stop_gradient(self.value) + zero

    def clipping(self, limit: float) -> tuple[Variable, Variable]:
        """Two factors that clip the norm to `limit`. As one factor, they might underflow."""
        first = ops.where(self._is_huge, 1 / self._step, ops.ones_like(self.value))
        length = ops.where(self._is_huge, self._shrunk, self.value + _EPSILON)
        return first, ops.minimum(limit / length, 1 / first)
