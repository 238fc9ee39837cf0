"""Runs a program with NumPy, one primitive at a time, through each op's `reference`."""

import itertools
from collections.abc import Mapping

import numpy as np

from sdgraph.base import dims
from sdgraph.base.dims import Sizes
from sdgraph.base.dtypes import Array
from sdgraph.base.errors import Error, ShapeError
from sdgraph.base.shapes import evaluate_shape
from sdgraph.compiler.program import Program, Repeat
from sdgraph.graph.kinds import CheckOp
from sdgraph.graph.variable import Node, Variable


def evaluate(program: Program, given: Mapping[Variable, Array], sizes: Sizes) -> list[Array]:
    """The program's results. They may share memory with one another and with `given`."""
    values = dict(given)

    def value_of(x: Variable) -> Array:
        if x not in values:  # a weight, which if it is packed is decoded only while it is needed
            assert x.cell is not None
            values[x] = x.cell.read(keep=True)
        return values[x]

    results = set(program.results)
    last_reader = {x: node for node in program.nodes for x in node.inputs if x not in results}
    with np.errstate(all="ignore"):
        for node in program.nodes:
            arrays = _run(node, list(map(value_of, node.inputs)), sizes)
            values.update(zip(node.outputs, arrays, strict=True))
            for x in node.inputs:
                if last_reader.get(x) is node:
                    values.pop(x, None)
    return list(map(value_of, program.results))


def check_failure(node: Node) -> Error:
    """The error of a check, with the line that added it."""
    assert isinstance(node.op, CheckOp)
    error = node.op.failure()
    return type(error)(f"{error}; no update was applied\n  at {node.location}")


def _run(node: Node, inputs: list[Array], sizes: Sizes) -> list[Array]:
    op = node.op
    if isinstance(op, CheckOp) and not np.broadcast_arrays(*inputs)[1].all():
        raise check_failure(node)
    if isinstance(op, Repeat):
        return _repeat(op, node, inputs, sizes)
    arrays = op.map_dims(lambda dim: dims.evaluate(dim, sizes)).reference(*inputs)
    expected = [evaluate_shape(output.shape, sizes) for output in node.outputs]
    found = [np.shape(array) for array in arrays] if isinstance(arrays, list | tuple) else arrays
    if not isinstance(found, list) or found != expected:
        raise ShapeError(
            f"the reference of {op.name} must return a list of arrays with the inferred shapes "
            f"{expected}, got {found!r:.200}\n  at {node.location}"
        )
    return [np.asarray(array, y.dtype) for array, y in zip(arrays, node.outputs, strict=True)]


def _repeat(op: Repeat, node: Node, inputs: list[Array], sizes: Sizes) -> list[Array]:
    values = dict(zip([*op.carried, *op.fixed], inputs, strict=True))
    outputs = node.outputs[len(op.carried) :]
    stacks = [np.zeros(evaluate_shape(y.shape, sizes), y.dtype) for y in outputs]
    for _ in itertools.count() if op.steps is None else range(dims.evaluate(op.steps, sizes)):
        if op.flag is not None and not values[op.flag]:
            break
        results = evaluate(op.body, values, sizes)
        for stack, row in zip(stacks, results, strict=False):
            stack[values[op.position]] = row
        values.update(zip(op.body.updates, results[len(stacks) :], strict=True))
    return [*(values[x] for x in op.carried), *stacks]
