"""Mixed precision, as a copy of the loss's nodes in which activations are stored as float16.

Parameters stay float32 and are read as they are. So there is no second copy of them, and their
gradients never pass through float16. A node whose float inputs are all float16 runs in float16. Any
other runs in float32 and rounds its result. Reading float16 as float32 costs no dispatch.

Some values are never rounded: the last matrix product or convolution and all that follows it, such
as the loss; and the results of ops that can outgrow float16 or that the library cannot see into,
with all that is made of them up to the next product.
"""

import numpy as np

from sdgraph.base.dtypes import float16, float32
from sdgraph.graph.inference import expand_node
from sdgraph.graph.kinds import EpilogueOp, InlineOp
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import cast, literal_of
from sdgraph.graph.subgraph import Subgraph
from sdgraph.graph.tape import new_tape, recording
from sdgraph.graph.variable import Node, Variable
from sdgraph.graph.walk import needed_nodes

#: The ops whose results or derivatives leave float16's range for ordinary inputs.
WIDE_RANGE = frozenset(
    {"exp", "exp2", "expm1", "sinh", "cosh", "tan", "log", "log1p", "log2", "log10"}
    | {"power", "integer_power", "square", "sqrt", "rsqrt", "reciprocal"}
    | {"sum", "vector_norm", "prod", "running_sum", "running_product"}
)


class HalfPrecision:
    """Maps variables to their mixed-precision copies, which have the same dtypes."""

    def __init__(self, loss: Variable) -> None:
        self._opening = _Opening({node for node in needed_nodes([loss]) if _is_layer(node)})
        self._rounding = _Rounding(_nodes_to_round(needed_nodes([self._opening(loss)])))

    def __call__(self, variable: Variable) -> Variable:
        """The copy of the loss, or of a metric, which shares the loss's nodes."""
        return self._rounding(self._opening(variable))


class _Rewriting:
    """Changes the `chosen` nodes, and copies what depends on them, state updates included."""

    def __init__(self, chosen: set[Node]) -> None:
        self._chosen = chosen
        self._copies: dict[Variable, Variable] = {}
        self._restored: dict[Variable, Variable] = {}
        self._copied_updates: set[int] = set()

    def __call__(self, variable: Variable) -> Variable:
        graph = variable.graph
        for node in needed_nodes([variable]):
            affected = node in self._chosen or any(x in self._copies for x in node.inputs)
            if affected and node.outputs[0] not in self._copies:
                outputs = self._change(node) if node in self._chosen else self._copy(node)
                self._copies.update(zip(node.outputs, outputs, strict=True))
        for number, (state, value, trigger) in enumerate(graph.updates):
            if trigger in self._copies and number not in self._copied_updates:
                self._copied_updates.add(number)
                graph.add_update(state, self(value), self._copies[trigger])
        return self._as_declared(variable)

    def _change(self, node: Node) -> Variables:
        raise NotImplementedError

    def _copy(self, node: Node) -> Variables:
        inputs = [self._as_declared(x) for x in node.inputs]
        return node.outputs[0].graph.add_node(node.op, inputs, like=node).outputs

    def _as_declared(self, x: Variable) -> Variable:
        if x not in self._restored:
            self._restored[x] = cast(self._copies.get(x, x), x.dtype)
        return self._restored[x]


class _Opening(_Rewriting):
    def _change(self, node: Node) -> Variables:
        return expand_node(node, [self._as_declared(x) for x in node.inputs])


class _Rounding(_Rewriting):
    def _change(self, node: Node) -> Variables:
        inputs = [self._copies.get(x, x) for x in node.inputs]
        if _is_opaque(node) or any(x.dtype == float32 for x in inputs):
            outputs = self._copy(node)
        else:
            outputs = node.outputs[0].graph.add_node(node.op, inputs, like=node).outputs
        pairs = zip(node.outputs, outputs, strict=True)
        return [cast(new, float16) if old.dtype == float32 else new for old, new in pairs]


def _is_layer(node: Node) -> bool:
    """Whether it is a composite with weights of its own, whose inner values can be rounded too."""
    plain = not (node.op.has_kernel(node.inputs) or node.op.defines("gradient") or _is_opaque(node))
    return plain and any(x.kind == "parameter" for x in node.inputs) and _has_product(node)


def _nodes_to_round(nodes: list[Node]) -> set[Node]:
    """The nodes from the first product up to the last whose results are safe in float16."""
    products = {node for node in nodes if _has_product(node)}
    rounded: set[Node] = set()
    activations: set[Variable] = set()
    wide: set[Variable] = set()
    for node in needed_nodes(x for product in products for x in product.inputs):
        results = [y for y in node.outputs if y.dtype == float32]
        active = node in products or not activations.isdisjoint(node.inputs)
        if active:
            activations.update(results)
        if node not in products and (
            any(x in wide or _overflows(x) for x in node.inputs)
            or (active and (_is_opaque(node) or node.op.name in WIDE_RANGE))
            or (node.op.name == "divide" and node.inputs[1] in activations)
        ):
            wide.update(results)
        elif active and results:
            rounded.add(node)
    return rounded


def _has_product(node: Node) -> bool:
    """Whether it is a matrix product or a convolution, or a composite with one inside."""
    if isinstance(node.op, EpilogueOp | InlineOp) or not node.op.defines("expand"):
        return isinstance(node.op, EpilogueOp)
    graph = node.outputs[0].graph
    with recording(graph, tape=new_tape(graph)):
        pieces = needed_nodes(expand_node(node, node.inputs), set(node.inputs))
        return any(map(_has_product, pieces))


def _is_opaque(node: Node) -> bool:
    """Whether its op was written, or its subgraph traced, for the dtypes that it has now."""
    fields = node.op.config.fields().values()
    return not node.op.takes_any_float or any(isinstance(x, Subgraph) for x in fields)


def _overflows(x: Variable) -> bool:
    """Whether it holds a finite number that float16 cannot, as a mask of -1e9 does."""
    known = x.cell.read() if x.cell is not None and x.kind == "constant" else literal_of(x)
    if known is None or x.dtype != float32:
        return False
    sizes = np.abs(np.asarray(known, float32))
    return bool(((sizes > np.finfo(float16).max) & np.isfinite(sizes)).any())
