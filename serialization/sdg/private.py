"""What a trainer has added to a graph. It belongs in a checkpoint, and in no other file.

The trainer lists those variables in `graph.attachments["private"]`. One of them is saved all the
same if the user's own part of the graph has come to need it.
"""

from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable


def private_variables(graph: Graph) -> set[Variable]:
    """The graph's own set of private variables."""
    private: set[Variable] = graph.attachments.setdefault("private", set())
    return private


def left_out(graph: Graph) -> set[Variable]:
    """The private variables that nothing else needs. A node's outputs are all in it, or none."""
    omitted = set(private_variables(graph))
    if not omitted:
        return omitted
    variables = [*graph.leaves, *(output for node in graph.nodes for output in node.outputs)]
    pending = [x for x in variables if x not in omitted]
    pending += graph.outputs
    seen: set[Variable] = set()
    while pending:
        while pending:
            variable = pending.pop()
            if variable not in seen:
                seen.add(variable)
                if variable.node is not None:
                    pending += [*variable.node.inputs, *variable.node.outputs]
        pending = [
            value
            for state, value, trigger in graph.updates
            if state in seen and trigger in seen and value not in seen
        ]
    return omitted - seen
