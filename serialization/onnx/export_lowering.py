"""Expands a program until every op has an exporter, and no further. Training mode is off."""

from collections.abc import Iterator
from functools import partial

from sdgraph.base.errors import UnsupportedError
from sdgraph.compiler.passes.cse import cse
from sdgraph.compiler.passes.expand import expand_in
from sdgraph.compiler.passes.fold import fold
from sdgraph.compiler.passes.lower_loops import lower_loops
from sdgraph.compiler.passes.prune import prune
from sdgraph.compiler.program import Program, Repeat, rewrite
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import literal_of
from sdgraph.graph.subgraph import formal
from sdgraph.graph.tape import Tape, on_tape
from sdgraph.graph.variable import Node
from sdgraph.graph.walk import needed_nodes
from sdgraph.ops.control.branching import Cond
from sdgraph.serialization.onnx.exporter_table import REWRITES, has_exporter
from sdgraph.serialization.onnx.exporters.control import Branch


def lower(program: Program) -> Program:
    """The program in exportable ops. Folding comes first, so a batch norm can stay one op."""
    program = rewrite(fold(program, training=False), partial(_expand, program))
    program = cse(fold(program, training=False))
    return prune(rewrite(lower_loops(program, lower), partial(_lower_branches, program)))


def require_exporters(program: Program) -> None:
    """Raise one `UnsupportedError` that lists every op of a lowered program with no exporter."""
    missing = {n.op.name: n for n in _all_nodes(program) if not has_exporter(n.op, n.inputs)}
    if missing:
        raise UnsupportedError(
            f"{', '.join(missing)} cannot be exported, since ONNX runs neither WGSL nor Python; "
            "define the op's expand method, in other ops"
            + "".join(f"\n  {name} at {node.location}" for name, node in missing.items())
        )


def _all_nodes(program: Program) -> Iterator[Node]:
    for node in program.nodes:
        yield node
        if isinstance(node.op, Repeat):
            yield from _all_nodes(node.op.body)
        for side in node.op.sides if isinstance(node.op, Branch) else ():
            yield from _all_nodes(side)


def _expand(program: Program, node: Node, inputs: Variables) -> Variables | None:
    op = node.op
    if isinstance(op, Cond):
        known = literal_of(inputs[0])
        side = op.config.if_true if known else op.config.if_false
        return None if known is None else side(*inputs[1:])
    if has_exporter(op, inputs):
        return None
    if type(op) in REWRITES:
        return REWRITES[type(op)](op, *inputs)
    return expand_in(program, node, inputs) if op.defines("expand") else None


def _lower_branches(program: Program, node: Node, inputs: Variables) -> Variables | None:
    if not isinstance(node.op, Cond):
        return None
    (flag, *operands), graph = inputs, inputs[0].graph
    given = [*operands, *program.loop_indices]  # random ops draw by these indices
    with on_tape(Tape(graph, graph.tape)) as tape:
        formals = [formal(tape, x) for x in given]
        config = node.op.config
        results = [side(*formals[: len(operands)]) for side in (config.if_true, config.if_false)]
    indices = formals[len(operands) :]
    sides = [lower(Program(tape, needed_nodes(ys), ys, {}, loop_indices=indices)) for ys in results]
    leaves = list(dict.fromkeys(leaf for side in sides for leaf in side.leaves()))
    actual = dict(zip(formals, given, strict=True))
    branch = Branch(sides, leaves)
    return graph.add_node(branch, [flag, *(actual.get(x, x) for x in leaves)]).outputs
