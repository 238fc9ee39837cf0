"""The dense layer and the embedding look-up."""

from dataclasses import dataclass

from sdgraph.base.shapes import require_at_least, require_rank
from sdgraph.graph.config import Config
from sdgraph.graph.op import Op, Variables, builtin_op
from sdgraph.graph.operands import as_variable, graph_of
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.checks import checked_positions
from sdgraph.ops.elementwise.casting import stop_gradient
from sdgraph.ops.elementwise.comparison import where
from sdgraph.ops.indexing.gather_scatter import GatherRows
from sdgraph.ops.layout.views import expand_dims, expect_shape, reshape
from sdgraph.ops.products import matmul

__all__ = ["embedding", "linear"]


@builder
def linear(x: Operand, weight: Operand, bias: "Operand | None" = None) -> Variable:
    """`x @ weight + bias`. The weight is `(inputs, outputs)`, the transpose of PyTorch's."""
    graph = graph_of(x, weight, bias)
    weight = as_variable(weight, graph)
    require_rank(weight.shape, 2, "the weight")
    product = matmul(x, weight)
    if bias is None:
        return product
    return product + expect_shape(as_variable(bias, graph), weight.shape[1:], "the bias")


@dataclass(frozen=True)
class EmbeddingConfig(Config):
    padding_idx: int | None = None


@builtin_op("embedding")
class Embedding(Op):
    config: EmbeddingConfig

    def expand(self, indices: Variable, weight: Variable) -> Variables:
        require_rank(weight.shape, 2, "the weight")
        (count, width), padding = weight.shape, self.config.padding_idx
        positions = checked_positions(indices, count, self.name)
        rows = GatherRows().single(expand_dims(weight, 0), reshape(positions, (1, indices.size)))
        rows = reshape(rows, (*indices.shape, width))
        if padding is None:
            return [rows]
        require_at_least(count, max(padding + 1, -padding), f"padding_idx={padding} must be a row")
        padded = positions == (padding if padding >= 0 else count + padding)
        return [where(expand_dims(padded, -1), stop_gradient(rows), rows)]


@builder
def embedding(indices: Operand, weight: Operand, *, padding_idx: int | None = None) -> Variable:
    """The rows of `weight` at `indices`. The row `padding_idx` gets no gradient.

    A negative index counts from the end. One that is out of range fails the run.
    """
    return Embedding(padding_idx=padding_idx).single(indices, weight)
