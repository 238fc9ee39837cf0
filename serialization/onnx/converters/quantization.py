"""Linear quantisation to integers. The graph holds the narrow ones as int32."""

from sdgraph import ops
from sdgraph.base.dtypes import DType, float32, int32, promote, uint8
from sdgraph.base.errors import UnsupportedError
from sdgraph.base.shapes import as_axis
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Variable
from sdgraph.serialization.onnx.converter_table import converts
from sdgraph.serialization.onnx.file_reader import element_dtype
from sdgraph.serialization.onnx.import_values import Value, holding_dtype, require_supported

_RANGES = {
    f"{sign}int{bits}": (0, 2**bits - 1) if sign else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    for sign in ("", "u")
    for bits in (2, 4, 8, 16)
}


def _broadcastable(parameter: Value, x: Value, axis: int, block_size: int) -> Variable:
    """A per-tensor, per-axis or per-block scale or zero point, shaped to broadcast with `x`."""
    parameter.freeze_weights()
    values = parameter.widened()
    if values.size == 1:
        return ops.reshape(values, ())
    axis = as_axis(axis, x.ndim)
    if not block_size:
        return ops.reshape(values, (x.shape[axis], *[1] * (x.ndim - axis - 1)))
    return ops.take(values, ops.arange(x.shape[axis], graph=x.graph) // block_size, axis=axis)


@converts("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Variable:
    steps = cast(x.widened(), promote(holding_dtype(x.dtype), int32))
    if zero is not None:
        steps = steps - _broadcastable(zero, x, axis, block_size)
    dtype = require_supported(element_dtype(output_dtype) if output_dtype else scale.dtype)
    return cast(cast(steps, float32) * _broadcastable(scale, x, axis, block_size), dtype)


@converts("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int,
) -> Value:
    dtype: DType = zero.dtype if zero else element_dtype(output_dtype) if output_dtype else uint8
    if dtype.name not in _RANGES:
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    steps = cast(ops.round(x.variable() / _broadcastable(scale, x, axis, block_size)), float32)
    if zero is not None:
        steps = steps + _broadcastable(zero, x, axis, block_size)
    return Value.of(cast(ops.clip(steps, *_RANGES[dtype.name]), holding_dtype(dtype)), dtype)


@converts("MatMulInteger")
def integer_product(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Variable:
    left, right = cast(a.widened(), int32), cast(b.widened(), int32)
    if a_zero is not None:  # a vector has one entry for each row
        left = left - (a_zero.widened()[:, None] if a_zero.ndim == 1 else a_zero.widened())
    return left @ (right if b_zero is None else right - b_zero.widened())
