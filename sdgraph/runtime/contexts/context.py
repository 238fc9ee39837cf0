"""Compute contexts: users' shaders, copies and executors' runs, in one stream of commands.

A call only checks its arguments and writes itself down. All is encoded when the block ends cleanly,
so an exception submits nothing and changes nothing, and a call that raises leaves no trace.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from sdgraph.base.dtypes import to_array
from sdgraph.base.errors import (
    ConfigError,
    DeviceError,
    DTypeError,
    HazardError,
    LimitError,
    ShapeError,
    UnsupportedError,
)
from sdgraph.base.text_tables import format_bytes
from sdgraph.base.user_location import user_location
from sdgraph.graph.variable import Variable
from sdgraph.kernels.codegen.buffer_layout import to_stored
from sdgraph.kernels.parse_user_wgsl import Declared
from sdgraph.runtime.contexts.command_batch import Batch, Call
from sdgraph.runtime.contexts.hazards import Command, Hazards
from sdgraph.runtime.contexts.user_kernels import ComputeKernel, Counts
from sdgraph.runtime.device.arrays import DeviceArray
from sdgraph.runtime.device.check_status import merged
from sdgraph.runtime.device.commands import Commands, Stored
from sdgraph.runtime.device.gpu import Binding
from sdgraph.runtime.execution.feeds import Feeds

if TYPE_CHECKING:
    from sdgraph.runtime.devices import Device
    from sdgraph.runtime.execution.runners import GpuRunner
    from sdgraph.runtime.executor import Executor

_FILL = """
@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@group(0) @binding(1) var<uniform> pattern: vec4<u32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x < arrayLength(&words)) { words[id.x] = pattern[id.x & 3u]; }
}
"""
#: The bytes that one dispatch fills. They fit one binding, and one axis of the grid, everywhere.
_FILL_BYTES = 32 << 20


@dataclass(frozen=True)
class _Dispatches:
    """The step for a dispatch or a fill, which makes `targets` as valid as `sources` then are."""

    batch: Batch
    calls: tuple[Call, ...]
    sources: tuple[DeviceArray, ...]
    targets: tuple[DeviceArray, ...]

    def __call__(self, commands: Commands) -> None:
        for call in self.calls:
            self.batch.encode(commands, call)
        checks = merged(*(x.checks for x in self.sources))
        for array in self.targets:
            array.checks = checks
            commands.gpu.note_write(array.stored.buffer)


@dataclass(frozen=True)
class _Copy:
    source: DeviceArray
    target: DeviceArray

    def __call__(self, commands: Commands) -> None:
        source = self.source.stored
        commands.copy(source.buffer, self.target.stored.buffer, source.nbytes)
        self.target.checks = self.source.checks


class Context:
    """Collects work for a device, and submits it as its `with` block ends without an error.

    Two commands conflict if one writes an array that the other reads or writes. That raises
    `HazardError` unless there is a barrier between them, or `auto_barriers` is on to place one.

    Attributes:
        barriers: how many have been placed so far.
    """

    def __init__(self, device: Device, auto_barriers: bool) -> None:
        self.device, self._gpu, self._auto_barriers = device, device.gpu, auto_barriers
        self._batch: Batch | None = None
        self.barriers = 0

    def __enter__(self) -> Self:
        if self._batch is not None:
            raise ConfigError("this context is already open")
        self._batch, self._hazards, self.barriers = Batch(self._gpu), Hazards(), 0
        self._count = 0
        self._used: set[DeviceArray] = set()
        self._written: set[DeviceArray] = set()
        #: The results of the runs that have not been encoded.
        self._unfilled: set[DeviceArray] = set()
        self._versions: dict[Variable, int] = {}
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        batch, written, unfilled = self._open(), self._written, self._unfilled
        self._batch, self._hazards, self._written, self._unfilled = None, Hazards(), set(), set()
        used, self._used = self._used, set()
        awaited = {array: array.awaits for array in written}
        for array in written:
            array.awaits = None
        try:
            if failure is None:
                with ExitStack() as held:
                    for graph in sorted({leaf.graph for leaf in self._versions}, key=id):
                        held.enter_context(graph._lock.held())
                    held.enter_context(self._gpu.locked())
                    self._require_unchanged_weights()
                    for array in used:
                        array.stored  # noqa: B018 (raises if the driver has dropped it since)
                    batch.submit()
        finally:
            for array in unfilled:  # they will never hold anything
                array.awaits = awaited[array]

    def dispatch(
        self,
        kernel: ComputeKernel,
        bindings: Sequence[Any],
        *,
        threads: Counts | None = None,
        workgroups: Counts | None = None,
    ) -> None:
        """Run a kernel of `Device.kernel`.

        Args:
            bindings: a `DeviceArray` for each storage binding, and for each uniform a NumPy value,
                whose bytes are captured now.
            threads: the invocations along one to three axes. They are rounded up to whole
                workgroups, so the shader must check its bounds.
            workgroups: the workgroups along one to three axes, in place of `threads`.
        """
        batch = self._open()
        if not isinstance(kernel, ComputeKernel):
            raise ConfigError(f"dispatch takes a kernel from device.kernel(), got {kernel!r:.80}")
        self._require_device(kernel.device, kernel)
        if not isinstance(bindings, list | tuple) or len(bindings) != len(kernel.bindings):
            raise ConfigError(
                f"{kernel} needs a list of {len(kernel.bindings)} bindings, got {bindings!r:.200}"
            )
        grid = kernel.grid(threads, workgroups)
        arguments: list[Binding | bytes] = []
        reads: dict[DeviceArray, str] = {}
        writes: dict[DeviceArray, str] = {}
        for declared, value in zip(kernel.bindings, bindings, strict=True):
            if declared.access == "uniform":
                arguments.append(kernel.uniform_bytes(declared, value))
                continue
            arguments.append(self._binding(kernel, declared, value))
            written = declared.access == "read_write"
            if value in writes or (written and value in reads):
                raise HazardError(
                    f"{value} is both {writes.get(value) or reads[value]} and {declared} of "
                    f"{kernel.name}, which writes it; bind it only once, or use two arrays"
                )
            (writes if written else reads)[value] = str(declared)
        self._add("dispatch", f" of {kernel.name}", reads, writes)
        calls = (
            Call(kernel.pipeline, tuple(arguments), grid, math.prod(kernel.workgroup_size or ())),
        )
        sources = (*reads, *writes)  # a shader may keep some of what was there
        batch.add(_Dispatches(batch, calls, sources, tuple(writes)), calls)

    def barrier(self, *arrays: DeviceArray) -> None:
        """Order what came before and what follows, for these arrays, or with none for all."""
        batch = self._open()
        for array in arrays:
            self._stored(array, "an argument of barrier")
        self._hazards.clear(arrays)
        self.barriers += 1
        batch.add(Commands.barrier)

    def fill(self, array: DeviceArray, value: Any) -> None:
        """Set every element of `array` to the number `value`."""
        batch, stored = self._open(), self._stored(array, "the array to fill")
        element = to_array(value, array.dtype)
        if element.ndim:
            raise ShapeError(f"fill takes one number, got an array of shape {element.shape}")
        pattern = to_stored(np.full(8, element))[:16].tobytes()
        pipeline = self.device.kernel(_FILL, name="fill").pipeline
        self._add("fill", "", {}, {array: "target"})
        parts = (
            Binding(stored.buffer, min(stored.nbytes - start, _FILL_BYTES), start)
            for start in range(0, stored.nbytes, _FILL_BYTES)
        )
        calls = tuple(
            Call(pipeline, (x, pattern), (-(-x.nbytes // 1024), 1, 1), 256) for x in parts
        )
        batch.add(_Dispatches(batch, calls, (), (array,)), calls)

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        """Copy the elements of one array over those of another, of the same shape and dtype."""
        batch = self._open()
        old, new = self._stored(source, "the source"), self._stored(target, "the target")
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            kind = ShapeError if old.shape != new.shape else DTypeError
            raise kind(f"copy needs two arrays of one shape and dtype, got {source} and {target}")
        if source is not target:
            self._add("copy", "", {source: "source"}, {target: "target"})
            batch.add(_Copy(source, target))

    def run(self, executor: Executor, feeds: Feeds | None = None) -> Any:
        """Run an executor among the other commands, and apply its updates.

        It reads the device arrays in `feeds`, and writes the new ones that it returns, in the form
        of its outputs. Other feeds are captured now. Each run sees the updates of earlier ones.
        """
        batch = self._open()
        if not hasattr(executor, "pack"):
            raise ConfigError(f"run takes an sd.Executor, got {executor!r:.80}")
        self._require_device(executor.device, "the executor")
        runner = cast("GpuRunner", executor.runner)  # its device is the context's
        fed = runner.convert(feeds)
        ready = runner.prepare(fed)
        if ready.bound.waits:
            raise UnsupportedError(
                "a long while_loop reads its flag back, so it cannot be part of a context; give it "
                "a small max_steps, or run its executor by itself"
            )
        reads = {}
        for x in runner.signature.read:
            if isinstance(data := fed[x], DeviceArray):
                self._stored(data, f"the feed for {x.name!r}")
                reads[data] = f"feed {x.name!r}"
            else:  # every run of the executor has the same buffer for a feed
                fed[x] = self.device.array(data, x.dtype)
        with self._gpu.locked():
            results = runner.new_outputs(ready)
        self._add("run", "", reads, {y: f"output {n}" for n, y in enumerate(results)})
        unfilled = self._unfilled
        unfilled.update(results)
        for leaf in ready.bound.weights:
            assert leaf.cell is not None
            self._versions.setdefault(leaf, leaf.cell.version)

        def encode(commands: Commands) -> None:
            runner.encode(commands, ready, fed)
            runner.copy_outputs(commands, ready, fed, results)
            commands.on_submit(lambda: unfilled.difference_update(results))

        batch.add(encode)
        return executor.pack(results)

    def _open(self) -> Batch:
        if self._batch is None:
            raise ConfigError("a context works only inside `with device.context() as ctx:`")
        return self._batch

    def _add(
        self,
        verb: str,
        subject: str,
        reads: Mapping[DeviceArray, str],
        writes: Mapping[DeviceArray, str],
    ) -> None:
        name = f"{verb} {self._count + 1}{subject}"
        command = Command(name, user_location(), reads, writes)
        if error := self._hazards.conflict(command):
            if not self._auto_barriers:
                raise error
            self.barrier()
        self._hazards.add(command)
        self._count += 1
        self._used.update(reads, writes)
        self._written.update(writes)
        for array in writes:
            array.awaits = command

    def _stored(self, array: object, what: str) -> Stored:
        if not isinstance(array, DeviceArray):
            raise ConfigError(
                f"{what} must be a DeviceArray, as from device.array(), got {type(array).__name__}"
            )
        self._require_device(array.device, array)
        assert isinstance(array.data, Stored)
        return array.data if array in self._written else array.stored

    def _binding(self, kernel: ComputeKernel, declared: Declared, array: object) -> Binding:
        stored, limit = self._stored(array, f"{declared} of {kernel.name}"), self.device.info
        declared.require_dtype(stored.dtype, kernel.name)
        if stored.nbytes > limit.max_binding_bytes:
            raise LimitError(
                f"{declared} of {kernel.name} has {format_bytes(stored.nbytes)}, but {limit.name} "
                f"allows {format_bytes(limit.max_binding_bytes)} in one binding"
            )
        return Binding(stored.buffer, stored.nbytes or 16)  # WebGPU has no empty binding

    def _require_device(self, device: Device, what: object) -> None:
        if device is not self.device:
            raise DeviceError(
                f"{what} belongs to {device}, which is not the context's {self.device}; make it "
                "with the same sd.Device"
            )

    def _require_unchanged_weights(self) -> None:
        for leaf, version in self._versions.items():
            if leaf.cell is not None and leaf.cell.version != version:
                raise HazardError(
                    f"{leaf} was changed between a ctx.run that uses it and the end of the block, "
                    "when that run starts; change it outside the block, or by an executor's updates"
                )
