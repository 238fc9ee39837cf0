"""The activations that are `x` times a smooth gate: GELU and SiLU.

Each is one primitive, and so is its slope. Composites would share their gates between the passes,
and the forward pass would then store them. All take their limits at infinity.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import ConfigError
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.kernels.codegen.wgsl_functions import define
from sdgraph.ops.elementwise.exponential import exp, sigmoid
from sdgraph.ops.elementwise.formula_op import Unary, float_function
from sdgraph.ops.nn.activations import hardtanh

__all__ = ["gelu", "silu"]

#: Beyond this, every gate is exactly 0 or 1, even in float64.
_SATURATED = 1000.0
#: The tanh form's gate is `sigmoid(_LINEAR * x + _CUBIC * x ** 3)`.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_DENSITY = 1 / math.sqrt(2 * math.pi)

define(f"""
    fn unsaturated(x: f32) -> f32 {{
        return select(clamp(x, -{_SATURATED}, {_SATURATED}), x, is_nan(x));
    }}

    fn gated(x: f32, gate: f32) -> f32 {{ return max_f32(x, -{_SATURATED}) * gate; }}
    fn normal_gate(x: f32) -> f32 {{ return 0.5 * erfc_f32(-{math.sqrt(0.5)} * x); }}
    fn gelu_logit(x: f32) -> f32 {{ return x * ({_LINEAR} + {_CUBIC} * x * x); }}

    fn silu_f32(x: f32) -> f32 {{ return gated(x, sigmoid_f32(x)); }}
    fn gelu_f32(x: f32) -> f32 {{ return gated(x, normal_gate(unsaturated(x))); }}
    fn gelu_tanh_f32(x: f32) -> f32 {{ return gated(x, sigmoid_f32(gelu_logit(unsaturated(x)))); }}

    // sigmoid(logit) + factor * sigmoid'(logit), from one exponential.
    fn sigmoid_gate_slope(logit: f32, factor: f32) -> f32 {{
        let small = exp_f32(-abs(logit));
        let large = 1.0 / (1.0 + small);
        return large * (select(1.0, small, sign_bit(logit)) + factor * small * large);
    }}

    fn silu_slope_f32(x: f32) -> f32 {{ return sigmoid_gate_slope(x, unsaturated(x)); }}

    fn gelu_slope_f32(value: f32) -> f32 {{
        let x = unsaturated(value);
        return normal_gate(x) + {_DENSITY} * x * exp_f32(-0.5 * x * x);
    }}

    fn gelu_tanh_slope_f32(value: f32) -> f32 {{
        let x = unsaturated(value);
        return sigmoid_gate_slope(gelu_logit(x), x * ({_LINEAR} + {3 * _CUBIC} * x * x));
    }}
""")


def _gated(
    name: str,
    doc: str,
    gate: Callable[[Array], Any],
    gate_slope: Callable[[Array], Any],
    curvature: Callable[[Variable], Variable],
) -> Unary:
    """Register `x * gate(x)` and its slope. `curvature` is its second derivative."""

    def unsaturated(x: Array) -> Array:
        return np.clip(x.astype(np.float64), -_SATURATED, _SATURATED)

    slope = float_function(
        f"{name}_slope",
        f"The derivative of `{name}`.",
        lambda x: gate(unsaturated(x)) + unsaturated(x) * gate_slope(unsaturated(x)),
        lambda g, x, y: g * curvature(hardtanh(x, -_SATURATED, _SATURATED)),
    )
    return float_function(
        name,
        doc,
        lambda x: np.maximum(x, -_SATURATED) * gate(unsaturated(x)),
        lambda g, x, y: g * slope(x),
    )


def _logistic(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _logit(x: Any) -> Any:
    return x * (_LINEAR + _CUBIC * x * x)


def _logit_slope(x: Any) -> Any:
    return _LINEAR + 3 * _CUBIC * x * x


def _gelu_tanh_curvature(x: Variable) -> Variable:
    on, off, slope = sigmoid(_logit(x)), sigmoid(-_logit(x)), _logit_slope(x)
    curvature: Variable = on * off * (2 * slope + x * (6 * _CUBIC * x + (off - on) * slope * slope))
    return curvature


silu = _gated(
    "silu",
    "`x * sigmoid(x)`, also known as swish.",
    _logistic,
    lambda x: _logistic(x) * _logistic(-x),
    lambda x: sigmoid(x) * sigmoid(-x) * (2 + x * (sigmoid(-x) - sigmoid(x))),
)
_GELUS = {
    "none": _gated(
        "gelu",
        "The exact form.",
        lambda x: 0.5 * np.vectorize(math.erfc, "d")(-math.sqrt(0.5) * x),
        lambda x: _DENSITY * np.exp(-0.5 * x * x),
        lambda x: _DENSITY * exp(-0.5 * x * x) * (2 - x * x),
    ),
    "tanh": _gated(
        "gelu_tanh",
        "The tanh form.",
        lambda x: _logistic(_logit(x)),
        lambda x: _logistic(_logit(x)) * _logistic(-_logit(x)) * _logit_slope(x),
        _gelu_tanh_curvature,
    ),
}


@builder
def gelu(x: Operand, approximate: Literal["none", "tanh"] = "none") -> Variable:
    """`x` times the standard normal distribution function of `x`, or its `"tanh"` approximation."""
    if approximate not in tuple(_GELUS):
        raise ConfigError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return _GELUS[approximate](x)
