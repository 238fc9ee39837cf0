"""Multi-head attention, with the features of cuDNN's, as projections around `attention`.

Inside, every sequence has the axes (batch, beam, time, vector). Padded steps are replaced by zeros
before anything multiplies them, so what they hold reaches no result and no gradient.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Unpack

import numpy as np

from sdgraph.base.dims import Dim, Size
from sdgraph.base.dtypes import INTEGERS, int32, promote, require_dtype
from sdgraph.base.errors import ConfigError, GraphError, ShapeError
from sdgraph.base.shapes import (
    Shape,
    require_at_least,
    require_equal,
    require_rank,
    require_shape,
)
from sdgraph.graph.config import resolve
from sdgraph.graph.op import Op, Variables, builtin_op
from sdgraph.graph.operands import as_variable, cast, graph_of, literal_of, promoted
from sdgraph.graph.tape import recording
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.checks import checked_positions
from sdgraph.ops.creation import iota
from sdgraph.ops.elementwise.arithmetic import maximum, minimum
from sdgraph.ops.elementwise.comparison import where
from sdgraph.ops.indexing.lookups import take
from sdgraph.ops.layout.joining import stack
from sdgraph.ops.layout.views import (
    broadcast_to,
    expand_dims,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
)
from sdgraph.ops.nn.attention.multi_head_config import AttentionConfig, AttentionKeywords
from sdgraph.ops.nn.attention.range_mask import WithinBounds
from sdgraph.ops.nn.attention.scaled_dot_product import attention
from sdgraph.ops.nn.dropout import dropout

__all__ = ["AttentionConfig", "multi_head_attention"]


class _Options(NamedTuple):
    """The optional inputs, in the op's order."""

    residuals: Variable | None = None
    window_lo: Variable | None = None
    window_hi: Variable | None = None
    q_lengths: Variable | None = None
    kv_lengths: Variable | None = None
    step: Variable | None = None


