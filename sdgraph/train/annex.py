"""A trainer's own part of a graph. It has its own scope, and `sd.save` leaves all of it out."""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from sdgraph.base.dtypes import as_dtype
from sdgraph.base.errors import GraphError
from sdgraph.base.shapes import Shape, static
from sdgraph.graph.building import transaction
from sdgraph.graph.cell import Cell
from sdgraph.graph.graph import Graph
from sdgraph.graph.tape import top_level
from sdgraph.graph.variable import Variable


class Annex:
    """Adds private nodes and states to a graph.

    Attributes:
        states: those that checkpoints hold, by their names within the scope.
    """

    def __init__(self, graph: Graph, scope: str | None = None) -> None:
        """With a `scope`, it takes over the states that a checkpoint has there."""
        self.graph = graph
        self.states: dict[str, Variable] = {}
        taken = {leaf.name.partition("/")[0] for leaf in graph.leaves}
        names = (f"trainer_{n}" if n > 1 else "trainer" for n in itertools.count(1))
        self.scope = scope or next(name for name in names if name not in taken)
        self._owned: weakref.WeakValueDictionary[str, Variable] = weakref.WeakValueDictionary()
        weakref.finalize(self, _release, self._owned).atexit = False

    @contextmanager
    def building(self) -> Iterator[None]:
        """A block whose additions to the graph are private, and are undone if it raises."""
        graph, tape = self.graph, self.graph.tape
        with graph._lock.held():  # no saver may see them before they are marked
            leaves, nodes, shared = len(graph.leaves), len(tape.nodes), len(tape.shared)
            with transaction("Trainer"), top_level(graph), graph.names.scope(self.scope + "/"):
                yield
            private = graph.attachments.setdefault("private", set())
            private.update(graph.leaves[leaves:])
            for node in itertools.islice(reversed(tape.nodes), len(tape.nodes) - nodes):
                private.update(node.outputs)
            while len(tape.shared) > shared:  # or a later sd.grad would return private variables
                tape.shared.popitem()

    def state(self, name: str, shape: Shape, dtype: DTypeLike, value: float = 0) -> Variable:
        """A state that checkpoints hold. `reset_parameters` leaves it alone."""
        self.states[name] = self.scratch(name, shape, dtype, value)
        return self.states[name]

    def scratch(self, name: str, shape: Shape, dtype: DTypeLike, value: float = 0) -> Variable:
        """A state whose value matters only within a step."""
        graph, full_name = self.graph, f"{self.scope}/{name}"
        if full_name in graph and name not in self._owned:
            state = graph[full_name]
            if (state.kind, state.shape, state.dtype) != ("state", shape, as_dtype(dtype)):
                raise GraphError(f"the trainer needs a state of shape {shape} in place of {state}")
        else:
            state = graph.state(name, shape, dtype, value=value)
        self._owned[name] = state
        return state


def _release(states: Mapping[str, Variable]) -> None:
    """A graph keeps its leaves for ever, so free the memory of those whose trainer is gone."""
    for state in states.values():
        state.cell = Cell(np.broadcast_to(np.zeros((), state.dtype), static(state.shape)))
