"""A choice between two subgraphs, made on the device. The branch not taken does not run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from sdgraph.autodiff import is_absent, pull_through, zeros_like
from sdgraph.base.dtypes import DType, bool_, require_dtype
from sdgraph.base.errors import DTypeError
from sdgraph.base.shapes import Shape, require_shape
from sdgraph.graph.config import Config
from sdgraph.graph.op import Gradients, Op, Variables, builtin_op
from sdgraph.graph.subgraph import Subgraph, trace_call
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.control.loop_primitive import add_loop
from sdgraph.ops.control.pytrees import PyTree, as_flag, find_graph
from sdgraph.ops.elementwise.comparison import refuse_python_bool, where

__all__ = ["cond"]

Result = TypeVar("Result")


@dataclass(frozen=True)
class CondConfig(Config):
    """Both subgraphs take all of the op's inputs after the first."""

    if_true: Subgraph
    if_false: Subgraph


@builtin_op("cond")
class Cond(Op):
    config: CondConfig

    def infer_dtypes(self, flag: DType, *dtypes: DType) -> Sequence[DType]:
        require_dtype(flag, (bool_,), "the predicate's dtype")
        first, second = (branch.output_dtypes(dtypes) for branch in self._branches())
        if first != second:
            raise DTypeError(f"the branches must give the same dtypes, got {first} and {second}")
        return first

    def infer_shapes(self, flag: Shape, *shapes: Shape) -> Sequence[Shape]:
        require_shape(flag, (), "the predicate")
        first, second = (branch.output_shapes(shapes) for branch in self._branches())
        for shape, expected in zip(second, first, strict=True):
            require_shape(shape, expected, "the second branch's result")
        return first

    def expand(self, flag: Variable, *inputs: Variable) -> Variables:
        """Each branch is a loop of at most one step, which overwrites the results."""
        results: Variables = [zeros_like(output) for output in self.config.if_true.outputs]
        for taken, branch in zip((flag, where(flag, False, True)), self._branches(), strict=True):

            def step(carried: Variables, _: Variables, run: Subgraph = branch) -> Any:
                return [carried[0], *run(*inputs)], []

            final, _ = add_loop(
                flag.graph, step, [taken, *results], steps=1, gated=True, indexed=False
            )
            results = final[1:]
        return results

    def gradient(self, inputs: Variables, outputs: Variables, cotangents: Variables) -> Gradients:
        flag, *operands = inputs
        seeds = [None if is_absent(seed) else seed for seed in cotangents]
        floats = [n for n, x in enumerate(operands) if x.dtype.kind == "f"]
        reached: set[int] = set()

        def pull(branch: Subgraph) -> Variables:
            branch.require_same_draws(outputs[0])
            found = pull_through(branch, operands, seeds)
            reached.update(n for n in floats if found[n] is not None)
            return [zeros_like(operands[n]) if (x := found[n]) is None else x for n in floats]

        results = cond(flag, lambda: pull(self.config.if_true), lambda: pull(self.config.if_false))
        found = dict(zip(floats, results, strict=True))
        return [None, *(found[n] if n in reached else None for n in range(len(operands)))]

    def _branches(self) -> tuple[Subgraph, Subgraph]:
        return self.config.if_true, self.config.if_false


@overload
def cond(  # a number becomes a variable
    pred: Operand, if_true: Callable[..., float], if_false: Callable[..., Any], *operands: Any
) -> Variable: ...
@overload
def cond(
    pred: Operand, if_true: Callable[..., Result], if_false: Callable[..., Any], *operands: Any
) -> Result: ...
@builder
def cond(
    pred: Operand, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` where the bool `pred` holds, and otherwise `if_false(*operands)`.

    Each function is called once, may use outer variables, and returns a variable or a tuple of
    them. The branch not taken does not run, so its NaNs reach neither result nor gradient.
    """
    refuse_python_bool(pred)
    arguments = PyTree(operands)
    graph = find_graph([pred, *arguments.values], if_true, if_false)
    flag, given = as_flag(pred, graph, "pred"), arguments.variables(graph)
    trees: list[PyTree] = []

    def first_branch(*values: Variable) -> Variables:
        trees.append(PyTree(if_true(*arguments.pack(values))))
        return trees[0].variables(graph)

    def second_branch(*values: Variable) -> Variables:
        result = if_false(*arguments.pack(values))
        return trees[0].match(result, first.outputs, "if_false's result")

    first = trace_call(graph, first_branch, given)
    second = trace_call(graph, second_branch, given)
    if not first.outputs:
        return trees[0].pack([])
    captured = list(dict.fromkeys(first.captured + second.captured))
    config = CondConfig(first.subgraph(captured), second.subgraph(captured))
    return trees[0].pack(Cond(config).apply(flag, *captured))
