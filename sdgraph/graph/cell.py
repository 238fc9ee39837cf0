"""The current value of a parameter, state or constant, wherever it lives.

A cell has a version and at most one replica for each device. A replica whose version is behind is
refreshed before it is used, so every executor sees the latest value.
"""

import threading
from typing import ClassVar, Protocol

import numpy as np

from sdgraph.base.dtypes import Array


class Replica(Protocol):
    """A copy of a cell's value on a device."""

    def read(self) -> Array:
        """Wait for the device, and return the value as a new array."""


class Cell:
    """A value that is either on the host, or on the one device that last changed it."""

    #: Keeps a version with its source. It is never held while waiting for a device.
    _lock: ClassVar[threading.RLock] = threading.RLock()
    _source: Array | Replica

    def __init__(self, array: Array) -> None:
        self.version = 0
        self.replicas: dict[object, Replica] = {}
        self.write(array)

    def read(self) -> Array:
        """The value, read-only. It never changes: an update makes a new array."""
        with self._lock:
            version, source = self.version, self._source
        if isinstance(source, np.ndarray):
            return source
        array = source.read()
        array.flags.writeable = False
        with self._lock:
            if version == self.version:
                self._source = array
        return array

    def write(self, source: Array | Replica) -> None:
        """Take ownership of an array as the new value, or make a replica the only current copy."""
        if isinstance(source, np.ndarray):
            source.flags.writeable = False
        with self._lock:
            self._source = source
            self.version += 1

    def update(self, source: Array | Replica, version: int) -> bool:
        """`write` what a run made from `version`, and say whether it did.

        A value that another thread has assigned since then stays, as if it came after the run.
        """
        with self._lock:
            current = version == self.version
            if current:
                self.write(source)
        return current
