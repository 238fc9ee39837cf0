"""Builds the nodes of an ONNX graph. A `Tensor` takes operators, so exporters read as formulas.

Equal nodes are made once. Constants and sizes go in the outermost graph, where every body sees
them. Names are given last, so that a tensor can take that of the variable which it turns out to be.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from sdgraph.base import dims
from sdgraph.base.dims import Atom, Dim, Ramp, Size, Symbol
from sdgraph.base.dtypes import DType, bool_, int64
from sdgraph.base.shapes import Shape

#: A number or a size takes the dtype of the tensor that it meets.
Term: TypeAlias = "Tensor | Dim | float"


def _operator(
    op_type: str, dtype: DType | None = None, **attributes: Any
) -> Callable[[Tensor, Term], Tensor]:
    def method(self: Tensor, other: Term) -> Tensor:
        kind = op_type.removeprefix("Bitwise") if self.dtype == bool_ else op_type
        return self.op(kind, self.like(other), dtype=dtype, **attributes)

    return method


def _reflected(method: Callable[[Tensor, Term], Tensor]) -> Callable[[Tensor, Term], Tensor]:
    return lambda self, other: method(self.like(other), self)


@dataclass(eq=False)
class Tensor:
    """A value of the model. `depth` counts the bodies around the node that makes it."""

    writer: Writer
    dtype: DType
    depth: int = 0
    name: str = ""
    maker: Step | None = field(default=None, repr=False)

    def op(
        self, op_type: str, *others: Tensor, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """Apply an op with this as its first input. The output has this dtype by default."""
        result = self.dtype if dtype is None else np.dtype(dtype)
        return self.writer.add(op_type, [self, *others], [result], **attributes)[0]

    def like(self, term: Term) -> Tensor:
        """A number or a size as a tensor of this one's dtype. A tensor is returned as it is."""
        if isinstance(term, Dim):
            return self.writer.size(term).cast(self.dtype)
        return term if isinstance(term, Tensor) else self.writer.constant(term, self.dtype)

    def cast(self, dtype: DTypeLike) -> Tensor:
        """ONNX's conversion, which is undefined for a float outside an integer's range."""
        to = element_type(np.dtype(dtype))
        return self if dtype == self.dtype else self.op("Cast", dtype=dtype, to=to)

    def reshape(self, shape: Shape) -> Tensor:
        """A `Reshape`, placed outside the loops that it does not depend on, as it may copy."""
        fixed = [size for size in shape if isinstance(size, int)]
        if len(fixed) >= len(shape) - 1 and all(fixed):
            shape = tuple(size if isinstance(size, int) else -1 for size in shape)
        plain = all(isinstance(size, int) and size for size in shape)
        with self.writer.at_depth(self.depth):
            return self.op("Reshape", self.writer.sizes(shape), allowzero=None if plain else 1)

    def expand(self, shape: Shape) -> Tensor:
        """Broadcast against `shape`."""
        return self.op("Expand", self.writer.sizes(shape)) if shape else self

    def transpose(self, axes: Sequence[int]) -> Tensor:
        """A `Transpose`. One that follows another is merged with it."""
        if self.maker and self.maker.op_type == "Transpose" and (source := self.maker.inputs[0]):
            return source.transpose([self.maker.attributes["perm"][axis] for axis in axes])
        return self if list(axes) == sorted(axes) else self.op("Transpose", perm=tuple(axes))

    def equals(self, other: Term) -> Tensor:
        """Whether each element equals that of `other`."""
        return self.op("Equal", self.like(other), dtype=bool_)

    __add__, __sub__, __mul__ = _operator("Add"), _operator("Sub"), _operator("Mul")
    #: For integers, the quotient rounds toward zero, and the remainder has the divisor's sign.
    __truediv__, __mod__ = _operator("Div"), _operator("Mod")
    __radd__, __rsub__ = _reflected(__add__), _reflected(__sub__)
    __rmul__, __rtruediv__ = _reflected(__mul__), _reflected(__truediv__)
    __lt__, __le__ = _operator("Less", bool_), _operator("LessOrEqual", bool_)
    __gt__, __ge__ = _operator("Greater", bool_), _operator("GreaterOrEqual", bool_)
    __and__, __or__ = _operator("BitwiseAnd"), _operator("BitwiseOr")
    __xor__ = _operator("BitwiseXor")
    #: For unsigned integers only.
    __lshift__ = _operator("BitShift", direction="LEFT")
    __rshift__ = _operator("BitShift", direction="RIGHT")
    maximum, minimum = _operator("Max"), _operator("Min")

    def __floordiv__(self, other: Term) -> Tensor:
        return self if other == 1 else (self - self % other) / other

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def __abs__(self) -> Tensor:
        return self.op("Abs")

    def __invert__(self) -> Tensor:
        return self.op("Not" if self.dtype == bool_ else "BitwiseNot")


