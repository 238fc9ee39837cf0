"""Drops the nodes that nothing needs, and the updates that would change nothing."""

from dataclasses import replace

from sdgraph.compiler.program import Program
from sdgraph.graph.walk import needed_nodes


def prune(program: Program) -> Program:
    """An update in `if_read` stays only if the rest of the program reads its state."""
    changes = {state: new for state, new in program.updates.items() if new is not state}
    certain = [new for state, new in changes.items() if state not in program.if_read]
    results = [*program.outputs, *certain]
    read = {*results, *(x for node in needed_nodes(results) for x in node.inputs)}
    unread = program.if_read - read
    updates = {state: new for state, new in changes.items() if state not in unread}
    needed = set(needed_nodes([*program.outputs, *updates.values()]))
    nodes = [node for node in program.nodes if node in needed]
    return replace(program, nodes=nodes, updates=updates, if_read=frozenset())