@builtin_op("multi_head_attention")
class MultiHeadAttention(Op):
    """Takes `q`, `k`, `v`, the weights in the order of `weight_shapes`, and then the options.

    An option is left out by ending the inputs early, or by a literal `False` in its place.
    """

    config: AttentionConfig

    def expand(self, q: Variable, k: Variable, v: Variable, *rest: Variable) -> Variables:
        config = self.config
        weights, options = self._split_inputs(rest)
        layout = config.layout or ("BMTV" if q.ndim == 4 else "BTV")
        q, k, v = (_to_bmtv(x, layout, name) for name, x in {"q": q, "k": k, "v": v}.items())
        k, v = self._checked_keys(q, k, v)
        batch, beams, steps, _ = q.shape
        residuals = options.residuals
        if residuals is not None:
            residuals = _to_bmtv(residuals, layout, "residuals")
            wanted = (batch, beams, steps, config.output_size)
            require_shape(residuals.shape, wanted, "the residuals, as (B, M, T, V),")

        times = iota(q.graph, steps)
        windows = _windows(options, steps, k.shape[2])
        if options.step is not None:
            require_shape(options.step.shape, (), "step")
            times = reshape(checked_positions(options.step, steps, "step"), (1,))
            q = take(q, times, axis=2)
            residuals = None if residuals is None else take(residuals, times, axis=2)
            windows = None if windows is None else take(windows, times, axis=0)

        live = mask = None
        if options.q_lengths is not None:
            live = expand_dims(times, 1) < _lengths(options.q_lengths, q.shape, beams, "q_lengths")
            q = where(live, q, 0)
        kv_lengths: Operand = k.shape[2]
        if options.kv_lengths is not None:
            kv_lengths = _lengths(options.kv_lengths, k.shape, beams, "kv_lengths")
            filled = expand_dims(iota(q.graph, k.shape[2]), 1) < kv_lengths
            k, v, mask = where(filled, k, 0), where(filled, v, 0), filled.mT
        if windows is not None:
            mask = WithinBounds(length=k.shape[2]).single(minimum(windows, kv_lengths))

        output = dropout(self._attend(q, k, v, weights, mask), config.post_dropout)
        output = output if residuals is None else output + residuals
        output = output if live is None else where(live, output, 0)
        output = output if "M" in layout else squeeze(output, 1)
        return [permute_dims(output, [_axes(layout).index(axis) for axis in layout])]

    def _split_inputs(self, inputs: Variables) -> tuple[dict[str, Variable], _Options]:
        shapes = self.config.weight_shapes()
        if not 0 <= len(inputs) - len(shapes) <= len(_Options._fields):
            raise GraphError(
                f"after q, k and v it takes the weights {list(shapes)} and perhaps "
                f"{list(_Options._fields)}, got {len(inputs)} inputs"
            )
        weights = dict(zip(shapes, inputs, strict=False))
        for name, shape in shapes.items():
            require_shape(weights[name].shape, shape, f"the weight {name!r}")
        options = (None if literal_of(x) is False else x for x in inputs[len(shapes) :])
        return weights, _Options(*options)

    def _checked_keys(self, q: Variable, k: Variable, v: Variable) -> Variables:
        """`k` and `v`, whose beam axis broadcasts now even if it was declared symbolic."""
        config, (batch, beams, steps, _) = self.config, q.shape
        for name, x in {"q": q, "k": k, "v": v}.items():
            size = getattr(config, f"{name}_size")
            require_equal(x.shape[3], size, f"the width of {name} must be {name}_size={size}")
            require_equal(x.shape[0], batch, f"{name} must have the batch size of q")
        wanted = 1 if config.query_map == "all_to_one" else beams
        for name, x in {"k": k, "v": v}.items():
            message = f"with query_map={config.query_map!r}, {name} must have {wanted} beams"
            require_equal(x.shape[1], wanted, message)
        keys = require_equal(k.shape[2], v.shape[2], "k and v must have the same number of steps")
        found = {"q_length": steps, "kv_length": keys, "batch_size": batch, "beam_size": beams}
        for name, size in found.items():
            if (limit := getattr(config, f"max_{name}")) is not None:
                require_at_least(limit, size, f"the inputs must be within max_{name}={limit}")
        return [reshape(x, (batch, wanted, keys, x.shape[3])) for x in (k, v)]

    def _attend(
        self,
        q: Variable,
        k: Variable,
        v: Variable,
        weights: Mapping[str, Variable],
        mask: Variable | None,
    ) -> Variable:
        """The output before its dropout. The heads of a projection make one matrix product."""
        config, heads = self.config, self.config.num_heads

        def split(x: Variable, name: str) -> Variable:
            if f"w{name}" not in weights:
                return broadcast_to(expand_dims(x, 2), (*x.shape[:2], heads, *x.shape[2:]))
            matrix = weights[f"w{name}"]
            x = x @ reshape(matrix, (-1, matrix.shape[2])).mT
            x = x + reshape(weights[f"b{name}"], (-1,)) if config.biases else x
            return moveaxis(reshape(x, (*x.shape[:3], heads, matrix.shape[1])), 3, 2)

        mixed = attention(
            split(q, "q"),
            split(k, "k"),
            split(v, "v"),
            None if mask is None else expand_dims(mask, -3),
            scale=config.scale,
            dropout=config.attention_dropout,
        )
        joined = reshape(moveaxis(mixed, 2, 3), (*q.shape[:3], heads * mixed.shape[4]))
        if not config.o_proj_size:
            return joined
        output = joined @ reshape(weights["wo"].mT, (-1, config.o_proj_size))
        return output + weights["bo"] if config.biases else output


def _axes(layout: str) -> str:
    return "BMTV" if "M" in layout else "BTV"


def _to_bmtv(x: Variable, layout: str, name: str) -> Variable:
    """A sequence with the axes (batch, beam, time, vector)."""
    require_rank(x.shape, len(layout), f"with the layout {layout!r}, {name}")
    x = permute_dims(x, [layout.index(axis) for axis in _axes(layout)])
    return x if "M" in layout else expand_dims(x, 1)


