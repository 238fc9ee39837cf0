"""Fusion: from a program of primitives to kernels over tensors, still on symbolic sizes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size
from sdgraph.base.dtypes import float64
from sdgraph.base.errors import UnsupportedError
from sdgraph.compiler.describe import describe
from sdgraph.compiler.grouping import Group, group_pieces
from sdgraph.compiler.inlining import find_pieces, underlying
from sdgraph.compiler.ordering import Commit, order_groups
from sdgraph.compiler.program import Program
from sdgraph.graph.kinds import ElementwiseOp, IndexMapOp
from sdgraph.graph.tape import Tape, recording
from sdgraph.graph.variable import PHASES, Node, Phase, Variable
from sdgraph.graph.walk import needed_nodes
from sdgraph.kernels.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.pointwise import Pointwise
from sdgraph.kernels.values import Tensor


@dataclass(eq=False)
class Task:
    """A kernel with what a plan says of it. `printed` keeps its shaders for each schedule."""

    name: str
    phase: Phase
    kernel: Kernel[Any]
    outputs: Sequence[Tensor]
    printed: dict[Hashable, list[Launch]] = field(default_factory=dict)

    def __str__(self) -> str:
        made = ", ".join(f"{tensor.name}{list(tensor.shape)}" for tensor in self.outputs)
        return f"{type(self.kernel).__name__} {self.name} -> {made}"


@dataclass(frozen=True)
class Fused:
    """Kernels in an order in which they can run.

    Attributes:
        leaves: the tensor of each placeholder, parameter, state and constant that is used.
        outputs: the tensor that holds each output's elements, perhaps in another shape.
        largest: the sizes of the program's values, stored or not, each with a node that has it.
    """

    tasks: Sequence[Task]
    leaves: Mapping[Variable, Tensor]
    outputs: Sequence[Tensor]
    largest: Mapping[Size, Node]

    def __str__(self) -> str:
        return "\n".join(map(str, self.tasks))


class _Copy(ElementwiseOp):
    def expression(self, x: str) -> str:
        return x


def fuse(program: Program, device: DeviceInfo) -> Fused:
    """Inline, group, order, and describe each group as a kernel."""
    _refuse_float64(program)
    program = _with_copies(program)
    outputs = [underlying(output) for output in program.outputs]
    new_values = set(program.updates.values())
    results = {*outputs, *new_values}
    groups = group_pieces(find_pieces(program, results, device), results, new_values, device)
    steps = order_groups(groups, program.updates)

    stored = results.union(*(group.inputs for group in groups))
    tensors = {
        value: Tensor(value.shape, value.dtype, value.name, guarded=value in program.updates)
        for value in [*program.leaves(), *(value for group in groups for value in group.made)]
    }
    committed = {step.state for step in steps if isinstance(step, Commit)}
    tensors.update(
        {new: tensors[old] for old, new in program.updates.items() if old not in committed}
    )
    phases = _phases(program)

    def task(step: Group | Commit) -> Task:
        if isinstance(step, Commit):
            state = tensors[step.state]
            kernel = Pointwise(state.size, Epilogue(((state, tensors[step.value]),)))
            return Task("commit", "update", kernel, [state])
        updates = not new_values.isdisjoint(step.made)
        phase = "update" if updates else PHASES[min(phases[value] for value in step.made)]
        written = [tensors[value] for value in step.made if value in stored]
        return Task(_name(step), phase, describe(step, tensors, stored), written)

    return Fused(
        [task(step) for step in steps],
        {leaf: tensors[leaf] for leaf in program.leaves()},
        [tensors[output] for output in outputs],
        {output.size: node for node in program.nodes for output in node.outputs},
    )


def _with_copies(program: Program) -> Program:
    """Give each update a value of its own, and each output that is updated its old value."""
    graph, nodes = program.graph, list(program.nodes)

    def copy(variable: Variable) -> Variable:
        nodes.append(graph.add_node(_Copy(), [variable]))
        return nodes[-1].outputs[0]

    with recording(graph, tape=Tape(graph, program.tape)) as tape:
        outputs = [copy(y) if underlying(y) in program.updates else y for y in program.outputs]
        updates = {state: copy(value) for state, value in program.updates.items()}
    return replace(program, tape=tape, nodes=nodes, outputs=outputs, updates=updates)


def _phases(program: Program) -> dict[Variable, int]:
    """Whatever uses a gradient belongs to the backward pass, wherever it was declared."""
    phases: dict[Variable, int] = {}
    for node in program.nodes:
        phase = max([PHASES.index(node.phase), *(phases.get(x, 0) for x in node.inputs)])
        phases.update(dict.fromkeys(node.outputs, phase))
    return phases


def _name(group: Group) -> str:
    """The declared ops that the group has work of."""
    nodes = [n for piece in group.pieces for n in needed_nodes(piece.node.outputs, piece.reads)]
    working = [n for n in nodes if n.inputs and not isinstance(n.op, IndexMapOp | _Copy)]
    names = list(dict.fromkeys(node.origin for node in working)) or ["copy"]
    return "+".join(names)


def _refuse_float64(program: Program) -> None:
    for variable in [*program.leaves(), *(y for node in program.nodes for y in node.outputs)]:
        if variable.dtype == float64:
            raise UnsupportedError(
                f"{variable} is float64, which WebGPU does not have; use float32, or device='numpy'"
            )
