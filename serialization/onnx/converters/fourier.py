"""Fourier transforms, as products with a table of sines. The last axis holds real and imaginary."""

import math

from sdgraph import ops
from sdgraph.base import dims
from sdgraph.base.dims import Size
from sdgraph.base.dtypes import accumulator, int64
from sdgraph.base.errors import FormatError, UnsupportedError
from sdgraph.base.shapes import as_axis
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Variable
from sdgraph.serialization.onnx.converter_table import Int, OneSize, converts


@converts("DFT")
def fourier(
    x: Variable, dft_length: OneSize | None, axis: Int = -2, *, inverse: int, onesided: int
) -> Variable:
    """A signal is cut, or filled with zeros, to `dft_length`."""
    if (axis := as_axis(axis, x.ndim)) == x.ndim - 1 or x.shape[-1] not in (1, 2):
        raise FormatError(f"axis {axis} of shape {x.shape} is not a real or a complex signal")
    if inverse and not onesided:
        raise UnsupportedError("only the inverse of a one-sided spectrum is supported")
    natural = 2 * (x.shape[axis] - 1) if inverse else x.shape[axis]
    length = natural if dft_length is None else dft_length
    half, signal = length // 2 + 1, ops.moveaxis(cast(x, accumulator(x.dtype)), axis, -1)
    if inverse:  # every frequency but the two ends stands for its mirror image too
        signal = signal[..., :half]
        frequencies = ops.arange(signal.shape[-1], graph=x.graph)
        ends = (frequencies == 0) | (2 * frequencies == length)
        y = _transform(ops.where(ends, signal, 2 * signal), length, length, 1)[..., :1] / length
    else:
        y = _transform(signal[..., :length], half if onesided else length, length, -1)
    return cast(ops.moveaxis(y, -2, axis), x.dtype)


def _transform(signal: Variable, count: Size, length: Size, sign: int) -> Variable:
    """From `(..., parts, samples)` to `(..., count, 2)`."""
    cosines, sines = _table(signal, count, length)
    sines = sign * sines
    real, imaginary = signal[..., 0, :] @ cosines, signal[..., 0, :] @ sines
    if signal.shape[-2] == 2:
        real, imaginary = real - signal[..., 1, :] @ sines, imaginary + signal[..., 1, :] @ cosines
    return ops.stack([real, imaginary], axis=-1)


def _table(signal: Variable, count: Size, length: Size) -> tuple[Variable, Variable]:
    """The cosines and sines of the DFT matrix. Angles are reduced in integers, for accuracy."""
    rows, columns = (
        ops.arange(n, dtype=int64, graph=signal.graph) for n in (signal.shape[-1], count)
    )
    steps = (rows[:, None] * columns + length // 2) % dims.maximum(length, 1) - length // 2
    angles = cast(steps, signal.dtype) / length * (2 * math.pi)
    return ops.cos(angles), ops.where(2 * steps == -length, 0, ops.sin(angles))


@converts("STFT")
def short_time_fourier(
    signal: Variable,
    frame_step: Int,
    window: Variable | None,
    frame_length: OneSize | None,
    *,
    onesided: int,
) -> Variable:
    if frame_length is None:
        frame_length = signal.shape[1] if window is None else window.shape[0]
    count = (signal.shape[1] - frame_length) // frame_step + 1
    starts, offsets = (ops.arange(size, graph=signal.graph) for size in (count, frame_length))
    parts = signal if signal.ndim == 3 else signal[..., None]
    frames = ops.take(parts, starts[:, None] * frame_step + offsets, axis=1)
    frames = frames if window is None else frames * window[:, None]
    return fourier(frames, None, 2, inverse=0, onesided=onesided)
