"""What a graph keeps on a device: one copy of each weight, and the status word of its checks."""

import math
from contextlib import AbstractContextManager

from sdgraph.base.dtypes import Array
from sdgraph.compiler.plan import Plan
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.kernels.codegen.buffer_layout import stored_bytes, to_stored
from sdgraph.runtime.device.check_status import Status
from sdgraph.runtime.device.commands import Commands, Stored
from sdgraph.runtime.device.gpu import Gpu
from sdgraph.runtime.device.receipts import Period


def status_of(graph: Graph, gpu: Gpu) -> Status:
    """The graph's status word on a device that the caller holds.

    Each graph has its own, so a failure in one neither stops another's updates nor is raised there.
    """
    if gpu not in graph._statuses:
        graph._statuses[gpu] = Status(gpu)
    status: Status = graph._statuses[gpu]
    return status


def move_weights(plan: Plan, gpu: Gpu) -> None:
    """Move the weights that are new to a device, which the caller must not hold.

    Some drivers take all of a buffer's memory as it is made. If that memory is the host's, making
    every buffer first would hold the whole model twice. So each is made just before it is filled.
    """
    held = {leaf: buffer for leaf, buffer in plan.leaves.items() if buffer.role == "weight"}
    new = [leaf for leaf in held if not Weight.existing(leaf, gpu)]
    with gpu.locked():
        gpu.memory.reserve(sum(held[leaf].nbytes for leaf in new), "holding the weights")
    for leaf in new:
        with gpu.locked():
            weight = Weight.of(leaf, gpu)
        weight.fetch_if_stale()


class Weight:
    """A cell's replica on a device. Its buffer never changes, so bind groups can keep it.

    Attributes:
        version: the cell's version that the buffer holds, or -1 if it holds none.
        stored: the buffer, as a flat array of the units of the cell's format.
    """

    def __init__(self, variable: Variable, gpu: Gpu) -> None:
        assert variable.cell is not None
        self._cell, self._gpu = variable.cell, gpu
        self._status = status_of(variable.graph, gpu)
        self._name, self.version, self._updated = variable.name, -1, False
        count, format = math.prod(self._cell.shape), self._cell.format
        buffer = gpu.allocate(format.nbytes(count))
        self.stored = Stored(buffer, (format.length(count),), format.unit)

    @staticmethod
    def existing(variable: Variable, gpu: Gpu) -> "Weight | None":
        """The replica of `variable` on a device, if it has one."""
        found = variable.cell.replicas.get(gpu) if variable.cell else None
        return found if isinstance(found, Weight) else None

    @staticmethod
    def of(variable: Variable, gpu: Gpu) -> "Weight":
        """The replica of `variable` on a device that the caller holds."""
        weight = Weight.existing(variable, gpu) or Weight(variable, gpu)
        weight._cell.replicas[gpu] = weight
        return weight

    def fetch_if_stale(self) -> None:
        """Move a newer value here if it is large, and else bring it to the host for `refresh`.

        Call it before taking the device, to hold only one, and before encoding anything.
        """
        if self._cell.is_large:
            wanted = self._cell.version
            while self.version < wanted or self._is_lost:  # another device may take it first
                self._cell.move_to(self)
        elif self._is_stale:
            self._cell.units()

    def refresh(self) -> None:
        """Have the cell's value uploaded with the next submission, if this copy is behind.

        A large value that has changed since `fetch_if_stale` counts as changed after this run. It
        may be on another device, and to wait for that while holding this one could deadlock.
        """
        if self._is_lost or (self._is_stale and not self._cell.is_large):
            version = self._cell.version
            self._gpu.write(self.stored.buffer, to_stored(self._cell.units()))
            self.version, self._updated = version, False

    def mark_updated(self) -> None:
        """Note that a run has written the buffer."""
        self._gpu.note_write(self.stored.buffer)
        self._updated = True
        if self._cell.update(self, self.version):
            self.version += 1

    def locked(self) -> AbstractContextManager[None]:
        """Hold the device."""
        return self._gpu.locked()

    def download(self, start: int, stop: int) -> Array:
        """These units. If a run has updated them, this raises the error of a failed check."""
        remedy = "assign it a value, or load a checkpoint"
        self.stored.buffer.period.require_done(f"the value of {self._name!r}", remedy)
        watched = [self._status] if self._updated else []
        return Commands(self._gpu).submit([self._part(start, stop)], watched)[0]

    def upload(self, start: int, units: Array) -> None:
        """Write units, and wait for the receipt, which raises if the driver dropped the work."""
        self.version, self._updated = -1, False
        empty = self._part(start, start)
        self._gpu.write(empty.buffer, to_stored(units), empty.offset)
        empty.buffer.period = Period()  # losing this piece would not spoil the earlier ones
        Commands(self._gpu).submit([empty])

    def _part(self, start: int, stop: int) -> Stored:
        offset = stored_bytes(start, self.stored.dtype)
        return self.stored._replace(shape=(stop - start,), offset=offset)

    @property
    def _is_stale(self) -> bool:
        return self.version != self._cell.version or self._is_lost

    @property
    def _is_lost(self) -> bool:
        return self.version < 0 or self.stored.buffer.period.dropped
