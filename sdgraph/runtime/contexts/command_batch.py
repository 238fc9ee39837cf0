"""Commands that are written down now, and encoded later.

A write to a buffer takes effect before the whole of the next submission, so a uniform cannot be
rewritten between two dispatches. Each distinct value has its own range of one buffer.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sdgraph.compiler.planning.costs import cost_of
from sdgraph.kernels.codegen.kernel import Launch
from sdgraph.runtime.device.commands import Commands
from sdgraph.runtime.device.gpu import ALIGNMENT, Binding, Gpu, Pipeline
from sdgraph.runtime.device.memory import Handle

#: Encodes one command, with the device held.
Step = Callable[[Commands], None]

_KEPT_GROUPS = 1024


class Call(NamedTuple):
    """A dispatch of a user's shader. An argument that is bytes is the value of a uniform."""

    pipeline: Pipeline
    arguments: tuple[Binding | bytes, ...]
    grid: tuple[int, int, int]
    workgroup_size: int

    @property
    def cost(self) -> int:
        """A guess, since all that is known of its work is its invocations and its bindings."""
        invocations = math.prod(self.grid) * self.workgroup_size
        traffic = sum(x.nbytes for x in self.arguments if isinstance(x, Binding))
        return cost_of(0, Launch.operations_per_work, invocations, traffic)


class Batch:
    """Touches the device only in `submit`, and until then keeps alive all that it will use.

    Steps that are equal are kept once, so a loop that repeats a few costs a pointer for each.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._steps: list[Step] = []
        self._distinct: dict[Step, Step] = {}
        self._uniforms = bytearray()
        self._offsets: dict[bytes, int] = {}
        self._table: Handle | None = None
        #: One call for each pipeline and each set of sizes of its arguments.
        self._samples: dict[object, Call] = {}
        self._group = lru_cache(_KEPT_GROUPS)(self._bind)

    def add(self, step: Step, calls: Sequence[Call] = ()) -> None:
        """Add a step, which may `encode` these calls. Ctrl-C stops only between two steps."""
        self._steps.append(self._distinct.setdefault(step, step))
        for call in calls:
            sizes = (len(x) if isinstance(x, bytes) else x.nbytes for x in call.arguments)
            self._samples.setdefault((call.pipeline, *sizes), call)
            for value in call.arguments:
                if isinstance(value, bytes) and value not in self._offsets:
                    self._offsets[value] = len(self._uniforms)
                    self._uniforms += value + bytes(-len(value) % ALIGNMENT)

    def encode(self, commands: Commands, call: Call) -> None:
        """Add a call to `commands`, from the step that it came with."""
        if all(call.grid):
            group = self._group(call.pipeline, call.arguments)
            commands.dispatch(call.pipeline, group, call.grid, call.cost, guessed=True)

    def submit(self) -> None:
        """Encode every step and submit them, without waiting for the last."""
        if not self._steps:
            return
        with self._gpu.locked():
            if self._uniforms:
                self._table = self._gpu.allocate(len(self._uniforms), "uniform")
                self._gpu.write(self._table, np.frombuffer(self._uniforms, np.uint8))
            commands = Commands(self._gpu, before_streaming=self._rehearse)
            try:
                for step in self._steps:
                    commands.stop_if_interrupted()
                    step(commands)
                commands.submit()
            finally:  # the steps and the cache refer to this batch, and hold device memory
                self._group.cache_clear()
                self._steps, self._distinct, self._samples, self._table = [], {}, {}, None

    def _rehearse(self) -> None:
        """Have wgpu refuse now what it would refuse later, while nothing has been submitted.

        Only as it encodes does it find that a binding is too small for a shader's type.
        """
        encoder = self._gpu.raw.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for pipeline, arguments, grid, _ in self._samples.values():
            if all(grid):
                compute.set_pipeline(pipeline.compiled.raw)
                compute.set_bind_group(0, self._group(pipeline, arguments).raw)
                compute.dispatch_workgroups(*grid)
        compute.end()
        encoder.finish()

    def _bind(self, pipeline: Pipeline, arguments: Sequence[Binding | bytes]) -> Handle:
        return self._gpu.bind(pipeline, [self._binding(x) for x in arguments])

    def _binding(self, argument: Binding | bytes) -> Binding:
        if isinstance(argument, Binding):
            return argument
        assert self._table is not None
        return Binding(self._table, len(argument), self._offsets[argument])
