"""Jacobian-vector products, Jacobians and Hessians, all built from `grad`."""

from typing import Any

from sdgraph.autodiff import grad, zeros_like
from sdgraph.base.errors import GradientError
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import cast
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Variable
from sdgraph.graph.walk import Packed, Structure
from sdgraph.ops.control.custom_gradients import Distinct
from sdgraph.ops.control.loop_primitive import add_loop
from sdgraph.ops.control.pytrees import PyTree
from sdgraph.ops.creation import iota
from sdgraph.ops.layout.views import reshape

__all__ = ["hessian", "jacobian", "jvp"]


@builder
def jvp(y: Variable, wrt: Any, tangent: Any, *, allow_unused: bool = False) -> Variable:
    """How `y` changes as `wrt` moves along `tangent`: the Jacobian times a vector.

    `wrt` is a variable, or a list or dict of them, and `tangent` has its form and shapes.
    """
    inputs = Structure(wrt, "wrt").variables
    tangents = PyTree(wrt).match(tangent, inputs, "the tangent")
    # A gradient is linear in its cotangent, so its own gradient for that is the transposed map.
    probe = Distinct().single(zeros_like(_require_variable(y)))
    pairs = zip(grad(y, inputs, cotangent=probe, allow_unused=allow_unused), tangents, strict=True)
    first, *others = (grad(g, probe, cotangent=t, allow_unused=True) for g, t in pairs)
    total: Variable = sum(others, first)
    return total


@builder
def jacobian(y: Variable, wrt: Packed, *, allow_unused: bool = False) -> Packed:
    """The derivative of each element of `y` by each of `x`, of shape `y.shape + x.shape`.

    `wrt` is a variable `x`, or a list or dict of them, and the result has its form. It is a loop
    with one backward pass for each element of `y`.
    """
    structure, graph = Structure(wrt, "wrt"), _require_variable(y).graph

    def row(_: Variables, position: Variables) -> tuple[Variables, Variables]:
        unit = cast(reshape(iota(graph, y.size), y.shape) == position[0], y.dtype)
        return [], grad(y, structure.variables, cotangent=unit, allow_unused=allow_unused)

    rows = add_loop(graph, row, [], [iota(graph, y.size)], steps=y.size, indexed=False)[1]
    blocks: Packed = structure.pack([reshape(stack, y.shape + stack.shape[1:]) for stack in rows])
    return blocks


@builder
def hessian(y: Variable, wrt: Any) -> Any:
    """The second derivatives of the scalar `y`, of shape `x.shape + x.shape`.

    For a list or dict `wrt`, the result is nested twice: `result[a][b]` is the block for `a` and
    `b`. A product with a vector is far cheaper as `jvp(grad(y, x), x, v)`.
    """
    structure = Structure(wrt, "wrt")
    gradients = grad(y, structure.variables)
    return structure.pack([jacobian(first, wrt, allow_unused=True) for first in gradients])


def _require_variable(y: object) -> Variable:
    if not isinstance(y, Variable):
        raise GradientError(f"y must be a variable, got {y!r:.80}")
    return y
