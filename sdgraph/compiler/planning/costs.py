"""Estimates what a launch costs a slow GPU, and cuts one that a watchdog would kill.

A cost counts arithmetic operations, at the rate that a matrix product reaches. Moving a byte and
starting a dispatch count as the operations that would take as long. The estimates err on the high
side, since cutting too finely costs a little speed, and too coarsely the device.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from sdgraph.base.dims import Size, is_nonnegative
from sdgraph.compiler.fusion.grouping import Group
from sdgraph.graph.kinds import EditOp, InlineOp
from sdgraph.graph.variable import Variable
from sdgraph.graph.walk import needed_nodes
from sdgraph.kernels.codegen.code import starting_at
from sdgraph.kernels.codegen.kernel import Launch
from sdgraph.kernels.codegen.values import Tensor

_BYTE, _DISPATCH = 4, 10**6
#: The invocations that a slow GPU runs at once. Fewer take as long as this many would.
_LANES = 2048


def cost_of(operations: int, invocations: int, traffic: int) -> int:
    """The cost of a dispatch that does so many operations, and moves `traffic` bytes."""
    return operations * max(_LANES // max(invocations, 1), 1) + _BYTE * traffic + _DISPATCH


def cut(launch: Launch, workgroups: int, pieces: int, longest: int) -> Iterator[Launch]:
    """A generated launch in about `pieces` runs of its workgroups, each at most `longest`.

    No piece is too small to fill a slow GPU, since it would then end no sooner.
    """
    filling = -(-_LANES // launch.workgroup_size[0])
    step = min(max(-(-workgroups // pieces), filling), longest)
    if step >= workgroups:
        yield launch
        return
    for first in range(0, workgroups, step):
        count = min(step, workgroups - first)
        share = launch.work * count // workgroups
        yield replace(starting_at(launch, first), workgroups=count, work=share)


def elements_touched(group: Group, tensors: Mapping[Variable, Tensor]) -> dict[Tensor, Size]:
    """At most how many elements of each tensor a group touches. A lookup reads only its rows."""
    read: defaultdict[Variable, Size] = defaultdict(int)
    for piece in group.pieces:
        for node in reversed(needed_nodes(piece.node.outputs, piece.reads)):
            output = node.outputs[0]
            wanted = output.size if node is piece.node else _least(read[output], output.size)
            for x in node.inputs:
                read[x] += wanted if isinstance(node.op, InlineOp) else x.size
    touched: defaultdict[Tensor, Size] = defaultdict(int)
    for x in group.inputs:
        touched[tensors[x]] += read[x]
    node = group.pieces[0].node
    in_place = isinstance(node.op, EditOp) and tensors[node.outputs[0]] in touched
    for y in group.made:
        touched[tensors[y]] = node.inputs[-1].size if in_place else y.size
    return dict(touched)


def _least(a: Size, b: Size) -> Size:
    """The lesser of two bounds if that is known, and else either."""
    return b if is_nonnegative(a - b) else a
