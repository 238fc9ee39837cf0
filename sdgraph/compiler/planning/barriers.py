"""Places barriers, from the hazards between dispatches.

Each dispatch goes in the earliest stage that follows all those it conflicts with. So every stage
conflicts with the one before it, and no barrier can be left out. Buffers are assigned first, so
running early never costs memory.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import networkx

from sdgraph.compiler.plan import Barrier, Buffer, Dispatch, Hazard, Loop, Step


def hazard_graph(dispatches: Sequence[Dispatch | Loop]) -> networkx.DiGraph[int]:
    """An edge, with its `conflicts`, from each dispatch's position to those that must follow it."""
    graph: networkx.DiGraph[int] = networkx.DiGraph()
    writers: defaultdict[Buffer, list[int]] = defaultdict(list)
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)

    def conflict(earlier: list[int], position: int, buffer: Buffer, hazard: Hazard) -> None:
        for other in earlier:
            graph.add_edge(other, position)
            graph.edges[other, position].setdefault("conflicts", []).append((buffer, hazard))

    for position, dispatch in enumerate(dispatches):
        graph.add_node(position)
        for buffer in dict.fromkeys(dispatch.needs):
            conflict(writers[buffer], position, buffer, "read-after-write")
            readers[buffer].append(position)
        for buffer in dict.fromkeys(dispatch.writes):
            conflict(readers[buffer], position, buffer, "write-after-read")
            if buffer.role != "status":
                conflict(writers.pop(buffer, []), position, buffer, "write-after-write")
                del readers[buffer]
            writers[buffer].append(position)
    return graph


def place_barriers(dispatches: Sequence[Dispatch | Loop]) -> list[Step]:
    """The dispatches in stages, with a barrier between each stage and the next."""
    graph = hazard_graph(dispatches)
    steps: list[Step] = []
    for stage in map(sorted, networkx.topological_generations(graph)):
        conflicts = [c for edge in graph.in_edges(stage) for c in graph.edges[edge]["conflicts"]]
        if conflicts:
            buffers, hazards = zip(*conflicts, strict=True)
            steps.append(Barrier(tuple(dict.fromkeys(buffers)), tuple(sorted(set(hazards)))))
        steps += [dispatches[position] for position in stage]
    return steps
