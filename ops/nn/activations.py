"""Activation functions, by PyTorch's definitions."""

import numpy as np

from sdgraph.base.dtypes import FLOATS
from sdgraph.ops.comparison import where
from sdgraph.ops.formulas import unary

__all__ = ["relu"]

relu = unary(
    "relu",
    "`max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0.",
    lambda x: np.maximum(x, 0),
    "select(max({0}, 0.0), {0}, is_nan({0}))",
    lambda g, x, y: where(y <= 0, 0, g),
    takes=FLOATS,
)
