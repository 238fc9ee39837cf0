"""The roles of a weight's axes, such as `("in", "out")` for a dense layer's matrix.

A shape cannot tell a square dense matrix from a square embedding table, so the layer or importer
that makes a weight records its roles. A parameter made by `g.parameter` has none.
"""

from typing import TypeAlias

from sdgraph.base.errors import FormatError
from sdgraph.graph.graph import Graph

Roles: TypeAlias = tuple[str, ...]

#: Every role, in the order in which PyTorch and ONNX lay such axes out. A transposed convolution
#: has `"group_out"`, the outputs of one group, and a depthwise one `"channel"` and `"multiplier"`.
ROLES = ("out", "in", "group_out", "channel", "multiplier", "kernel", "row", "feature")

DENSE: Roles = ("in", "out")
TABLE: Roles = ("row", "feature")


def convolution(rank: int, *, transposed: bool = False, depthwise: bool = False) -> Roles:
    """The roles that `sd.nn`'s convolutions with `rank` spatial axes give to their weights."""
    channels = ("group_out", "in") if transposed else DENSE
    return ("kernel",) * rank + (("channel", "multiplier") if depthwise else channels)


def of_graph(graph: Graph) -> dict[str, Roles]:
    """The roles of the weights that have any, by name."""
    return {leaf.name: leaf._axis_roles for leaf in graph.leaves if leaf._axis_roles}


def restore(graph: Graph, saved: object) -> None:
    """The inverse of `of_graph`, for JSON data. Roles that a later version adds are left out."""
    if not isinstance(saved, dict):
        raise FormatError(f"'axis_roles' must be an object, got {saved!r:.80}")
    for name, roles in saved.items():
        if name not in graph or not isinstance(roles, list) or len(roles) != graph[name].ndim:
            raise FormatError(f"the axis roles of {name!r:.80} fit no variable")
        if all(role in ROLES for role in roles):
            graph[name]._axis_roles = tuple(roles)
