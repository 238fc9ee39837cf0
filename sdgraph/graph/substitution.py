"""Copies of a computation on other inputs: the one way to change a graph, which only grows."""

from collections.abc import Mapping
from typing import Any

from sdgraph.base import dims
from sdgraph.base.dims import Dim, Size, Symbol
from sdgraph.base.errors import DTypeError, GraphError, ShapeError
from sdgraph.graph.building import builder
from sdgraph.graph.operands import as_variables, graph_of
from sdgraph.graph.variable import Node, Operand, Variable
from sdgraph.graph.walk import Structure, copy_nodes, needed_nodes, require_own_uses


@builder
def substitute(outputs: Any, replacements: Mapping[Variable, Operand]) -> Any:
    """A copy of the computation of `outputs`, with some variables replaced.

    The copy shares everything that does not depend on them, parameters and random draws included.
    A symbolic size of a replaced variable becomes the replacement's size along that axis.

    Args:
        outputs: a variable, or a list or dict of them. The result has its form.
        replacements: for each old variable, a new one of the same dtype and rank.
    """
    structure = Structure(outputs, "outputs")
    old = Structure(list(replacements), "the keys of replacements").variables
    graph = graph_of(*structure.variables, *old)
    mapping = {x: as_variables(x, replacements[x])[1] for x in old}
    sizes = _changed_sizes(mapping)

    nodes = needed_nodes(structure.variables, mapping)
    require_own_uses(old, nodes)
    reached = {*structure.variables, *(x for node in nodes for x in node.inputs)}
    if unused := [x.name for x in old if x not in reached]:
        raise GraphError(f"the outputs do not depend on {', '.join(map(repr, unused))}")
    triggers = set(nodes)
    updates = [update for update in graph.updates if update.trigger.node in triggers]
    wanted = [*structure.variables, *(update.value for update in updates)]

    def change(dim: Dim) -> Size:
        return dims.substitute(dim, sizes)

    for node in needed_nodes(wanted, mapping):
        resized = any(change(dim) != dim for dim in node.op.config.dims())
        if resized or any(x in mapping for x in node.inputs):
            _require_fixed_sizes_kept(node, mapping)
            copy_nodes([node], mapping, change)
    for state, value, trigger in updates:
        if trigger in mapping and state not in mapping:
            graph.add_update(state, mapping.get(value, value), mapping[trigger])
    return structure.pack([mapping.get(output, output) for output in structure.variables])


def _changed_sizes(mapping: Mapping[Variable, Variable]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for old, new in mapping.items():
        if old.dtype != new.dtype:
            raise DTypeError(f"{new} cannot replace {old}: the dtypes differ; use astype")
        if old.ndim != new.ndim:
            raise ShapeError(f"{new} cannot replace {old}: the numbers of axes differ")
        for before, after in zip(old.shape, new.shape, strict=True):
            if isinstance(before, Dim) and isinstance(before.atom, Symbol):
                sizes.setdefault(before.atom.name, after)
    for old, new in mapping.items():
        for before, after in zip(old.shape, new.shape, strict=True):
            if isinstance(before, Dim) and dims.substitute(before, sizes) != after:
                raise ShapeError(f"{new} cannot replace {old}: {before} would not be {after}")
    return sizes


def _require_fixed_sizes_kept(node: Node, mapping: Mapping[Variable, Variable]) -> None:
    """A slice or a reshape has worked static sizes into its config, where they cannot be found."""
    for x in node.inputs if node.op.config.holds_sizes() else ():
        pairs = zip(x.shape, mapping.get(x, x).shape, strict=False)
        if any(isinstance(before, int) and before != after for before, after in pairs):
            raise ShapeError(
                f"{node.origin} was built for the fixed shape {x.shape}, but would get "
                f"{mapping[x].shape}; declare the size that changes as symbolic"
            )
