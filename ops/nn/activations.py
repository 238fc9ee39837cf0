"""Activation functions, by PyTorch's definitions."""

import numpy as np

from sdgraph.base.dtypes import FLOATS
from sdgraph.base.errors import ConfigError
from sdgraph.graph.building import builder
from sdgraph.graph.variable import Variable
from sdgraph.ops.comparison import where
from sdgraph.ops.exponential import sigmoid
from sdgraph.ops.formulas import unary

__all__ = ["gelu", "relu"]

relu = unary(
    "relu",
    "`max(x, 0)`. NaN stays NaN, and the gradient at 0 is 0.",
    lambda x: np.maximum(x, 0),
    "select(max({0}, 0.0), {0}, is_nan({0}))",
    lambda g, x, y: where(y <= 0, 0, g),
    takes=FLOATS,
)


@builder
def gelu(x: Variable, approximate: str = "none") -> Variable:
    """`x` times the normal distribution's function at `x`, by its `"tanh"` approximation."""
    if approximate != "tanh":
        raise ConfigError(f"approximate must be 'tanh', got {approximate!r}")
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x**3))
