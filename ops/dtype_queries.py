"""The dtypes by name, what can be asked about them, and the standard's constants.

The dtypes are NumPy's own objects, so a name such as `"float32"` or `np.float32` does as well.
"""

import builtins
from math import e, inf, nan, pi
from typing import Any

import numpy as np

from sdgraph.base.dtypes import (
    FLOATS,
    INTEGERS,
    DType,
    as_dtype,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
    promote,
    require_dtype,
    to_array,
    uint8,
)
from sdgraph.base.errors import DTypeError
from sdgraph.graph.graph import Graph
from sdgraph.graph.operands import is_scalar, promoted
from sdgraph.graph.variable import Variable

__all__ = [
    "bool",
    "can_cast",
    "e",
    "finfo",
    "float16",
    "float32",
    "float64",
    "iinfo",
    "inf",
    "int32",
    "int64",
    "isdtype",
    "nan",
    "newaxis",
    "pi",
    "result_type",
    "uint8",
]

bool = bool_
newaxis = None


def finfo(type: Any, /) -> "np.finfo[Any]":
    """The limits of a float dtype, or of a variable's: `bits`, `eps`, `max`, `min` and more."""
    require_dtype(_dtype_of(type), FLOATS, "the dtype")
    return np.finfo(_dtype_of(type))


def iinfo(type: Any, /) -> "np.iinfo[Any]":
    """The limits of an integer dtype, or of a variable's: `bits`, `max` and `min`."""
    require_dtype(_dtype_of(type), INTEGERS, "the dtype")
    return np.iinfo(_dtype_of(type))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that `add` would give for these variables, arrays, dtypes and scalars."""
    if not arrays_and_dtypes:
        raise DTypeError("result_type needs at least one variable, array, dtype or scalar")
    graph = Graph()
    operands = [x if is_scalar(x) else graph.literal(0, _dtype_of(x)) for x in arrays_and_dtypes]
    return promoted(graph.literal(False, bool_), *operands)[0].dtype


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    """Whether mixing the two dtypes gives `to`."""
    return promote(_dtype_of(from_), as_dtype(to)) == as_dtype(to)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether `dtype` is of a kind, such as `"integral"`, or of one in a tuple of kinds."""
    try:
        return np.isdtype(as_dtype(dtype), kind)
    except (TypeError, ValueError) as error:
        raise DTypeError(str(error)) from None


def _dtype_of(item: Any) -> DType:
    if isinstance(item, np.ndarray):
        return to_array(item).dtype
    return item.dtype if isinstance(item, Variable) else as_dtype(item)
