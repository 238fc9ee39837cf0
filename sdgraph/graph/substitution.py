"""Copies of a computation on other inputs: the one way to change a graph, which only grows."""

from collections.abc import Mapping

from sdgraph.base import dims
from sdgraph.base.dims import Dim, Size, Symbol
from sdgraph.base.errors import DTypeError, GraphError, ShapeError
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import as_variables, graph_of
from sdgraph.graph.transactions import builder
from sdgraph.graph.transform import copy_node, has_new_inputs, transform
from sdgraph.graph.variable import Node, Operand, Variable
from sdgraph.graph.walk import Packed, Structure, needed_nodes, require_own_uses


@builder
def substitute(outputs: Packed, replacements: Mapping[Variable, Operand]) -> Packed:
    """A copy of the computation of `outputs`, with some variables replaced.

    The copy shares everything that does not depend on them, parameters and random draws included.
    A symbolic size of a replaced variable becomes the replacement's size along that axis.

    Args:
        outputs: a variable, or a list or dict of them. The result has its form.
        replacements: for each old variable, a new one of the same dtype and rank.
    """
    structure = Structure(outputs, "outputs")
    old = Structure(list(replacements), "the keys of replacements").variables
    graph_of(*structure.variables, *old)
    mapping = {x: as_variables(x, replacements[x])[1] for x in old}
    sizes = _changed_sizes(mapping)

    nodes = needed_nodes(structure.variables, mapping)
    require_own_uses(old, nodes)
    reached = {*structure.variables, *(x for node in nodes for x in node.inputs)}
    if unused := [x.name for x in old if x not in reached]:
        raise GraphError(f"the outputs do not depend on {', '.join(map(repr, unused))}")

    def change(dim: Dim) -> Size:
        return dims.substitute(dim, sizes)

    def rule(node: Node, inputs: Variables) -> Variables | None:
        resized = any(change(dim) != dim for dim in node.op.config.dims())
        if not resized and not has_new_inputs(node, inputs):
            return None
        _require_fixed_sizes_kept(node, inputs)
        return copy_node(node, inputs, node.op.map_dims(change))

    copies: Packed = structure.pack(transform(structure.variables, rule, mapping))
    return copies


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


def _require_fixed_sizes_kept(node: Node, inputs: Variables) -> None:
    """A slice or a reshape has worked static sizes into its config, where they cannot be found."""
    for old, new in zip(node.inputs, inputs, strict=True) if node.op.config.holds_sizes() else ():
        pairs = zip(old.shape, new.shape, strict=False)
        if any(isinstance(before, int) and before != after for before, after in pairs):
            raise ShapeError(
                f"{node.origin} was built for the fixed shape {old.shape}, but would get "
                f"{new.shape}; declare the size that changes as symbolic"
            )
