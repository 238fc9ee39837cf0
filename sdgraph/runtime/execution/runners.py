"""The two ways to run an executor's program: as plans on a wgpu device, and with NumPy."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Sizes
from sdgraph.base.dtypes import Array
from sdgraph.base.errors import LimitError
from sdgraph.base.shapes import evaluate_shape
from sdgraph.compiler.fusion.bindings import Bindings, extents_of
from sdgraph.compiler.fusion.build_kernel import failure_number
from sdgraph.compiler.fusion.fuse import fuse
from sdgraph.compiler.pipeline import lower, make_plan
from sdgraph.compiler.plan import Plan
from sdgraph.compiler.planning.schedule import Choice
from sdgraph.compiler.program import Program
from sdgraph.graph.kinds import CheckOp
from sdgraph.kernels.codegen.storage import to_stored
from sdgraph.runtime.device.arrays import DeviceArray
from sdgraph.runtime.device.check_status import Verdict, merged
from sdgraph.runtime.device.commands import Commands, Stored, Watched, staging_offsets
from sdgraph.runtime.devices import Device
from sdgraph.runtime.execution.bound_plan import BoundPlan, Pool
from sdgraph.runtime.execution.device_weights import status_of
from sdgraph.runtime.execution.feeds import Fed, Feeds, Signature
from sdgraph.runtime.execution.numpy_evaluator import check_failure, evaluate
from sdgraph.runtime.execution.profile import Profile, measure

#: The sets of sizes whose plans an executor keeps.
_KEPT_PLANS = 16


@contextmanager
def _collector_paused() -> Iterator[None]:
    """What planning makes is nearly all kept, so rescanning it would only cost a third more."""
    if not gc.isenabled():  # by the user, or by a thread that will enable it again
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Planner:
    """A program lowered for a kind of device, which makes a plan for any sizes.

    It is fused once, and again only for sizes at which a tensor outgrows a binding.
    """

    @_collector_paused()
    def __init__(
        self, declared: Program, training: bool, info: DeviceInfo, check_nan: bool = False
    ) -> None:
        self.program = lower(declared, training=training, check_nan=check_nan)
        self.signature = Signature(declared, self.program)
        self._info, self._extents = info, extents_of(self.program)
        self._fuse = lru_cache(_KEPT_PLANS)(partial(fuse, self.program))

    @_collector_paused()
    def plan(self, sizes: Sizes, choose: Choice | None = None) -> Plan:
        """The plan for the values of the symbols."""
        fused = self._fuse(Bindings.of(self._info, self._extents, sizes))
        return make_plan(fused, self._info, sizes, choose)


class Ready(NamedTuple):
    """A plan bound for one set of shapes, with where its outputs lie."""

    bound: BoundPlan
    outputs: list[Stored]


class GpuRunner:
    """Runs plans. A warm run does no graph work and makes no bind groups."""

    def __init__(self, planner: Planner, device: Device) -> None:
        self.planner, self._device, self._gpu = planner, device, device.gpu
        self.program = planner.program
        self._pool: Pool = weakref.WeakValueDictionary()
        self._ready: dict[Hashable, Ready] = {}
        self._preparing = threading.Lock()
        checks = [node for node in planner.program.all_nodes() if isinstance(node.op, CheckOp)]
        with self._gpu.locked():
            self._status = status_of(planner.program.graph, self._gpu)
        self._status.failures |= {failure_number(n): partial(check_failure, n) for n in checks}

    def run(self, feeds: Feeds | None, fetch: bool, repeat: int) -> list[Array] | list[DeviceArray]:
        """For a short run, one submission, and with `fetch` one wait."""
        fed = self.convert(feeds)
        ready = self.prepare(fed)
        with self._gpu.locked():
            # What can be refused comes first, since a long run is submitted as it is encoded.
            results = [] if fetch else self.new_outputs(ready)
            if fetch:
                self._gpu.staging(staging_offsets(ready.outputs)[-1])
            commands = Commands(self._gpu)
            self.encode(commands, ready, fed, repeat)
            if fetch:
                return commands.submit(ready.outputs, self._checks(fed))
            self.copy_outputs(commands, ready, fed, results)
            commands.submit()
            return results

    def profile(self, feeds: Feeds | None, rounds: int) -> Profile:
        """Time the dispatches, then put back the values that they updated."""
        fed, gpu = self.convert(feeds), self._gpu
        ready = self.prepare(fed)
        with gpu.locked():
            commands = Commands(gpu)
            self.encode(commands, ready, fed, repeat=0)
            updated = [weight.stored for weight in ready.bound.updated]
            kept = {stored: gpu.allocate(stored.nbytes) for stored in updated}
            for stored, copy in kept.items():
                commands.copy(stored.buffer, copy, stored.nbytes)
            commands.submit([self._status.word], self._checks(fed))  # the copies must be sure
            try:
                return measure(gpu, ready.bound, rounds)
            finally:
                for stored, copy in kept.items():
                    commands.copy(copy, stored.buffer, stored.nbytes)
                commands.submit()
                gpu.write(self._status.word.buffer, np.zeros(1, np.int32))

    def convert(self, feeds: Feeds | None) -> Fed:
        """The feeds as host arrays, or as arrays on this device."""
        return {
            x: data.numpy()
            if isinstance(data, DeviceArray) and data.device is not self._device
            else data
            for x, data in self.planner.signature.convert(feeds).items()
        }

    def prepare(self, fed: Fed) -> Ready:
        """The bound plan for the shapes of these feeds. Call it without holding the device."""
        key = tuple((id(x), data.shape) for x, data in fed.items())
        with self._preparing:
            ready = self._ready.pop(key, None) or self._bind(fed)
            self._ready[key] = ready
        for weight in ready.bound.weights.values():
            weight.fetch_if_stale()
        return ready

    def encode(self, commands: Commands, ready: Ready, fed: Fed, repeat: int = 1) -> None:
        """Add the run to `commands`. Host feeds take effect before the whole next submission."""
        bound = ready.bound
        bound.refresh()
        for x in self.planner.signature.read:
            data, target = fed[x], bound.handles[bound.plan.leaves[x]]
            if isinstance(data, DeviceArray):
                commands.copy(data.stored.buffer, target, data.stored.nbytes)
            else:
                self._gpu.write(target, to_stored(data))
        if bound.updated:
            self._status.inherit(commands, self._checks(fed))
        for _ in range(repeat):
            bound.encode(commands)

    def new_outputs(self, ready: Ready) -> list[DeviceArray]:
        """Arrays for the caller to keep, since the plan's own buffers are reused."""
        stored = (y._replace(buffer=self._gpu.allocate(y.nbytes)) for y in ready.outputs)
        return [DeviceArray(self._device, array) for array in stored]

    def copy_outputs(
        self, commands: Commands, ready: Ready, fed: Fed, targets: list[DeviceArray]
    ) -> None:
        """Fill the arrays of `new_outputs` after a run, and tell them of its checks."""
        verdicts = [Verdict(self._status, commands)] if ready.bound.has_checks else []
        checks = merged(self._checks(fed), verdicts)
        for source, target in zip(ready.outputs, targets, strict=True):
            commands.copy(source.buffer, target.stored.buffer, source.nbytes)
            target.checks = checks

    def _checks(self, fed: Fed) -> frozenset[Watched]:
        """The checks on which the results of a run with these feeds depend."""
        return merged(
            [self._status], *(x.checks for x in fed.values() if isinstance(x, DeviceArray))
        )

    def _bind(self, fed: Fed) -> Ready:
        program = self.program
        sizes = self.planner.signature.sizes({x: data.shape for x, data in fed.items()})
        plan = self.planner.plan(sizes, self._device.choose_schedule)
        if len(self._ready) >= _KEPT_PLANS:
            del self._ready[next(iter(self._ready))]
        with self._gpu.locked():
            try:
                bound = BoundPlan(plan, self._gpu, self._pool, self._status)
            except LimitError:  # the plans for other sizes may be what fills the memory
                self._ready.clear()
                bound = BoundPlan(plan, self._gpu, self._pool, self._status)
        outputs = [
            Stored(bound.handles[buffer], evaluate_shape(y.shape, sizes), y.dtype)
            for y, buffer in zip(program.outputs, plan.outputs, strict=True)
        ]
        return Ready(bound, outputs)


class NumpyRunner:
    """Runs the program with NumPy. It gives the same results and errors, without shaders."""

    def __init__(self, declared: Program, training: bool, device: Device) -> None:
        self._device = device
        self.program = lower(
            declared, training=training, for_numpy=True, check_nan=device.check_nan
        )
        self._signature = Signature(declared, self.program)

    def run(self, feeds: Feeds | None, fetch: bool, repeat: int) -> list[Array] | list[DeviceArray]:
        """Evaluate, then apply the updates."""
        program = self.program
        fed = {x: np.asarray(data) for x, data in self._signature.convert(feeds).items()}
        sizes = self._signature.sizes({x: data.shape for x, data in fed.items()})
        for _ in range(repeat):
            cells = [(x.cell, x.cell.version) for x in program.updates if x.cell]
            results = [np.array(y, order="C") for y in evaluate(program, fed, sizes)]
            outputs, values = results[: len(program.outputs)], results[len(program.outputs) :]
            for (cell, version), value in zip(cells, values, strict=True):
                cell.update(value, version)
        return outputs if fetch else [DeviceArray(self._device, output) for output in outputs]
