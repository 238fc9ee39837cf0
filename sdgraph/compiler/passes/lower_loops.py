"""Turns each loop into a nested program, whose carried values are its updates.

A loop computes only what is used: the outputs that something reads, and the carried values that
those depend on.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from sdgraph.base.dtypes import int32
from sdgraph.base.shapes import ArrayType
from sdgraph.compiler.program import Program, Repeat, rewrite
from sdgraph.graph.kinds import LoopOp
from sdgraph.graph.op import Variables
from sdgraph.graph.subgraph import formal
from sdgraph.graph.tape import Tape, on_tape
from sdgraph.graph.variable import Node, Variable
from sdgraph.graph.walk import needed_nodes, needed_variables

Pass = Callable[[Program], Program]


def lower_loops(program: Program, lower: Pass) -> Program:
    """Replace each loop with a `Repeat`, whose body has been through `lower`."""
    if not any(isinstance(node.op, LoopOp) for node in program.nodes):
        return program
    used = needed_variables(program.results)

    def rule(node: Node, inputs: Variables) -> Variables | None:
        if not isinstance(node.op, LoopOp):
            return None
        wanted = [y for y in node.outputs if y in used]
        found = _repeat(node, inputs, program.loop_indices, wanted, lower)
        return [
            found[y] if y in found else y.graph.literal(0, y.dtype, y.shape) for y in node.outputs
        ]

    return rewrite(program, rule)


def _repeat(
    node: Node, inputs: Variables, outer_indices: Variables, wanted: Variables, lower: Pass
) -> dict[Variable, Variable]:
    """Add the `Repeat` for a loop. The result maps the loop's live outputs to the new node's."""
    op, graph = node.op, node.outputs[0].graph
    assert isinstance(op, LoopOp)
    with on_tape(Tape(graph, graph.tape, "scratch")) as tape:
        position = formal(tape, ArrayType((), int32))
        formals = [
            formal(tape, x) for x in (*node.outputs[1 : op.carried + 1], *inputs[op.carried :])
        ]
        indices = [formal(tape, index) for index in outer_indices]
        results = op.step(position, formals)
    state = dict(zip([position, *formals[: op.carried]], node.outputs, strict=False))
    rows = dict(zip(node.outputs[len(state) :], results[len(state) :], strict=True))
    stacks = [output for output in wanted if output in rows]
    flag = formals[0] if op.gated else None
    kept = [x for x, final in state.items() if x is flag or final in set(wanted)]
    kept += [position] * bool(stacks)

    body = Program(tape, [], [rows[y] for y in stacks], dict(zip(state, results, strict=False)))
    body = _live_part(body, [*kept, position])  # random ops use the position only once expanded
    counting = [*indices, position] if op.indexed else indices
    body = replace(body, nodes=needed_nodes(body.results), loop_indices=counting)
    body = _live_part(lower(body), kept)

    leaves = dict.fromkeys([*kept, *body.leaves()])
    carried = [x for x in leaves if x in state]
    fixed = [x for x in leaves if x not in state]
    start = graph.literal(op.first_position(), int32)
    actual = dict(
        zip([position, *formals, *indices], [start, *inputs, *outer_indices], strict=True)
    )
    outputs = [*(state[x] for x in carried), *stacks]
    if not outputs:
        return {}
    repeat = Repeat(body, carried, fixed, outputs, op.steps, position, flag)
    added = graph.add_node(repeat, [actual.get(x, x) for x in carried + fixed])
    return dict(zip(outputs, added.outputs, strict=True))


def _live_part(body: Program, kept: Iterable[Variable]) -> Program:
    """Dead code elimination across steps: keep what the outputs and `kept` ever depend on."""
    live: set[Variable] = set()
    pending = [*body.outputs, *kept]
    while pending:
        variable = pending.pop()
        if variable not in live:
            live.add(variable)
            pending += variable.node.inputs if variable.node else ()
            pending += [body.updates[variable]] if variable in body.updates else ()
    nodes = [node for node in body.nodes if not live.isdisjoint(node.outputs)]
    return replace(body, nodes=nodes, updates={x: y for x, y in body.updates.items() if x in live})
