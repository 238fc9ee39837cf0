"""Arithmetic, logic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

from sdgraph import ops
from sdgraph.base.dtypes import DTYPES, float16, promote
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Variable
from sdgraph.ops import nn
from sdgraph.serialization.onnx.converter_table import converts, option
from sdgraph.serialization.onnx.file_reader import element_dtype
from sdgraph.serialization.onnx.import_values import Value, require_supported

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log Log1p "
    "Reciprocal Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Add Equal Greater Less"
)
_FUNCTIONS: dict[str, Callable[..., Variable]] = {
    **{name: getattr(ops, name.lower()) for name in _SAME_NAME.split()},
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_invert,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "GreaterOrEqual": ops.greater_equal,
    "HardSwish": nn.hardswish,
    "LessOrEqual": ops.less_equal,
    "Max": lambda *xs: functools.reduce(ops.maximum, xs),
    "Mean": lambda *xs: functools.reduce(ops.add, xs) / len(xs),
    "Min": lambda *xs: functools.reduce(ops.minimum, xs),
    "Mish": nn.mish,
    "Mul": ops.multiply,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Relu": nn.relu,
    "Softplus": nn.softplus,
    "Softsign": nn.softsign,
    "Sub": ops.subtract,
    "Sum": lambda *xs: functools.reduce(ops.add, xs),
    "Xor": ops.logical_xor,
}


@converts(*_FUNCTIONS)
def function_of_inputs(*inputs: Variable, op_type: str) -> Variable:
    """An op without attributes. A float result has the dtype of the first input."""
    result = _FUNCTIONS[op_type](*inputs)
    return cast(result, inputs[0].dtype) if result.dtype.kind == "f" else result


@converts("Where", moves=slice(1, 3))
def where(condition: Variable, x: Variable, y: Variable) -> Variable:
    return ops.where(condition, x, y)


@converts("Div")
def divide(a: Variable, b: Variable) -> Variable:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - ops.fmod(a, b)) // b


@converts("Mod")
def modulo(a: Variable, b: Variable, *, fmod: int) -> Variable:
    return ops.fmod(a, b) if fmod else ops.remainder(a, b)


@converts("Pow")
def power(x: Variable, y: Value) -> Variable:
    """A scalar exponent is written into the kernel, where a square costs one product."""
    if y.known is not None and not y.is_symbolic and not y.shape and x.dtype.kind == "f":
        return ops.pow(x, float(y.number()))
    dtype = promote(x.dtype, y.variable().dtype)
    result = ops.pow(cast(x, dtype), cast(y.variable(), dtype))
    if x.dtype.kind != "f" and dtype.kind == "f":
        # A float power may fall just short of the whole number that it is.
        whole = (y.variable() >= 0) & (ops.floor(y.variable()) == y.variable())
        result = ops.where(whole, ops.round(result), result)
    return cast(result, x.dtype)


@converts("BitShift")
def bit_shift(x: Variable, y: Variable, *, direction: str) -> Variable:
    shift = option({"LEFT": ops.bitwise_left_shift, "RIGHT": ops.bitwise_right_shift}, direction)
    return shift(x, y)


@converts("IsInf")
def is_infinite(x: Variable, *, detect_negative: int, detect_positive: int) -> Variable:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


@converts("Cast")
def cast_to(x: Value, *, to: int, saturate: int, round_mode: str) -> Variable | Value:
    """`saturate` and `round_mode` concern only the 8-bit floats, which are never the result."""
    dtype = element_dtype(to)
    if dtype == x.dtype:
        return x
    if dtype not in DTYPES and x.is_constant and x.dtype.kind in "iub" and dtype.kind in "iu":
        return Value.on_host(x.graph, x.known, dtype)
    return cast(x.widened(), require_supported(dtype))


@converts("Clip")
def clip(x: Variable, min: Variable | None = None, max: Variable | None = None) -> Variable:
    if min is None and max is None:
        return x
    return ops.clip(x, _clip_bound(min, x), _clip_bound(max, x))


def _clip_bound(bound: Any, x: Variable) -> Any:
    """The bound, made infinite if it overflows a float16 `x`, as old opsets' defaults do."""
    overflows = x.dtype == float16 and isinstance(bound, float) and abs(bound) > 65504
    return math.copysign(math.inf, bound) if overflows else bound


@converts("Gelu")
def gelu(x: Variable, *, approximate: str) -> Variable:
    return nn.gelu(x, approximate=approximate)  # type: ignore[arg-type]


@converts("Celu", "Elu", "LeakyRelu")
def activation_with_alpha(x: Variable, *, alpha: float, op_type: str) -> Variable:
    functions = {"Celu": nn.celu, "Elu": nn.elu, "LeakyRelu": nn.leaky_relu}
    return functions[op_type](x, alpha)


@converts("Selu")
def selu(x: Variable, *, alpha: float, gamma: float) -> Variable:
    return gamma * nn.elu(x, alpha)


@converts("HardSigmoid")
def hard_sigmoid(x: Variable, *, alpha: float, beta: float) -> Variable:
    return nn.hardtanh(alpha * x + beta, 0.0, 1.0)


@converts("PRelu")
def prelu(x: Variable, slope: Variable) -> Variable:
    return ops.where(x > 0, x, ops.broadcast_to(slope, x.shape) * x)