class Step(NamedTuple):
    """One node. A missing optional input is None."""

    op_type: str
    inputs: Sequence[Tensor | None]
    outputs: Sequence[Tensor]
    attributes: dict[str, Any]


@dataclass(eq=False)
class Body:
    """The main graph, or the body of a branch or a loop, with the shapes that it declares."""

    inputs: list[tuple[Tensor, Shape]] = field(default_factory=list)
    outputs: list[tuple[Tensor, Shape]] = field(default_factory=list)
    steps: dict[Hashable, Step] = field(default_factory=dict)

    def prune(self, used: set[Tensor | None]) -> None:
        """Drop the nodes that no output needs, and add what the rest read to `used`."""
        used.update(tensor for tensor, _ in self.outputs)
        for key, step in reversed([*self.steps.items()]):
            if used.isdisjoint(step.outputs):
                del self.steps[key]
                continue
            used.update(step.inputs)
            for attribute in step.attributes.values():
                if isinstance(attribute, Body):
                    attribute.prune(used)


class Writer:
    """Adds nodes to the innermost open body. `find` gives the value of a symbolic size's name."""

    def __init__(self, find: Callable[[str], Tensor]) -> None:
        self.main = Body()
        self._open, self._find = [self.main], find

    def add(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        dtypes: Sequence[DType],
        **attributes: Any,
    ) -> Sequence[Tensor]:
        """Add a node, or find an equal one, and return its outputs. None omits an attribute."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        key = (op_type, *inputs, *((name, _key(value)) for name, value in attributes.items()))
        for body in self._open:
            if key in body.steps:
                return body.steps[key].outputs
        outputs = [Tensor(self, dtype, len(self._open) - 1) for dtype in dtypes]
        self._open[-1].steps[key] = step = Step(op_type, inputs, outputs, attributes)
        for output in outputs:
            output.maker = step
        return outputs

    @contextmanager
    def body(self) -> Iterator[Body]:
        """Open a new body. It may read every tensor that has been made outside it."""
        self._open.append(Body())
        yield self._open[-1]
        self._open.pop()

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        """Add nodes to one of the outer bodies."""
        before, self._open = self._open, self._open[: depth + 1]
        yield
        self._open = before

    def input(self, dtype: DType, shape: Shape) -> Tensor:
        """A new input of the open body."""
        tensor = Tensor(self, dtype, len(self._open) - 1)
        self._open[-1].inputs.append((tensor, shape))
        return tensor

    def output(self, tensor: Tensor, shape: Shape) -> Tensor:
        """Add a copy of `tensor` to the open body's outputs. ONNX forbids an outer tensor there."""
        body, copy = self._open[-1], Tensor(self, tensor.dtype, len(self._open) - 1)
        body.steps[copy] = Step("Identity", [tensor], [copy], {})
        body.outputs.append((copy, shape))
        return copy

    def constant(self, value: Any, dtype: DTypeLike = int64) -> Tensor:
        """A `Constant` node for a number or a small array."""
        with np.errstate(over="ignore"), self.at_depth(0):
            array = np.asarray(value, dtype)
            return self.add("Constant", [], [array.dtype], value=array)[0]

    def size(self, size: Size) -> Tensor:
        """A size as an int64 scalar, worked out from the shapes of the model's inputs."""
        total = []
        with self.at_depth(0):
            for atoms, coefficient in dims.terms(size).items():
                factors = [self._atom(atom) for atom in atoms]
                factors += [self.constant(coefficient)] if coefficient != 1 or not atoms else []
                total.append(functools.reduce(operator.mul, factors))
            return functools.reduce(operator.add, total) if total else self.constant(0)

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        """Sizes as an int64 vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        with self.at_depth(0):
            first, *rest = (
                self.constant([size])
                if isinstance(size, int)
                else self.size(size).op("Unsqueeze", self.constant([0]))
                for size in sizes
            )
            return first.op("Concat", *rest, axis=0) if rest else first

    def count(self, length: Size) -> Tensor:
        """The int64 vector `arange(length)`."""
        with self.at_depth(0):
            return self.constant(0).op("Range", self.size(length), self.constant(1))

    def _atom(self, atom: Atom) -> Tensor:
        if isinstance(atom, Symbol):
            return self._find(atom.name)
        first, *rest = map(self.size, atom.operands)
        if isinstance(atom, Ramp):
            return first.maximum(0)
        divide = operator.truediv if atom.nonnegative else operator.floordiv
        if isinstance(atom.operands[1], int):
            return divide(first, rest[0])  # type: ignore[no-any-return]
        return divide(first, rest[0].maximum(1)) * rest[0].minimum(1)  # type: ignore[no-any-return]


def element_type(dtype: DType) -> int:
    """ONNX's number for a dtype."""
    return helper.np_dtype_to_tensor_dtype(dtype)


def _key(attribute: Any) -> Hashable:
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.shape, attribute.tobytes()
    return attribute if isinstance(attribute, Body) else repr(attribute)
