"""Exports a branch as `If`, and a loop as `Loop`. Their bodies read outer tensors by name."""

from collections.abc import Sequence

from sdgraph.base.dtypes import DType, bool_, int64
from sdgraph.base.shapes import Shape, size_of
from sdgraph.compiler.program import Program, Repeat
from sdgraph.graph.op import Op, Variables
from sdgraph.graph.operands import literal_of
from sdgraph.serialization.onnx.exporter_table import Call, exports, write_program
from sdgraph.serialization.onnx.exporters.layout import flipped
from sdgraph.serialization.onnx.graph_writer import Tensor


class Branch(Op):
    """A `cond` whose two sides have been lowered. It takes the predicate, then their `leaves`."""

    def __init__(self, sides: Sequence[Program], leaves: Variables) -> None:
        super().__init__()
        self.sides, self.leaves = sides, leaves

    def infer_dtypes(self, *dtypes: DType) -> Sequence[DType]:
        return [output.dtype for output in self.sides[0].outputs]

    def infer_shapes(self, *shapes: Shape) -> Sequence[Shape]:
        return [output.shape for output in self.sides[0].outputs]


@exports(Branch)
def branch(call: Call, flag: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
    bodies, leaves = [], dict(zip(call.op.leaves, inputs, strict=True))
    for side in call.op.sides:
        with call.writer.body() as body:
            tensors = write_program(call.writer, side, leaves)
            for output in side.outputs:
                call.writer.output(tensors[output], output.shape)
        bodies.append(body)
    dtypes = [output.dtype for output in call.outputs]
    return call.writer.add("If", [flag], dtypes, then_branch=bodies[0], else_branch=bodies[1])


@exports(Repeat)
def loop(call: Call, *inputs: Tensor) -> Sequence[Tensor]:
    op, writer = call.op, call.writer
    first = dict(zip([*op.carried, *op.fixed], inputs, strict=True))
    with writer.body() as body:
        _, running = writer.input(int64, ()), writer.input(bool_, ())
        carried = {x: writer.input(x.dtype, x.shape) for x in op.carried}
        tensors = write_program(writer, op.body, first | carried)
        new = {x: tensors[op.body.updates.get(x, x)] for x in op.carried}
        writer.output(running if op.flag is None else new[op.flag], ())
        for x in op.carried:
            writer.output(new[x], x.shape)
        for row in op.body.outputs:
            writer.output(tensors[row], row.shape)
    steps = None if op.steps is None else writer.size(op.steps)
    starts = writer.constant(True, bool_) if op.flag is None else first[op.flag]
    dtypes, count = [output.dtype for output in call.outputs], len(carried)
    results = writer.add("Loop", [steps, starts, *inputs[:count]], dtypes, body=body)
    stacks = zip(results[count:], call.outputs[count:], strict=True)
    return [*results[:count], *(_stacked(call, rows, like.shape) for rows, like in stacks)]


def _stacked(call: Call, rows: Tensor, shape: Shape) -> Tensor:
    """A loop's stacked output, with the shape, the order and the zero padding that ours has."""
    op, writer = call.op, call.writer
    if op.flag is not None:  # the steps that were not taken leave zeros
        rows = rows.op("Reshape", writer.constant([-1]))
        missing = writer.sizes([size_of(shape)]) - rows.op("Shape", dtype=int64)
        rows = rows.op("Pad", writer.constant([0]).op("Concat", missing, axis=0))
    start = dict(zip(op.carried, call.inputs, strict=False))[op.position]
    return rows.reshape(shape) if literal_of(start) == 0 else flipped(rows.reshape(shape), 0)
