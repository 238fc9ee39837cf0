"""Finds kernels that differ only in the tensors that they bind, as a deep network's layers do.

Printing shaders is most of planning, and such kernels print once. A `Form` must hold all that
`build_kernel` looks at, so that equal forms give equal text.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sdgraph.compiler.fusion.build_kernel import failure_number
from sdgraph.compiler.fusion.grouping import Group
from sdgraph.graph.kinds import CheckOp, EditOp, PrimitiveOp
from sdgraph.graph.variable import Node, Variable
from sdgraph.graph.walk import needed_nodes
from sdgraph.kernels.codegen.kernel import STATUS, Launch
from sdgraph.kernels.codegen.values import Tensor


class Form(NamedTuple):
    """What a group computes, with numbers for its variables, and the tensors that it may bind."""

    key: Hashable
    tensors: Sequence[Tensor]


def form_of(
    group: Group, tensors: Mapping[Variable, Tensor], stored: Collection[Variable]
) -> Form | None:
    """The group's form, or None for a kernel that depends on more: an edit, or a user's shader."""
    op = group.pieces[0].node.op
    if isinstance(op, EditOp) or not isinstance(op, PrimitiveOp):
        return None
    numbers: dict[object, int] = {}

    def number(item: object) -> int:
        return numbers.setdefault(item, len(numbers))

    def end(x: Variable) -> Hashable:
        tensor = tensors[x]
        layout = (tensor.shape, tensor.format, tensor.guarded, tensor.segments)
        return number(x), x.shape, x.dtype, x in stored, number(tensor), layout

    def step(node: Node) -> Hashable:
        failure = failure_number(node) if isinstance(node.op, CheckOp) else None
        outputs = ((number(y), y.shape, y.dtype) for y in node.outputs)
        return node.op.key(), failure, tuple(map(number, node.inputs)), *outputs

    ends = [*group.inputs, *group.made]
    pieces = (tuple(map(step, needed_nodes(p.node.outputs, p.reads))) for p in group.pieces)
    return Form((group.is_bundle, tuple(map(end, ends)), *pieces), [tensors[x] for x in ends])


def rebound(launches: Sequence[Launch], tensors: Mapping[Tensor, Tensor]) -> list[Launch]:
    """A kernel's launches for its duplicate: on other tensors, with scratch memory of their own."""
    bound = (tensor for launch in launches for tensor in launch.reads + launch.writes)
    own = {tensor: replace(tensor) for tensor in bound} | {STATUS: STATUS, **tensors}
    return [
        replace(x, reads=tuple(own[t] for t in x.reads), writes=tuple(own[t] for t in x.writes))
        for x in launches
    ]
