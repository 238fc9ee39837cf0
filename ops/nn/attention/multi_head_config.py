"""The settings of multi-head attention, and the layout of its weights."""

import math
from dataclasses import dataclass
from itertools import permutations
from typing import Any, Literal, TypedDict

import numpy as np

from sdgraph.base.shapes import require_shape
from sdgraph.graph.config import Config
from sdgraph.graph.transactions import transaction
from sdgraph.graph.variable import Variable
from sdgraph.ops.layout.views import expect_shape
from sdgraph.ops.nn.argument_checks import require_rate

_LAYOUTS = {"".join(order) + "V" for axes in ("BT", "BMT") for order in permutations(axes)}


class AttentionKeywords(TypedDict, total=False):
    """The fields of `AttentionConfig` as keywords."""

    num_heads: int
    q_size: int
    k_size: int
    v_size: int
    q_proj_size: int
    k_proj_size: int
    v_proj_size: int
    o_proj_size: int
    scale: float | None
    biases: bool
    query_map: Literal["all_to_one", "one_to_one"]
    attention_dropout: float
    post_dropout: float
    layout: str | None
    max_q_length: int | None
    max_kv_length: int | None
    max_batch_size: int | None
    max_beam_size: int | None


@dataclass(frozen=True)
class AttentionConfig(Config):
    """The settings of `multi_head_attention`.

    Attributes:
        q_size, k_size, v_size: the widths of the inputs. Every head sees the whole vector.
        q_proj_size, k_proj_size, v_proj_size: the widths of each head's projections. With 0 a head
            takes the vector as it is.
        o_proj_size: the width of the output. With 0 the heads are joined end to end.
        scale: multiplies the scores. None is one over the root of a head's query width.
        biases: whether each projection has a bias.
        query_map: with `"all_to_one"`, the keys and values have one beam, which serves all the
            query's. With `"one_to_one"` they have as many.
        attention_dropout, post_dropout: the rates on the probabilities, and on the output before
            the residuals are added.
        layout: the order of the axes: B (batch), M (beam, if any), T (time), and last V (vector).
            None is `"BTV"` or `"BMTV"`, by the rank.
        max_q_length, max_kv_length, max_batch_size, max_beam_size: larger inputs are refused.
    """

    num_heads: int
    q_size: int
    k_size: int
    v_size: int
    q_proj_size: int = 0
    k_proj_size: int = 0
    v_proj_size: int = 0
    o_proj_size: int = 0
    scale: float | None = None
    biases: bool = False
    query_map: Literal["all_to_one", "one_to_one"] = "all_to_one"
    attention_dropout: float = 0.0
    post_dropout: float = 0.0
    layout: str | None = None
    max_q_length: int | None = None
    max_kv_length: int | None = None
    max_batch_size: int | None = None
    max_beam_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.fields().items():
            if name.endswith("proj_size"):
                self.require(name, value >= 0, "at least 0")
            elif name.startswith("max_"):
                self.require(name, value is None or value >= 1, "at least 1, or None")
            elif name.endswith(("size", "heads")):
                self.require(name, value >= 1, "at least 1")
            elif name.endswith("dropout"):
                require_rate(self, name)
        q, k = (f"{x}_proj_size" if getattr(self, f"{x}_proj_size") else f"{x}_size" for x in "qk")
        width = getattr(self, q)
        self.require(k, getattr(self, k) == width, f"the queries' width, {q}={width}")
        self.require("scale", 0 <= (self.scale or 0) < math.inf, "finite and at least 0, or None")
        self.require(
            "layout",
            self.layout is None or self.layout in _LAYOUTS,
            "B, T and perhaps M in any order, and then V",
        )

    @property
    def output_size(self) -> int:
        """The width of the output."""
        return self.o_proj_size or self.num_heads * (self.v_proj_size or self.v_size)

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each weight that is in use, in the order of the flat form."""
        heads = self.num_heads
        sizes = {
            "q": (self.q_proj_size, self.q_size),
            "k": (self.k_proj_size, self.k_size),
            "v": (self.v_proj_size, self.v_size),
            "o": (self.o_proj_size, self.v_proj_size or self.v_size),
        }
        used = {x: pair for x, pair in sizes.items() if pair[0]}
        matrices: dict[str, tuple[int, ...]]
        matrices = {f"w{x}": (heads, *pair) for x, pair in used.items()}
        biases = {f"b{x}": (size,) if x == "o" else (heads, size) for x, (size, _) in used.items()}
        return {**matrices, **biases} if self.biases else matrices

    @property
    def weight_count(self) -> int:
        """The elements of all the weights together."""
        return sum(map(math.prod, self.weight_shapes().values()))

    def split_weights(self, flat: Any) -> dict[str, Any]:
        """The weights by name, as views of one flat variable or NumPy array."""
        weights, start = {}, 0
        with transaction("split_weights", [flat]):
            if isinstance(flat, Variable):
                flat = expect_shape(flat, (self.weight_count,), "the flat weights")
            else:
                flat = np.asarray(flat)
                require_shape(flat.shape, (self.weight_count,), "the flat weights")
            for name, shape in self.weight_shapes().items():
                weights[name] = flat[start : start + math.prod(shape)].reshape(shape)
                start += math.prod(shape)
        return weights
