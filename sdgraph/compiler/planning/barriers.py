"""Places barriers, from the hazards between steps.

Each step goes in the earliest stage that follows all those it conflicts with. So every stage
conflicts with the one before it, and no barrier can be left out. Buffers are assigned first, so
running early never costs memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import networkx

from sdgraph.compiler.plan import Hazard
from sdgraph.compiler.recipe import BarrierRecipe


class Access(NamedTuple):
    """The numbers of the buffers that a step only reads, and of those that it writes."""

    needs: list[int]
    writes: list[int]


def hazard_graph(steps: Sequence[Access], status: int) -> networkx.DiGraph[int]:
    """An edge, with its `conflicts`, from each step's position to those that must follow it."""
    graph: networkx.DiGraph[int] = networkx.DiGraph()
    writers: defaultdict[int, list[int]] = defaultdict(list)
    readers: defaultdict[int, list[int]] = defaultdict(list)

    def conflict(earlier: list[int], position: int, buffer: int, hazard: Hazard) -> None:
        for other in earlier:
            graph.add_edge(other, position)
            graph.edges[other, position].setdefault("conflicts", []).append((buffer, hazard))

    for position, step in enumerate(steps):
        graph.add_node(position)
        for buffer in dict.fromkeys(step.needs):
            conflict(writers[buffer], position, buffer, "read-after-write")
            readers[buffer].append(position)
        for buffer in dict.fromkeys(step.writes):
            conflict(readers[buffer], position, buffer, "write-after-read")
            if buffer != status:
                conflict(writers.pop(buffer, []), position, buffer, "write-after-write")
                del readers[buffer]
            writers[buffer].append(position)
    return graph


def place_barriers(steps: Sequence[Access], status: int) -> list[int | BarrierRecipe]:
    """The steps' positions in stages, with a barrier between each stage and the next."""
    graph = hazard_graph(steps, status)
    order: list[int | BarrierRecipe] = []
    for stage in map(sorted, networkx.topological_generations(graph)):
        conflicts = [c for edge in graph.in_edges(stage) for c in graph.edges[edge]["conflicts"]]
        if conflicts:
            buffers, hazards = map(dict.fromkeys, zip(*conflicts, strict=True))
            order.append(BarrierRecipe(kind="barrier", buffers=[*buffers], hazards=sorted(hazards)))
        order += stage
    return order
