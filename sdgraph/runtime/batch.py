"""Work that is written down now, and encoded later as one submission.

A write to a buffer takes effect before the whole of the next submission, so a uniform cannot be
rewritten between two dispatches. Each distinct value has its own range of one buffer.
"""

from collections.abc import Callable, Sequence

import numpy as np

from sdgraph.runtime.commands import Commands
from sdgraph.runtime.gpu import ALIGNMENT, Binding, Gpu, Handle, Pipeline


class Batch:
    """Touches the device only in `submit`, and until then keeps alive all that it will use."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._steps: list[Callable[[Commands], None]] = []
        self._uniforms = bytearray()
        self._offsets: dict[bytes, int] = {}
        self._table: Handle | None = None
        self._groups: dict[object, Handle] = {}

    def add(self, step: Callable[[Commands], None]) -> None:
        """Have `step` encode its part, with the device held."""
        self._steps.append(step)

    def dispatch(
        self, pipeline: Pipeline, arguments: Sequence[Binding | bytes], grid: tuple[int, int, int]
    ) -> None:
        """Add a dispatch. An argument that is bytes is the value of a uniform."""
        for value in arguments:
            if isinstance(value, bytes) and value not in self._offsets:
                self._offsets[value] = len(self._uniforms)
                self._uniforms += value + bytes(-len(value) % ALIGNMENT)
        if all(grid):
            self.add(lambda to: to.dispatch(pipeline, self._group(pipeline, arguments), grid))

    def submit(self) -> None:
        """Encode every step and submit them, without waiting."""
        if not self._steps:
            return
        with self._gpu.locked():
            if self._uniforms:
                self._table = self._gpu.allocate(len(self._uniforms), "uniform")
                self._gpu.write(self._table, np.frombuffer(self._uniforms, np.uint8))
            commands = Commands(self._gpu)
            for step in self._steps:
                step(commands)
            commands.submit()

    def _group(self, pipeline: Pipeline, arguments: Sequence[Binding | bytes]) -> Handle:
        key = (pipeline.compiled, *arguments)
        if key not in self._groups:
            self._groups[key] = self._gpu.bind(pipeline, [self._binding(x) for x in arguments])
        return self._groups[key]

    def _binding(self, argument: Binding | bytes) -> Binding:
        if isinstance(argument, Binding):
            return argument
        assert self._table is not None
        return Binding(self._table, len(argument), self._offsets[argument])
