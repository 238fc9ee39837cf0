"""Arrays as a kernel sees them: functions from an index to an expression.

A value that is computed from others has no memory. Asking for one of its elements prints the
arithmetic in place, so inlining is all there is to fusion, and a view costs nothing.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import DType
from sdgraph.base.errors import ShapeError
from sdgraph.base.shapes import Shape, size_of
from sdgraph.kernels.codegen.buffer_layout import Segments
from sdgraph.kernels.codegen.formats import Format, plain
from sdgraph.kernels.codegen.index import Index, broadcast_index, flatten, reshape_index
from sdgraph.kernels.codegen.scalars import Expr

if TYPE_CHECKING:
    from sdgraph.kernels.codegen.shader_builder import Code


@dataclass(eq=False)
class Value(ABC):
    """An array that a shader can read, whether it is stored or computed."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> Size:
        """The number of elements."""
        return size_of(self.shape)

    @abstractmethod
    def at(self, code: Code, index: Index) -> Expr:
        """Print what is needed to get the element at `index`, and return its name."""

    def view(self, shape: Shape, source: Callable[[Index], Index]) -> Value:
        """A view of `shape`, where `source` maps each of its indices to an index of this array."""
        return Computed(shape, self.dtype, lambda code, index: self.at(code, source(index)))

    def reshape(self, shape: Shape) -> Value:
        """The same elements in another shape, which may not have a -1."""
        if any(isinstance(size, int) and size < 0 for size in shape):
            raise ShapeError(f"a kernel cannot reshape {self.shape} to {shape}; give every size")
        return self.view(shape, lambda index: reshape_index(index, shape, self.shape))

    def broadcast(self, shape: Shape) -> Value:
        """The same elements, repeated to fill `shape`."""
        return self.view(shape, lambda index: broadcast_index(index, self.shape))

    def permute(self, axes: tuple[int, ...]) -> Value:
        """The same elements with the axes in another order."""
        shape = tuple(self.shape[axis] for axis in axes)
        return self.view(shape, lambda at: tuple(at[axes.index(n)] for n in range(len(axes))))


@dataclass(eq=False)
class Tensor(Value):
    """An array in device memory, flat and row-major.

    A `guarded` tensor outlives the run, so it is not written once a check has failed. Its
    `stored_as` is plain by default; only a weight that is never written can be in a packed format.
    """

    name: str
    guarded: bool = False
    segments: Segments = field(default_factory=Segments)
    stored_as: Format | None = None

    @property
    def format(self) -> Format:
        """How its elements lie in its buffer."""
        return self.stored_as or plain(self.dtype)

    @property
    def nbytes(self) -> Size:
        """The bytes that its elements take."""
        return self.format.nbytes(self.size)

    def at(self, code: Code, index: Index) -> Expr:
        return code.load(self, flatten(index, self.shape))


@dataclass(eq=False)
class Computed(Value):
    """An array whose elements are worked out where they are used."""

    rule: Callable[[Code, Index], Expr]

    def at(self, code: Code, index: Index) -> Expr:
        return code.remember((self, index), lambda: self.rule(code, index))


@dataclass(eq=False)
class Result(Value):
    """A template's result, such as a matrix product, still in registers for the epilogue.

    Only the element at the template's current position exists. Fusion admits an epilogue only if
    that is the one it reads, so the index is not consulted.
    """

    def at(self, code: Code, index: Index) -> Expr:
        return code.results[self]
