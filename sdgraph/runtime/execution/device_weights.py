"""What a graph keeps on a device: one copy of each weight, and the status word of its checks."""

from sdgraph.base.dtypes import Array
from sdgraph.base.shapes import static
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.kernels.codegen.storage import stored_bytes, to_stored
from sdgraph.runtime.device.check_status import Status
from sdgraph.runtime.device.commands import Commands, Stored
from sdgraph.runtime.device.gpu import Gpu


def status_of(graph: Graph, gpu: Gpu) -> Status:
    """The graph's status word on a device that the caller holds.

    Each graph has its own, so a failure in one neither stops another's updates nor is raised there.
    """
    if (Status, gpu) not in graph.attachments:
        graph.attachments[Status, gpu] = Status(gpu)
    status: Status = graph.attachments[Status, gpu]
    return status


class Weight:
    """A cell's replica on a device. Its buffer never changes, so bind groups can keep it."""

    def __init__(self, variable: Variable, gpu: Gpu) -> None:
        assert variable.cell is not None
        self._cell, self._gpu = variable.cell, gpu
        self._status = status_of(variable.graph, gpu)
        self._name, self._version = variable.name, -1
        (count,) = static((variable.size,))
        buffer = gpu.allocate(stored_bytes(count, variable.dtype))
        self.stored = Stored(buffer, static(variable.shape), variable.dtype)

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
        """Bring a newer value to the host. Call it before taking the device, to hold only one."""
        if self._is_stale:
            self._cell.read()

    def refresh(self) -> None:
        """Upload the cell's value, if this copy is behind."""
        if self._is_stale:
            version = self._cell.version
            self._gpu.write(self.stored.buffer, to_stored(self._cell.read()))
            self._version = version

    def mark_updated(self) -> None:
        """Note that a run has written the buffer."""
        self._gpu.note_write(self.stored.buffer)
        if self._cell.update(self, self._version):
            self._version += 1

    def read(self) -> Array:
        """Wait for the device, and return the value."""
        remedy = "assign it a value, or load a checkpoint"
        with self._gpu.locked():
            self.stored.buffer.period.require_done(f"the value of {self._name!r}", remedy)
            return Commands(self._gpu).submit([self.stored], [self._status])[0]

    @property
    def _is_stale(self) -> bool:
        return self._version != self._cell.version or self.stored.buffer.period.dropped
