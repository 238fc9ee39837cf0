"""How the checks evaluate ops and graphs: without updates, in float64, in poisoned buffers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from sdgraph.base.dtypes import Array, float64
from sdgraph.base.errors import Error
from sdgraph.compiler.pipeline import lower
from sdgraph.compiler.planner import Planner
from sdgraph.compiler.program import Program, Repeat
from sdgraph.graph.graph import Graph
from sdgraph.graph.op import Op, Variables
from sdgraph.graph.tape import mode_of, recording
from sdgraph.graph.transform import transform
from sdgraph.graph.variable import Node, Variable
from sdgraph.graph.walk import needed_nodes
from sdgraph.runtime.devices import Device
from sdgraph.runtime.execution.feeds import Feeds, Signature
from sdgraph.runtime.execution.numpy_evaluator import evaluate
from sdgraph.runtime.execution.runners import GpuRunner, NumpyRunner
from sdgraph.runtime.executor import Executor, run


@contextmanager
def failing_as_assertion(what: str) -> Iterator[None]:
    """Report an error of the library's as the failure of a check."""
    try:
        yield
    except Error as error:
        raise AssertionError(f"{what}: {error}") from error


def build_on_placeholders(
    build: Callable[..., Any], arrays: Sequence[Array], shapes: Sequence[Any] | None = None
) -> tuple[Any, dict[Variable, Array]]:
    """Call `build` with a placeholder for each array, in a new graph. Also return the feeds."""
    graph = Graph()
    feeds = {
        graph.placeholder(f"input{n}", shapes[n] if shapes else x.shape, x.dtype): x
        for n, x in enumerate(arrays)
    }
    with recording(graph):
        return build(*feeds), feeds


def reference_values(op: Op, arrays: Sequence[Array]) -> list[Array]:
    """What the op's reference gives, or if it has none, its expansion on NumPy."""
    if not op.defines("reference"):
        return list(run(*build_on_placeholders(op.apply, arrays), device="numpy"))
    with np.errstate(all="ignore"):
        results = op.reference(*(array.copy() for array in arrays))
    if not isinstance(results, list | tuple):
        raise AssertionError(f"the reference of {op.name} must return a list of arrays")
    return [np.asarray(result) for result in results]


def program_for(outputs: Variables) -> Program:
    """The program for variables of the current tape, with no update, so random draws repeat."""
    return Program(mode_of(outputs[0].graph).tape, needed_nodes(outputs), outputs, {})


def runs_on_numpy(program: Program) -> bool:
    """Whether every op that is left after expansion has a reference."""
    nodes = lower(program, training=False, for_numpy=True).all_nodes()
    return all(isinstance(node.op, Repeat) or node.op.defines("reference") for node in nodes)


def runs_as_shaders(program: Program) -> bool:
    """Whether it has no float64, and no op that has only a reference."""
    program = lower(program, training=False)
    nodes = [node for node in program.all_nodes() if not isinstance(node.op, Repeat)]
    variables = [*program.leaves(), *(y for node in nodes for y in node.outputs)]
    has_kernels = all(node.op.has_kernel(node.inputs) for node in nodes)
    return has_kernels and all(variable.dtype != float64 for variable in variables)


def compiled(
    program: Program, device: Device, feeds: Feeds | None, training: bool
) -> Callable[[], Sequence[Array]]:
    """A function that runs the program, with the values that its leaves have at that time."""
    runner = (
        NumpyRunner(program, training, device)
        if device.is_numpy
        else GpuRunner(Planner(program, training, device.info), device)
    )
    return lambda: [np.asarray(result) for result in runner.run(feeds, True, 1)]


class Float64Evaluator:
    """A program evaluated by NumPy with every float as a float64, whatever its ops declare."""

    def __init__(self, declared: Program, feeds: Feeds | None, training: bool) -> None:
        program = lower(declared, training=training, for_numpy=True)
        signature = Signature(declared, program)
        fed = {x: np.asarray(data) for x, data in signature.convert(feeds).items()}
        self._sizes = signature.sizes({x: data.shape for x, data in fed.items()})
        fed |= {x: x.cell.read() for x in program.leaves() if x.cell}
        self._given = {x: a.astype(float64) if a.dtype.kind == "f" else a for x, a in fed.items()}

        outputs = transform(program.outputs, _widen, updates=False)
        self._program = replace(program, nodes=needed_nodes(outputs), outputs=outputs)

    def run(self, leaf: Variable, value: Array, everything: bool = False) -> Sequence[Array]:
        """The outputs, or with `everything` the results of every op, with one leaf replaced."""
        program = self._program
        if everything:
            program = replace(program, outputs=[y for node in program.nodes for y in node.outputs])
        return evaluate(program, self._given | {leaf: value}, self._sizes)


def _widen(node: Node, inputs: Variables) -> Variables:
    """A copy with float64 results. It is not inferred, since its op may refuse that dtype."""
    op = node.op
    if op.config.fields().get("dtype") in ("float16", "float32"):
        op = op.replace(dtype="float64")
    copy = replace(node, op=op, inputs=tuple(inputs))
    copy.outputs = tuple(
        Variable(y.tape, y.kind, y.shape, float64 if y.dtype.kind == "f" else y.dtype)
        for y in node.outputs
    )
    for y in copy.outputs:
        y.node = copy
    return copy.outputs


def run_poisoned(executor: Executor, feeds: Feeds | None, byte: int) -> Any:
    """Fill every temporary and output with `byte`, then run. Floats made of 255s are NaN."""
    runner = executor.runner
    if isinstance(runner, GpuRunner):
        gpu, bound = executor.device.gpu, runner.prepare(runner.convert(feeds)).bound
        with gpu.locked():
            for buffer, handle in bound.handles.items():
                if buffer.role == "temporary":
                    gpu.write(handle, np.full(handle.nbytes, byte, np.uint8))
    return executor.run(feeds)
