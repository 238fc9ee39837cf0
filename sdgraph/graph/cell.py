"""The current value of a parameter, state or constant, wherever it lives.

A cell has a version and at most one replica for each device. A replica whose version is behind is
refreshed before it is used, so every executor sees the latest value.
"""

from typing import Protocol

import numpy as np

from sdgraph.base.dtypes import Array


class Replica(Protocol):
    """A copy of a cell's value on a device."""

    def read(self) -> Array:
        """Wait for the device, and return the value as a new array."""


class Cell:
    """A value that is either on the host, or on the one device that last changed it."""

    _source: Array | Replica

    def __init__(self, array: Array) -> None:
        self.version = 0
        self.replicas: dict[object, Replica] = {}
        self.write(array)

    def read(self) -> Array:
        """The value, read-only. It never changes: an update makes a new array."""
        version, source = self.version, self._source
        if isinstance(source, np.ndarray):
            return source
        array = source.read()
        array.flags.writeable = False
        if version == self.version:
            self._source = array
        return array

    def write(self, array: Array) -> None:
        """Take ownership of `array` as the new value."""
        array.flags.writeable = False
        self._source = array
        self.version += 1

    def changed_on(self, replica: Replica) -> None:
        """Note that a run has updated `replica`, which is now the only current copy."""
        self._source = replica
        self.version += 1
