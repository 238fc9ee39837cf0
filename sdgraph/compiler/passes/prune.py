"""Drops the nodes that nothing needs, and the updates that would change nothing."""

from dataclasses import replace

from sdgraph.compiler.program import Program
from sdgraph.graph.walk import needed_nodes, needed_variables


def prune(program: Program) -> Program:
    """An update in `if_read` stays only if the rest of the program reads its state."""
    changes = {state: new for state, new in program.updates.items() if new is not state}
    certain = [new for state, new in changes.items() if state not in program.if_read]
    unread = program.if_read - needed_variables([*program.outputs, *certain])
    updates = {state: new for state, new in changes.items() if state not in unread}
    needed = set(needed_nodes([*program.outputs, *updates.values()]))
    nodes = [node for node in program.nodes if node in needed]
    return replace(program, nodes=nodes, updates=updates, if_read=frozenset())
