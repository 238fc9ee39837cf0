"""The two ways to run an executor's program: as plans on a wgpu device, and with NumPy."""

from __future__ import annotations

import random
import threading
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import LimitError
from sdgraph.base.shapes import evaluate_shape
from sdgraph.compiler.fusion.build_kernel import failure_number
from sdgraph.compiler.pipeline import lower
from sdgraph.compiler.planner import Planner
from sdgraph.compiler.program import Program
from sdgraph.graph.kinds import CheckOp
from sdgraph.kernels.codegen.buffer_layout import to_stored
from sdgraph.runtime.device.arrays import DeviceArray
from sdgraph.runtime.device.check_status import Verdict, merged
from sdgraph.runtime.device.commands import Commands, Stored, Watched, staging_offsets
from sdgraph.runtime.execution.bound_plan import BoundPlan
from sdgraph.runtime.execution.buffer_pool import Pool
from sdgraph.runtime.execution.device_weights import move_weights, status_of
from sdgraph.runtime.execution.feeds import Fed, Feeds, Signature
from sdgraph.runtime.execution.numpy_evaluator import check_failure, evaluate
from sdgraph.runtime.execution.profile import Profile, measure

if TYPE_CHECKING:
    from sdgraph.runtime.devices import Device

#: An executor keeps plans for as many shapes as have this many dispatches in all, within bounds.
_KEPT_DISPATCHES, _FEWEST_PLANS, _MOST_PLANS = 1 << 14, 16, 1024


class Ready(NamedTuple):
    """A plan bound for one set of shapes, with where its outputs lie."""

    bound: BoundPlan
    outputs: list[Stored]


class GpuRunner:
    """Runs plans. A warm run does no graph work and makes no bind groups."""

    def __init__(self, planner: Planner, device: Device) -> None:
        self.planner, self._device, self._gpu = planner, device, device.gpu
        self.program = planner.program
        self.signature = Signature(planner.declared, planner.program)
        self._pool = Pool(self._gpu)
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
            self.encode(commands, ready, fed, repeat, alone=True)
            if fetch:
                fetched = commands.submit(ready.outputs, self._checks(fed))
            else:
                self.copy_outputs(commands, ready, fed, results)
                commands.submit()
            ready.bound.keep_derived()
            return fetched if fetch else results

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
            for x, data in self.signature.convert(feeds).items()
        }

    def prepare(self, fed: Fed) -> Ready:
        """The bound plan for the shapes of these feeds. Call it without holding the device."""
        key = tuple((id(x), data.shape) for x, data in fed.items())
        with self._preparing:
            ready = self._ready[key] = self._ready.get(key) or self._bind(fed)
        for weight in ready.bound.weights.values():
            weight.fetch_if_stale()
        return ready

    def encode(
        self, commands: Commands, ready: Ready, fed: Fed, repeat: int = 1, alone: bool = False
    ) -> None:
        """Add the run to `commands`. Host feeds take effect before the whole next submission.

        Unless it is `alone` there, an earlier command may change a weight, so nothing that was
        derived from weights is used again.
        """
        bound = ready.bound
        bound.refresh()
        for x in self.signature.read:
            data, target = fed[x], bound.handles[bound.plan.leaves[x]]
            if isinstance(data, DeviceArray):
                commands.copy(data.stored.buffer, target, data.stored.nbytes)
            else:
                self._gpu.write(target, to_stored(data))
        if bound.updated:
            self._status.inherit(commands, self._checks(fed))
        derive = not (alone and bound.derived_is_current())
        for done in range(repeat):
            bound.encode(commands, derive=derive and not done)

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
        sizes = self.signature.sizes({x: data.shape for x, data in fed.items()})
        plan = self.planner.plan(sizes)
        room = max(_KEPT_DISPATCHES // max(len(plan.dispatches), 1), _FEWEST_PLANS)
        if len(self._ready) >= min(room, _MOST_PLANS):
            # Dropping the oldest would make every run a miss, in a cycle that is one too long.
            del self._ready[random.SystemRandom().choice(list(self._ready))]
        move_weights(plan, self._gpu)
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
