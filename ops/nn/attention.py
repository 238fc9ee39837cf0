"""Scaled dot-product attention."""

from __future__ import annotations

import math

from sdgraph.base.dtypes import bool_
from sdgraph.graph.building import builder
from sdgraph.graph.operands import as_variable, promoted
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.casting import stop_gradient
from sdgraph.ops.comparison import where
from sdgraph.ops.creation import iota
from sdgraph.ops.exponential import exp
from sdgraph.ops.nn.dropout import dropout as drop
from sdgraph.ops.reductions import max, sum
from sdgraph.ops.views import broadcast_to, reshape

__all__ = ["attention"]


@builder
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Variable:
    """`softmax(scale * q @ k.mT + mask) @ v`, on arrays of shape `(batch, heads, time, width)`."""
    q, k, v = promoted(q, k, v, floating=True)
    k, v = (_for_each_head(x, q) for x in (k, v))
    scores = q @ k.mT
    scores = scores / q.shape[3] ** 0.5 if scale is None else scores * scale  # type: ignore[operator]
    if mask is not None:
        mask = as_variable(mask, q.graph)
        scores = where(mask, scores, -math.inf) if mask.dtype == bool_ else scores + mask
    if causal:
        steps = reshape(iota(q.graph, q.shape[2]), (q.shape[2], 1))
        scores = where(iota(q.graph, k.shape[2]) <= steps, scores, -math.inf)
    peak = stop_gradient(max(scores, -1, keepdims=True))
    weights = exp(scores - where(peak == -math.inf, 0, peak))
    total = sum(weights, -1, keepdims=True)
    return drop(weights / where(total == 0, 1, total), dropout) @ v


def _for_each_head(x: Variable, q: Variable) -> Variable:
    batch, heads, *rest = x.shape
    grouped = reshape(x, (batch, heads, 1, *rest))
    repeated = broadcast_to(grouped, (batch, heads, q.shape[1] // heads, *rest))
    return reshape(repeated, (batch, q.shape[1], *rest))