def _as_int32(x: Variable, name: str) -> Variable:
    """Counts of steps as int32s. One that does not fit is beyond an end of any sequence."""
    require_dtype(x.dtype, INTEGERS, f"the dtype of {name}")
    if promote(x.dtype, int32) != int32:
        x = minimum(maximum(x, 0), np.iinfo(int32).max)
    return cast(x, int32)


def _lengths(lengths: Variable, sequence: Shape, beams: Size, name: str) -> Variable:
    """Lengths that broadcast against a sequence. They have one beam, its own, or all `beams`."""
    batch, own_beams, *_ = sequence
    if lengths.ndim not in (1, 2):
        raise ShapeError(f"{name} must have shape (batch,) or (batch, beam), got {lengths.shape}")
    given = lengths.shape[1] if lengths.ndim == 2 else 1
    shared = given == 1 or (own_beams == 1 and isinstance(given, Dim) and given != beams)
    own = (batch, 1 if shared else beams)
    require_shape(lengths.shape, own[: lengths.ndim], name)
    return reshape(_as_int32(lengths, name), (*own, 1, 1))


def _windows(options: _Options, steps: Size, keys: Size) -> Variable | None:
    """The first key of each query step and the one after its last, if either is given."""
    given = {"window_lo": options.window_lo, "window_hi": options.window_hi}
    graph = next((x.graph for x in given.values() if x is not None), None)
    if graph is None:
        return None
    sides = []
    for (name, side), default in zip(given.items(), (0, keys), strict=True):
        side = graph.literal(default, int32, (steps,)) if side is None else side
        require_shape(side.shape, (steps,), f"{name}, with an entry for each query step,")
        sides.append(_as_int32(side, name))
    return stack(sides, axis=1)


@builder
def multi_head_attention(
    q: Operand,
    k: Operand,
    v: Operand,
    weights: Mapping[str, Operand] | Operand | None = None,
    *,
    config: AttentionConfig | None = None,
    residuals: Operand | None = None,
    window_lo: Operand | None = None,
    window_hi: Operand | None = None,
    q_lengths: Operand | None = None,
    kv_lengths: Operand | None = None,
    step: Operand | None = None,
    **properties: Unpack[AttentionKeywords],
) -> Variable:
    """Project `q`, `k` and `v` for each head, attend, and project the heads to one output.

    The fields of the `AttentionConfig` may also be given as keywords.

    Args:
        weights: a dict with the keys of `config.weight_shapes()`, or all of them as one flat array.
        residuals: added to the output. Both are laid out like `q`.
        window_lo, window_hi: integers, one for each query step `t`, which then sees the keys
            `window_lo[t] <= j < window_hi[t]`.
        q_lengths, kv_lengths: integers of shape `(batch,)` or `(batch, beam)`. The steps from a
            length on are padding: they have no effect, and their outputs and gradients are zero.
        step: an integer scalar. Only that step of `q` and `residuals` is used.
    """
    config = resolve(AttentionConfig, config, properties)
    integers = (window_lo, window_hi, q_lengths, kv_lengths, step)
    given = weights.values() if isinstance(weights, Mapping) else [weights]
    graph = graph_of(q, k, v, *given, residuals, *integers)
    with recording(graph):
        floats = [q, k, v, *_listed(weights, config), *([] if residuals is None else [residuals])]
        inputs = promoted(*floats, floating=True)
        options = [inputs.pop() if residuals is not None else None, *integers]
        while options and options[-1] is None:
            options.pop()
        inputs += [as_variable(False if x is None else x) for x in options]
    return MultiHeadAttention(config).single(*inputs)


def _listed(
    weights: Mapping[str, Operand] | Operand | None, config: AttentionConfig
) -> list[Operand]:
    named = {} if weights is None else weights
    if not isinstance(named, Mapping):
        named = config.split_weights(named)
    if set(named) != set(names := list(config.weight_shapes())):
        raise ConfigError(f"this config needs the weights {names}, got {list(named)}")
    return [named[name] for name in names]
