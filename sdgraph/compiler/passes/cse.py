"""Common subexpression elimination: merges nodes that apply equal ops to the same inputs."""

from collections.abc import Hashable

from sdgraph.compiler.program import Program, rewrite
from sdgraph.graph.op import Variables
from sdgraph.graph.variable import Node


def cse(program: Program) -> Program:
    """The first of equal nodes is kept, so a gradient reuses what the forward pass computed."""
    first: dict[Hashable, Node] = {}

    def rule(node: Node, inputs: Variables) -> Variables | None:
        earlier = first.setdefault((node.op.key(), node.stream, *map(id, inputs)), node)
        return None if earlier is node else earlier.outputs

    return rewrite(program, rule)
