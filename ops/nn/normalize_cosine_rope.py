"""Vector normalisation, cosine similarity, and rotary position embeddings (RoPE)."""

from __future__ import annotations

import numpy as np

from sdgraph.base.errors import ConfigError, ShapeError
from sdgraph.base.shapes import Axes, broadcast_shapes, require_shape
from sdgraph.graph.operands import as_variables, cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.creation import iota
from sdgraph.ops.elementwise.arithmetic import maximum
from sdgraph.ops.elementwise.casting import widened
from sdgraph.ops.elementwise.trigonometry import cos, sin
from sdgraph.ops.layout.joining import concat, stack
from sdgraph.ops.layout.slicing import slice_axis
from sdgraph.ops.layout.views import broadcast_to, expand_dims, reshape
from sdgraph.ops.reductions.basic import sum
from sdgraph.ops.reductions.statistics import norm_scale, unscaled_norm

__all__ = ["cosine_similarity", "normalize", "rotary_embedding"]


@builder
def normalize(x: Operand, p: float = 2.0, axis: Axes = -1, eps: float = 1e-12) -> Variable:
    """`x` over its `p`-norm along `axis`, or over `eps` if that is more. Zeros stay zeros."""
    if not (p > 0 and eps >= 0):
        raise ConfigError(f"p must be positive and eps at least 0, got p={p!r} and eps={eps!r}")
    (x,) = promoted(x, floating=True)
    wide = widened(x)
    unit = norm_scale(wide, axis, p)
    scaled = wide / unit
    return cast(scaled / maximum(unscaled_norm(scaled, axis, True, p), eps / unit), x.dtype)


@builder
def cosine_similarity(x1: Operand, x2: Operand, axis: int = -1, eps: float = 1e-8) -> Variable:
    """The cosine of the angle between the vectors along `axis`. The inputs broadcast."""
    x1, x2 = promoted(x1, x2, floating=True)
    shape = broadcast_shapes(x1.shape, x2.shape)
    a, b = (normalize(broadcast_to(widened(x), shape), 2, axis, eps) for x in (x1, x2))
    return cast(sum(a * b, axis), x1.dtype)


@builder
def rotary_embedding(
    x: Operand,
    positions: Operand | None = None,
    *,
    base: float = 10000.0,
    interleaved: bool = False,
    width: int | None = None,
) -> Variable:
    """Turn pair `i` of each vector of `(..., time, features)` by `position / base ** (2i / width)`.

    Args:
        positions: by default 0, 1, 2... along the time axis. They broadcast to `x.shape[:-1]`, so
            for `(batch, heads, time, features)` each sample's own are `(batch, 1, time)`.
        interleaved: pair features `2i` and `2i + 1`, and not `i` and `i + width / 2`.
        width: turn only this many features, from the first. By default, all.
    """
    (x,) = promoted(x, floating=True)
    if x.ndim < 2 or not isinstance(features := x.shape[-1], int):
        raise ShapeError(f"x must be (..., time, features), with static features, got {x.shape}")
    width = features if width is None else width
    if width % 2 or not 0 < width <= features:
        raise ShapeError(f"the width to turn must be even and from 2 to {features}, got {width}")
    if not base > 0:
        raise ConfigError(f"base must be positive, got {base!r}")
    wide, half = widened(x), width // 2
    steps = iota(x.graph, x.shape[-2]) if positions is None else as_variables(wide, positions)[1]
    require_shape(broadcast_shapes(x.shape[:-1], steps.shape), x.shape[:-1], "x by the positions")
    angles = expand_dims(cast(steps, wide.dtype), -1) * float(base) ** (-np.arange(half) / half)

    step, offset = (2, 1) if interleaved else (1, half)
    a, b = (slice_axis(wide, x.ndim - 1, start, half, step) for start in (0, offset))
    cosine, sine = cos(angles), sin(angles)
    turned = stack([a * cosine - b * sine, a * sine + b * cosine], axis=-1 if interleaved else -2)
    y = cast(reshape(turned, (*x.shape[:-1], width)), x.dtype)
    return y if width == features else concat([y, x[..., width:]], axis=-1)
