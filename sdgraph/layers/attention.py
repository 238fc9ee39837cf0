"""The multi-head attention layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import ConfigError
from sdgraph.graph.config import register_config, resolve
from sdgraph.graph.initializers import Initializer, glorot_uniform, zeros
from sdgraph.graph.operands import as_variable, graph_of
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.layers.parameters import features, layer
from sdgraph.ops import minimum, nn
from sdgraph.ops.creation import iota
from sdgraph.ops.nn.argument_checks import as_count
from sdgraph.ops.nn.attention.multi_head_config import AttentionConfig, AttentionKeywords

__all__ = ["multi_head_attention"]


@builder
def multi_head_attention(
    q: Variable,
    k: Variable | None = None,
    v: Variable | None = None,
    *,
    config: AttentionConfig | None = None,
    name: str | None = None,
    reuse: bool = False,
    init: Initializer | None = None,
    causal: bool = False,
    residuals: Operand | None = None,
    window_lo: Operand | None = None,
    window_hi: Operand | None = None,
    q_lengths: Operand | None = None,
    kv_lengths: Operand | None = None,
    step: Operand | None = None,
    **properties: Unpack[AttentionKeywords],
) -> Variable:
    """`sd.nn.multi_head_attention`, with parameters named by `config.weight_shapes()`.

    `k` defaults to `q`, and `v` to `k`. With no `config`, only `num_heads` is needed: as in
    PyTorch, the heads divide the width of `q`, the output has that width, and there are biases.

    Args:
        init: draws each projection as the `(inputs, outputs)` matrix of a dense layer.
        causal: end the window of query `t` after key `t`.
    """
    graph = graph_of(q, k, v)
    q = as_variable(q, graph)
    k = q if k is None else as_variable(k, graph)
    v = k if v is None else as_variable(v, graph)
    defaults = _defaults(q, k, v, properties) if config is None else {}
    config = resolve(AttentionConfig, config, {**defaults, **properties})
    if causal:
        ends = iota(graph, q.shape[config.layout.index("T") - q.ndim if config.layout else -2]) + 1
        window_hi = ends if window_hi is None else minimum(window_hi, ends)
    matrix = init or glorot_uniform()
    with layer(q, "multi_head_attention", name, reuse) as own:
        weights = {
            key: own.parameter(key, shape, PerHead(matrix, key == "wo") if "w" in key else zeros())
            for key, shape in config.weight_shapes().items()
        }
        return nn.multi_head_attention(
            q,
            k,
            v,
            weights,
            config=config,
            residuals=residuals,
            window_lo=window_lo,
            window_hi=window_hi,
            q_lengths=q_lengths,
            kv_lengths=kv_lengths,
            step=step,
        )


def _defaults(q: Variable, k: Variable, v: Variable, given: Mapping[str, Any]) -> dict[str, Any]:
    heads, width = as_count(given.get("num_heads"), "num_heads"), features(q)
    chosen = given.get("q_proj_size", given.get("k_proj_size"))
    if chosen is None and width % heads:
        raise ConfigError(
            f"num_heads must divide the width of q, {width}, got {heads}; or give q_proj_size"
        )
    each = width // heads if chosen is None else chosen
    sizes = {"q_size": width, "k_size": features(k), "v_size": features(v), "o_proj_size": width}
    return {**sizes, **{f"{x}_proj_size": each for x in "qkv"}, "biases": True}


@register_config("init.per_head")
@dataclass(frozen=True)
class PerHead(Initializer):
    """Draws a dense layer's matrix, for the right fans, and cuts it to `(heads, outputs, inputs)`.

    The heads divide the matrix's inputs if it `joins` them, and otherwise its outputs.
    """

    matrix: Initializer
    joins: bool

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        heads, outputs, inputs = shape
        if self.joins:
            drawn = self.matrix.draw(generator, (heads * inputs, outputs))
            return np.reshape(drawn, (heads, inputs, outputs)).transpose(0, 2, 1)
        return np.transpose(self.matrix.draw(generator, (inputs, heads * outputs))).reshape(shape)
