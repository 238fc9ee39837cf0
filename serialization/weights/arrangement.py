"""How the elements of weights lie in a tensor of a file. Every arrangement can be undone."""

from typing import NamedTuple

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.base.shapes import static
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

    def from_file(self, tensor: Array, variables: tuple[Variable, ...]) -> list[Array]:
        """The inverse of `to_file`, for the arrays of these variables."""
        permuted = tensor.reshape([self.split[axis] for axis in self.axes])
        ordered = permuted.transpose(np.argsort(self.axes).tolist())
        stack = ordered.reshape(len(variables), *static(variables[0].shape))
        return [stack[number, ...] for number in range(len(variables))]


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
