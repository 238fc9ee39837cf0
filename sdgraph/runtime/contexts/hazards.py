"""Tracks what the commands of a context have read and written since each array's last barrier."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sdgraph.base.errors import HazardError
from sdgraph.base.user_location import Location
from sdgraph.runtime.device.arrays import DeviceArray


@dataclass(frozen=True, eq=False)
class Command:
    """One call of a context. It has each array with the name that the call knows it by."""

    name: str
    location: Location
    reads: Mapping[DeviceArray, str]
    writes: Mapping[DeviceArray, str]

    def __str__(self) -> str:
        return f"{self.name} ({self.location.file}:{self.location.line})"


class Hazards:
    """The last reader and the last writer of each array, unless a barrier has followed them."""

    def __init__(self) -> None:
        self._readers: dict[DeviceArray, Command] = {}
        self._writers: dict[DeviceArray, Command] = {}

    def conflict(self, command: Command) -> HazardError | None:
        """The error to raise if `command` were to come next."""
        for arrays, earlier, hazard in (
            (command.reads, self._writers, "read-after-write"),
            (command.writes, self._readers, "write-after-read"),
            (command.writes, self._writers, "write-after-write"),
        ):
            for array, name in arrays.items():
                if (other := earlier.get(array)) is not None:
                    return HazardError(
                        f"{command} has a {hazard} hazard with {other} on {array}, which is its "
                        f"{name} and the other's {other.writes.get(array) or other.reads[array]}; "
                        "call ctx.barrier on that array between them, or use auto_barriers=True"
                    )
        return None

    def add(self, command: Command) -> None:
        """Note that `command` comes next."""
        self._readers.update(dict.fromkeys(command.reads, command))
        self._writers.update(dict.fromkeys(command.writes, command))

    def clear(self, arrays: Iterable[DeviceArray]) -> None:
        """Note a barrier on `arrays`, or with none, on every array."""
        for array in arrays or [*self._readers, *self._writers]:
            self._readers.pop(array, None)
            self._writers.pop(array, None)
