"""The base of the built-in elementwise ops: each is a formula, a ufunc and a derivative."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np

from sdgraph.base.dtypes import (
    DTYPES,
    FLOATS,
    Array,
    DType,
    accumulator,
    common_dtype,
    float16,
    require_dtype,
)
from sdgraph.base.public_names import named
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.op import Gradients, Variables, builtin_op
from sdgraph.graph.operands import cast, literal_of, outgrow_float16, promoted, with_room
from sdgraph.graph.protocols import Binary as Binary
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.codegen.scalars import Expr, Formula, apply_formula

#: Takes the output's cotangent, the inputs and the output; gives each input's cotangent.
Derivative = Callable[..., Gradients]


class Unary(Protocol):
    """An elementwise function of one array."""

    def __call__(self, x: Operand, /) -> Variable: ...


class FormulaOp(ElementwiseOp):
    """An elementwise op on inputs of one dtype. An op that takes only floats converts integers."""

    numpy: ClassVar[Callable[..., Any]]
    wgsl: ClassVar[Formula]
    derivative: ClassVar[Derivative | None] = None
    takes: ClassVar[tuple[DType, ...]] = DTYPES
    gives: ClassVar[DType | None] = None
    #: For each input, the literal that makes the op return its other input.
    neutral: ClassVar[tuple[int | None, ...]] = ()
    #: What `linear_in` gives.
    linear: ClassVar[Sequence[Sequence[int]]] = ()
    #: Whether its result in float16 is its result in float32, rounded.
    widens: ClassVar[bool] = True

    def prepare(self, *inputs: Operand) -> Variables:
        return promoted(*inputs, floating=self.takes == FLOATS)

    def infer_dtypes(self, *dtypes: DType) -> Sequence[DType]:
        dtype = common_dtype(*dtypes)
        require_dtype(dtype, self.takes, "the dtype")
        return [dtype if self.gives is None else self.gives]

    def expression(self, *operands: Expr) -> str:
        return apply_formula(self.wgsl, operands[0].dtype, *operands)

    def reference(self, *arrays: Array) -> Sequence[Array]:
        dtype = arrays[0].dtype if self.gives is None else self.gives
        return [np.asarray(type(self).numpy(*arrays), dtype)]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        derivative = type(self).derivative
        if derivative is None:  # a step function
            return [x.graph.literal(0, x.dtype, x.shape) for x in inputs]
        # In float16 a step of the derivative may overflow, or vanish, where the whole does not.
        dtype = accumulator(inputs[0].dtype) if self.takes == FLOATS else inputs[0].dtype
        return derivative(*(cast(x, dtype) for x in (*cotangents, *inputs, *outputs)))

    def linear_in(self, inputs: Variables) -> Sequence[Sequence[int]]:
        return self.linear

    def simplify(self, inputs: Variables, output: Variable) -> Variable | None:
        for x, other, neutral in zip(inputs, inputs[::-1], self.neutral, strict=False):
            if neutral is not None and literal_of(x) == neutral and other.shape == output.shape:
                return other
        return None


def unary(
    name: str,
    doc: str,
    numpy: Callable[..., Any],
    wgsl: Formula,
    derivative: Callable[[Variable, Variable, Variable], Variable] | None = None,
    **traits: Any,
) -> Unary:
    """Register an op of one input, and return its function.

    `derivative(cotangent, x, y)` gives the cotangent of `x`; None means a step function. `traits`
    are the other class attributes of `FormulaOp`.
    """
    rule = None if derivative is None else lambda *variables: [derivative(*variables)]
    op = _register(name, arity=1, numpy=numpy, wgsl=wgsl, derivative=rule, **traits)

    def function(x: Operand, /) -> Variable:
        return op.single(x)

    return builder(named(function, name, doc))


def float_function(
    name: str,
    doc: str,
    numpy: Callable[..., Any],
    derivative: Callable[[Variable, Variable, Variable], Variable],
    **traits: Any,
) -> Unary:
    """`unary`, for a function of floats whose WGSL is the library's `<name>_f32`."""
    return unary(name, doc, numpy, f"{name}_f32({{0}})", derivative, takes=FLOATS, **traits)


#: `float_function`, for one whose result or slope can leave float16's range on ordinary inputs.
wide_range_function = partial(float_function, wide_range_inputs=(0,))


def binary(
    name: str,
    doc: str,
    numpy: Callable[..., Any],
    wgsl: Formula,
    derivative: Callable[[Variable, Variable, Variable, Variable], Gradients] | None = None,
    **traits: Any,
) -> Binary:
    """Like `unary`, for two inputs. `derivative(cotangent, a, b, y)` gives both cotangents."""
    op = _register(name, arity=2, numpy=numpy, wgsl=wgsl, derivative=derivative, **traits)

    def function(x1: Operand, x2: Operand, /) -> Variable:
        if op.widens and outgrow_float16(x1, x2):
            return cast(op.single(*with_room(x1, x2)), float16 if op.gives is None else op.gives)
        return op.single(x1, x2)

    return builder(named(function, name, doc))


def _register(name: str, **attributes: Any) -> FormulaOp:
    title = name.title().replace("_", "")
    cls: type[FormulaOp] = type(title, (FormulaOp,), {"__module__": __name__, **attributes})
    return builtin_op(name)(cls)()
