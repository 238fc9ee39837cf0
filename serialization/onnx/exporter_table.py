"""The tables of exporters. Both are keyed by class, so no custom op passes for a built-in one.

- An exporter takes a `Call` and a tensor for each input, and gives one for each output. It may give
  a wider dtype, which is then converted.
- A rewrite stands in for an op's expansion, where another spelling in our own ops exports better.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from sdgraph.base.shapes import Shape
from sdgraph.compiler.program import Program
from sdgraph.graph.op import OPS, Op, Variables
from sdgraph.graph.variable import Variable
from sdgraph.serialization.onnx.graph_writer import Tensor, Writer

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Call(NamedTuple):
    """The node that is being exported."""

    op: Any
    inputs: Variables
    outputs: Variables
    writer: Writer

    @property
    def config(self) -> Any:
        """The op's config."""
        return self.op.config

    @property
    def shape(self) -> Shape:
        """The shape of the first output."""
        return self.outputs[0].shape


class Exporter(NamedTuple):
    """An exporter function. Where `covers(op, *inputs)` is false, the op is expanded instead."""

    function: Callable[..., Tensor | Sequence[Tensor]]
    covers: Callable[..., bool]


EXPORTERS: dict[type[Op], Exporter] = {}
#: Each takes an op and its inputs, and gives its outputs.
REWRITES: dict[type[Op], Callable[..., Variables]] = {}


def exports(
    *ops: str | type[Op], when: Callable[..., bool] = lambda *_: True
) -> Callable[[_Function], _Function]:
    """A decorator that enters a function as the exporter of these ops."""

    def enter(function: _Function) -> _Function:
        for op in ops:
            EXPORTERS[OPS[op] if isinstance(op, str) else op] = Exporter(function, when)
        return function

    return enter


def rewrites(*names: str) -> Callable[[_Function], _Function]:
    """A decorator that enters a function as the rewrite of these ops."""

    def enter(function: _Function) -> _Function:
        REWRITES.update({OPS[name]: function for name in names})
        return function

    return enter


def has_exporter(op: Op, inputs: Variables) -> bool:
    """Whether the op can be exported without being expanded."""
    exporter = EXPORTERS.get(type(op))
    return exporter is not None and exporter.covers(op, *inputs)


def write_program(
    writer: Writer, program: Program, leaves: Mapping[Variable, Tensor]
) -> dict[Variable, Tensor]:
    """Export the nodes of a lowered program, and give the tensor of each of its variables."""
    tensors = dict(leaves)
    for node in program.nodes:
        call = Call(node.op, node.inputs, node.outputs, writer)
        results = EXPORTERS[type(node.op)].function(call, *(tensors[x] for x in node.inputs))
        results = [results] if isinstance(results, Tensor) else results
        for y, result in zip(node.outputs, results, strict=True):
            tensors[y] = result.cast(y.dtype)
    return tensors
