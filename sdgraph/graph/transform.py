"""The one function that copies graphs. Substitution, mixed precision and each pass are its rules.

Nothing is changed in place: a rule builds its replacements on the current tape.
"""

import operator
from collections.abc import Callable, Iterable, Sequence

from sdgraph.graph.graph import Graph, StateUpdate
from sdgraph.graph.op import Op, Variables
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Node, Variable
from sdgraph.graph.walk import needed_nodes

#: Takes a node and the replacements of its inputs. Gives those of its outputs, or None to `keep`
#: the node. A replacement may be of another shape or dtype, if the rule then handles its readers.
Rule = Callable[[Node, Variables], Variables | None]


def copy_node(
    node: Node, inputs: Variables, op: Op | None = None, graph: Graph | None = None
) -> Variables:
    """The rule that copies every node, perhaps with another op or into another graph.

    The copy has the node's random stream, so it draws the same numbers. It is not expanded, so a
    custom gradient still holds. It is shared if the node was.
    """
    first = node.outputs[0]
    shared = first.tape.nodes.get(node) is not None
    return (graph or first.graph).add_node(op or node.op, inputs, like=node, shared=shared).outputs


def keep(node: Node, inputs: Variables) -> Variables:
    """The rule that copies only the nodes whose inputs have changed."""
    return copy_node(node, inputs) if has_new_inputs(node, inputs) else node.outputs


def has_new_inputs(node: Node, inputs: Variables) -> bool:
    """Whether any of `inputs` is another variable than the node has."""
    return any(map(operator.is_not, inputs, node.inputs))


def transform(
    outputs: Variables,
    rule: Rule = keep,
    replaced: dict[Variable, Variable] | None = None,
    *,
    updates: bool = True,
    nodes: Sequence[Node] | None = None,
) -> list[Variable]:
    """Apply `rule` to each node that `outputs` need, inputs first, and give their replacements.

    A subgraph reads only the inputs of the node that holds it, so replacements reach it like any
    other op. To change the nodes inside too, a rule calls `Subgraph.transformed`.

    Args:
        replaced: the replacements that are known, at which the walk stops. The others are added to
            it, so a later call with the same dict shares this one's work.
        updates: whether a replaced node takes its state updates along, as a copy of a batch norm
            must. The update of a state that is itself replaced is dropped.
        nodes: the nodes to visit, in order, if the caller has them.
    """
    replaced = {} if replaced is None else replaced
    nodes = needed_nodes(outputs, replaced) if nodes is None else nodes
    triggered: list[StateUpdate] = []
    while updates and nodes:  # the new value of a state may need further nodes, and their updates
        visited = set(nodes)
        found = [update for update in updates_for(nodes) if update.trigger.node in visited]
        if len(found) == len(triggered):
            break
        triggered = found
        nodes = needed_nodes([*outputs, *(update.value for update in found)], replaced)

    for node in nodes:
        if node.outputs[0] not in replaced or not all(y in replaced for y in node.outputs):
            inputs = [replaced.get(x, x) for x in node.inputs]
            results = rule(node, inputs) or keep(node, inputs)
            for old, new in zip(node.outputs, results, strict=True):
                replaced.setdefault(old, new)

    for state, value, trigger in triggered:
        if replaced.get(trigger, trigger) is not trigger and state not in replaced:
            new_value = cast(replaced.get(value, value), state.dtype)
            state.graph.add_update(state, new_value, replaced[trigger])
    return [replaced.get(output, output) for output in outputs]


def updates_for(nodes: Iterable[Node], graph: Graph | None = None) -> list[StateUpdate]:
    """The state updates of the graph, then those of the overlays that `nodes` are on."""
    tapes = dict.fromkeys(node.outputs[0].tape for node in nodes)
    graph = graph or next(iter(tapes)).graph
    return [*graph.updates, *(update for tape in tapes for update in tape.updates)]
