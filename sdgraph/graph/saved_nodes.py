"""Adds a saved node again. Its op is only looked up by name, and its types are inferred afresh."""

from typing import Any

from sdgraph.base.errors import ConfigError
from sdgraph.graph.graph import Graph
from sdgraph.graph.op import OPS, Variables
from sdgraph.graph.tape import expanding
from sdgraph.graph.variable import Node, Phase


def restore_node(
    graph: Graph,
    name: str,
    properties: Any,
    inputs: Variables,
    phase: Phase,
    stream: int | None,
    shared: bool,
) -> Node:
    """Add the op `name` to the current tape, with the phase and the random stream that it had."""
    cls = OPS[name]
    op = cls(cls.config_class.from_properties(properties, graph))

    def draw_stream() -> int:
        if stream is None:
            raise ConfigError(f"{name} is random, but has no stream")
        return stream

    with expanding(graph, draw_stream):
        node = graph.add_node(op, inputs, shared=shared)
    node.phase = phase
    return node
