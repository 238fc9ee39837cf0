"""How the elements of weights lie in a tensor of a file. Every arrangement can be undone."""

import math
from typing import NamedTuple

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.base.host_memory import release_freed_memory
from sdgraph.base.shapes import static
from sdgraph.graph.cell import LazyArray, pieces
from sdgraph.graph.variable import Variable


class Arrangement(NamedTuple):
    """The elements are reshaped to `split`, permuted by `axes`, and reshaped to `file_shape`."""

    split: tuple[int, ...]
    axes: tuple[int, ...]
    file_shape: tuple[int, ...]

    def to_file(self, arrays: list[Array]) -> Array:
        """The tensor that holds these arrays, which have one shape."""
        stack = arrays[0] if len(arrays) == 1 else np.stack(arrays)
        return stack.reshape(self.split).transpose(self.axes).reshape(self.file_shape)

    def from_file(self, tensor: LazyArray, most: int) -> LazyArray:
        """The inverse of `to_file`: the same elements, in the order of the arrays.

        If the order differs, about `most` elements are gathered at a time. The tensor is read once
        for each such part.
        """
        if self.axes == tuple(sorted(self.axes)):
            return tensor._replace(shape=self.split)
        rows, row = self.split[0], math.prod(self.split[1:])
        held, first = np.empty(0, tensor.dtype), 0

        def read(start: int, stop: int) -> Array:
            nonlocal held, first
            if not first <= start <= stop <= first + held.size:
                low = start // row
                high = min(max(-(-stop // row), low - (-most // row)), rows)
                held = np.empty(0, tensor.dtype)  # freed before the next is made
                release_freed_memory()
                held, first = self._gather(tensor, low, high).reshape(-1), low * row
            piece = held[start - first : stop - first].copy()
            if stop == rows * row:  # all of it has been read
                held = np.empty(0, tensor.dtype)
            return piece

        return LazyArray(self.split, tensor.dtype, read)

    def _gather(self, tensor: LazyArray, low: int, high: int) -> Array:
        """The rows from `low` to `high` of the array of shape `split`."""
        rows = np.empty((high - low, *self.split[1:]), tensor.dtype)
        target, wanted = rows.transpose(self.axes), (slice(None),) * self.axes.index(0)
        slab = [self.split[axis] for axis in self.axes[1:]]
        size, skipped = math.prod(slab), 0 if wanted else low
        for start, stop in pieces(0, len(target) * size, size):
            block = tensor.read(skipped * size + start, skipped * size + stop).reshape(-1, *slab)
            target[start // size : stop // size] = block[*wanted, low:high] if wanted else block
        return rows


class Entry(NamedTuple):
    """The variables that one tensor holds, and its arrangement if their names decide that."""

    variables: tuple[Variable, ...]
    arrangement: Arrangement | None = None


def permuted(shape: tuple[int, ...], axes: tuple[int, ...]) -> Arrangement:
    """An array of `shape`, with its axes in another order."""
    return Arrangement(shape, axes, tuple(shape[axis] for axis in axes))


def unchanged(weight: Variable) -> Arrangement:
    """A weight as the graph holds it."""
    return permuted(static(weight.shape), tuple(range(weight.ndim)))
