"""Scaled dot-product attention.

Grouped heads, broadcasting and float16 are all views in front of `Attend`, so its sweeps read
through them, and the autodiff driver sums and rounds their gradients.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import FLOATS, accumulator, bool_, common_dtype, require_dtype
from sdgraph.base.errors import ShapeError
from sdgraph.base.shapes import Shape, broadcast_shapes, require_equal
from sdgraph.graph.config import Config
from sdgraph.graph.op import Op, Variables, builtin_op
from sdgraph.graph.operands import as_variable, cast, graph_of, promoted
from sdgraph.graph.tape import recording
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.layout.views import broadcast_to, expand_dims, require_broadcast, reshape
from sdgraph.ops.nn.argument_checks import require_rate
from sdgraph.ops.nn.attention.primitives import Attend, SweepConfig
from sdgraph.ops.nn.dropout import dropout_factor

__all__ = ["attention"]


@dataclass(frozen=True)
class DotProductConfig(Config):
    causal: bool = False
    scale: float | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("scale", math.isfinite(self.scale or 0), "finite, or None")
        require_rate(self, "dropout")


@builtin_op("attention")
class Attention(Op):
    config: DotProductConfig

    def prepare(self, *inputs: Operand) -> Variables:
        with recording(graph_of(*inputs)):
            return [*promoted(*inputs[:3], floating=True), *map(as_variable, inputs[3:])]

    def expand(
        self, q: Variable, k: Variable, v: Variable, mask: Variable | None = None
    ) -> Variables:
        config, graph, dtype = self.config, q.graph, common_dtype(q.dtype, k.dtype, v.dtype)
        require_dtype(dtype, FLOATS, "the dtype")
        wide = accumulator(dtype)
        q, k, v = _broadcast_heads(cast(q, wide), cast(k, wide), cast(v, wide))
        scores = (*q.shape[:-1], k.shape[-2])
        mask = graph.literal(True, bool_) if mask is None else _checked_mask(mask, scores)
        factor = graph.literal(1, wide)
        if config.dropout:
            factor = dropout_factor(scores, wide, config.dropout, graph.training)
        width, scale = q.shape[-1], config.scale
        if scale is None and isinstance(width, int):
            scale = 1 / math.sqrt(max(width, 1))
        elif scale is None:
            q, scale = q * graph.literal(width, wide) ** -0.5, 1.0
        mask = mask if mask.dtype == bool_ else cast(mask, wide)
        output, _ = Attend(SweepConfig(scale, config.causal)).apply(q, k, v, mask, factor)
        return [cast(output, dtype)]


def _broadcast_heads(q: Variable, k: Variable, v: Variable) -> Variables:
    """The query, the key and the value, broadcast to the same leading axes."""
    if not 2 <= q.ndim == k.ndim == v.ndim:
        raise ShapeError(
            "q, k and v must have as many axes as each other, as in (batch, heads, time, width), "
            f"and at least 2; got {q.shape}, {k.shape} and {v.shape}"
        )
    require_equal(q.shape[-1], k.shape[-1], "q and k must have the same width")
    require_equal(k.shape[-2], v.shape[-2], "k and v must have the same number of steps")
    if q.ndim > 3:
        k, v = _repeat_kv_heads(k, q.shape[-3], "k"), _repeat_kv_heads(v, q.shape[-3], "v")
    stack = broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    return [
        x if x.shape[:-2] == stack else broadcast_to(x, stack + x.shape[-2:]) for x in (q, k, v)
    ]


def _repeat_kv_heads(x: Variable, heads: Size, name: str) -> Variable:
    """Grouped-query attention: repeat each head of `x` for its group of query heads."""
    *batch, own, steps, width = x.shape
    if own in (1, heads) or heads == 1:
        return x
    group = heads // own if own != 0 else 0
    message = f"the {own} heads of {name} must divide the {heads} heads of q into equal groups"
    require_equal(own * group, heads, message)
    repeated = broadcast_to(expand_dims(x, -3), (*batch, own, group, steps, width))
    return reshape(repeated, (*batch, heads, steps, width))


def _checked_mask(mask: Variable, scores: Shape) -> Variable:
    require_dtype(mask.dtype, (bool_, *FLOATS), "the mask's dtype")
    message = f"the mask of shape {mask.shape} must broadcast to the scores' shape {scores}"
    require_broadcast(mask.shape, scores, message)
    return mask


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
    """`softmax(scale * q @ k.mT + mask) @ v`, on arrays of shape `(batch, heads, time, width)`.

    There may be any number of batch axes, which broadcast. `k` and `v` may have fewer heads than
    `q`, each serving a group of neighbouring ones. A query that sees no key gives zeros.

    Args:
        mask: a bool that keeps a score where true, or a float that is added to it. It broadcasts
            to `(batch, heads, queries, keys)`.
        causal: whether query `i` sees only the keys up to `i`. It combines with `mask`.
        scale: by default, one over the root of the width of `q`.
        dropout: the share of the probabilities that are dropped in training.
    """
    op = Attention(DotProductConfig(causal, scale, dropout))
    return op.single(q, k, v) if mask is None else op.single(q, k, v, mask)
