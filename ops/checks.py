"""Checks on data. A failed one stops the run's updates, and is raised by the next read-back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import INTEGERS, Array, DType, bool_, int32, promote, require_dtype
from sdgraph.base.errors import Error, NotFiniteError, OutOfRangeError
from sdgraph.graph.config import Config
from sdgraph.graph.kinds import CheckOp
from sdgraph.graph.op import Gradients, Variables, register_op
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Variable
from sdgraph.ops.comparison import where


@dataclass(frozen=True)
class CheckConfig(Config):
    message: str
    problem: Literal["range", "finite"] = "range"


@register_op("check")
class Check(CheckOp):
    config: CheckConfig

    def infer_dtypes(self, x: DType, condition: DType) -> Sequence[DType]:
        require_dtype(condition, (bool_,), "the condition's dtype")
        return [x]

    def failure(self) -> Error:
        kind = OutOfRangeError if self.config.problem == "range" else NotFiniteError
        return kind(self.config.message)

    def expression(self, x: str, condition: str) -> str:
        return x

    def reference(self, x: Array, condition: Array) -> Sequence[Array]:
        return np.broadcast_arrays(x, condition)[:1]

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        return [cotangents[0], None]


def checked_positions(indices: Variable, size: Size, name: str) -> Variable:
    """Indices into an axis as int32s in `[0, size)`. Any outside `[-size, size)` fails the run."""
    require_dtype(indices.dtype, INTEGERS, "the indices' dtype")
    indices = cast(indices, promote(indices.dtype, int32))
    inside = where(indices < 0, indices >= -size, indices < size)
    positions = cast(where(inside, where(indices < 0, indices + size, indices), 0), int32)
    message = f"{name}: an index is out of range for an axis of size {size}"
    return Check(CheckConfig(message)).single(positions, inside)
