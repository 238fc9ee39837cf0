"""For debugging: checks every declared op's results, so that the first NaN names its maker."""

from dataclasses import dataclass

from sdgraph.base.errors import Error, NotFiniteError
from sdgraph.compiler.program import Program, rewrite
from sdgraph.graph.config import Config
from sdgraph.graph.kinds import CheckOp, LoopOp
from sdgraph.graph.op import Variables
from sdgraph.graph.transform import copy_node
from sdgraph.graph.variable import Node, Variable


@dataclass(frozen=True)
class _Maker(Config):
    name: str


class _NanCheck(CheckOp):
    config: _Maker

    def failure(self) -> Error:
        return NotFiniteError(f"{self.config.name} is the first op whose result has a NaN")


def check_for_nan(program: Program) -> Program:
    """Each check passes its value on, so it runs before any op that could inherit the NaN."""
    unchecked = {node for node in program.nodes if not isinstance(node.op, LoopOp)}

    def rule(node: Node, inputs: Variables) -> Variables | None:
        if node not in unchecked or not node.inputs:
            return None
        backward = node.phase == "backward" and node.origin != node.op.name
        check = _NanCheck(name=f"the gradient of {node.origin}" if backward else node.origin)

        def checked(y: Variable) -> Variable:
            return check.single(y, y == y) if y.dtype.kind == "f" else y

        return [checked(y) for y in copy_node(node, inputs)]

    return rewrite(program, rule)
