"""Settles the training mode, works out arithmetic on literals, and drops ops that do nothing.

Constants are arrays that the graph holds, and may become parameters, so they are never folded.
"""

import numpy as np

from sdgraph.compiler.program import Program, rewrite
from sdgraph.graph.kinds import CheckOp, ElementwiseOp, TrainingMode
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import literal_of
from sdgraph.graph.variable import Node


def fold(program: Program, *, training: bool) -> Program:
    """One pass suffices, because a node sees its inputs already folded."""
    graph = program.graph

    def rule(node: Node, inputs: Variables) -> Variables | None:
        op, (output, *others) = node.op, node.outputs
        if isinstance(op, TrainingMode):
            return [graph.literal(training, output.dtype)]
        if _is_foldable(node) and all(literal_of(x) is not None for x in inputs):
            with np.errstate(all="ignore"):
                (value,) = op.reference(*(np.asarray(literal_of(x), x.dtype) for x in inputs))
            return [
                graph.literal(np.asarray(value, output.dtype).item(), output.dtype, output.shape)
            ]
        simpler = None if others else op.simplify(inputs, output)
        return None if simpler is None else [simpler]

    return rewrite(program, rule)


def _is_foldable(node: Node) -> bool:
    op = node.op
    plain = isinstance(op, ElementwiseOp) and not isinstance(op, CheckOp)
    return plain and op.defines("reference") and not op.config.dims()
