"""Where new nodes go.

Nodes normally go on the graph's own tape. A composite's expansion, a subgraph and the compiler's
passes record on tapes of their own, which the graph never sees. Which tape is current is kept for
each thread, so compiling in one thread does not disturb building in another.
"""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from sdgraph.graph.variable import Node, Phase, Variable

if TYPE_CHECKING:
    from sdgraph.graph.graph import Graph


@dataclass(eq=False)
class Tape:
    """Nodes in order of creation. They may use the variables of the tapes above."""

    graph: Graph
    parent: Tape | None = None
    nodes: dict[Node, None] = field(default_factory=dict)
    #: The nodes that a repeated request returns again: literals, and those of gradients.
    shared: dict[Hashable, Node] = field(default_factory=dict)
    #: Whether these are the nodes of a loop whose steps draw different random numbers.
    redraws: bool = False

    def sees(self, variable: Variable) -> bool:
        """Whether a node on this tape may take `variable` as an input."""
        tape: Tape | None = self
        while tape is not None and tape is not variable.tape:
            tape = tape.parent
        return tape is not None


class Recording(NamedTuple):
    """How nodes are being added to a graph.

    Attributes:
        draw_stream: gives the next random stream's number.
        expanding: the node whose expansion or gradient these are, if any.
        repeatable: whether the running code may be run again, and so must create no leaves.
        throwaway: whether the graph will never refer to these nodes.
        loop_indices: the iteration numbers of the loops that these nodes are inside.
        arguments: those of the custom op's method that is running. `sd.grad` looks no further.
    """

    tape: Tape
    draw_stream: Callable[[], int]
    phase: Phase = "forward"
    expanding: Node | None = None
    repeatable: bool = False
    throwaway: bool = False
    loop_indices: tuple[Variable, ...] = ()
    arguments: frozenset[Variable] = frozenset()


_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def recording_of(graph: Graph) -> Recording:
    """How this thread adds nodes to `graph` now."""
    current = _current.get()
    if current is not None and current.tape.graph is graph:
        return current
    return Recording(graph.tape, graph.next_stream)


def graph_being_built() -> Graph | None:
    """The graph whose composite, subgraph or gradient this thread is building, if any."""
    current = _current.get()
    return None if current is None else current.tape.graph


@contextmanager
def recording(graph: Graph, **changes: Any) -> Iterator[Tape]:
    """Add nodes to `graph` with some fields of the `Recording` changed."""
    changed = recording_of(graph)._replace(**changes)
    token = _current.set(changed)
    try:
        yield changed.tape
    finally:
        _current.reset(token)


def new_tape(graph: Graph) -> Tape:
    """An empty tape below the current one."""
    return Tape(graph, recording_of(graph).tape)


def top_level(graph: Graph) -> AbstractContextManager[Tape]:
    """A context in which nodes go on the graph's own tape, whatever is being built."""
    return recording(graph, **Recording(graph.tape, graph.next_stream)._asdict())


def derived_streams(stream: int | None) -> Callable[[], int]:
    """The streams of a node's pieces. They are the same each time that it is expanded."""
    digests = (hashlib.sha256(f"{stream}/{n}".encode()).digest() for n in itertools.count())
    return lambda: int.from_bytes(next(digests)[:8], "little") >> 1
