"""Formulas that several exporters need, and for which ONNX has no single op."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import accumulator, bool_, int32, int64, uint8
from sdgraph.base.shapes import Shape
from sdgraph.serialization.onnx.graph_writer import Tensor, Term


def number(x: Tensor) -> Tensor:
    """Bools and bytes as int32, since ONNX and its runtimes do little arithmetic on them."""
    return x.cast(int32) if x.dtype in (bool_, uint8) else x


def wide(x: Tensor) -> Tensor:
    """Bools and bytes as int32, and float16 as float32."""
    return number(x).cast(accumulator(number(x).dtype))


def where(condition: Tensor, a: Term, b: Term) -> Tensor:
    """ONNX's `Where`, for any dtype. One of `a` and `b` must be a tensor."""
    model = a if isinstance(a, Tensor) else b
    assert isinstance(model, Tensor)
    first, second = number(model.like(a)), number(model.like(b))
    return condition.op("Where", first, second, dtype=first.dtype).cast(model.dtype)


def is_nan(x: Tensor) -> Tensor:
    """Which elements of a float tensor are NaN."""
    return x.op("IsNaN", dtype=bool_)


def keeping_nan(extreme: Callable[..., Tensor], largest: bool, *inputs: Tensor) -> Tensor:
    """A maximum or a minimum in which NaN wins. ONNX leaves that to each runtime."""
    result = extreme(*inputs)
    if result.dtype.kind != "f":
        return result
    marks = [is_nan(x).cast(x.dtype) for x in inputs]
    found = extreme(*marks) > 0 if largest else extreme(*map(operator.neg, marks)) < 0
    return where(found, math.nan, result)


def checked(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x`, in a run that fails unless `condition` holds everywhere.

    ONNX has no assertion, but an index out of range is an error, which quotes the node's name.
    """
    writer = x.writer
    failures = (~condition).cast(int64).op("ReduceSum", keepdims=0)
    passed = writer.constant([True], bool_).op("Gather", failures, name=message)
    return where(passed, x, x)


def padded(x: Tensor, pads: Sequence[tuple[Size, Size]], fill: float = 0) -> Tensor:
    """`x` with `fill` before and after each axis."""
    widths = [before for before, _ in pads] + [after for _, after in pads]
    return x.op("Pad", x.writer.sizes(widths), x.like(fill)) if set(widths) - {0} else x


def gather_or_fill(
    x: Tensor, shape: Shape, axis: int, index: Tensor, margins: Sequence[Tensor], fill: float = 0
) -> Tensor:
    """`x` at `index` along an axis, or `fill` where a margin is negative."""
    if not margins:
        return x.op("Gather", index, axis=axis)
    inside = functools.reduce(operator.and_, (margin >= 0 for margin in margins))
    extended = padded(x, [(0, int(other == axis)) for other in range(len(shape))], fill)
    return extended.op("Gather", where(inside, index, shape[axis]), axis=axis)


def column(x: Tensor) -> Tensor:
    """`x` with a new last axis of size 1."""
    return x.op("Unsqueeze", x.writer.constant([-1]))
