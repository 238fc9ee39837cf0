"""How the host learns that a check on data has failed, and which results that spoils."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from sdgraph.base.dtypes import int32
from sdgraph.base.errors import Error
from sdgraph.runtime.commands import Stored, Watched
from sdgraph.runtime.gpu import Gpu


class Status:
    """The word in which the checks of one graph record a failure, on one device.

    It stays set until the next read-back, which raises its error, once, and clears it.

    Attributes:
        failures: makes the error for each number that a check may leave.
        unread: whether a check has run since the host last looked.
        clearings: how often it has been cleared.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.word = gpu, Stored(gpu.allocate(4), (), int32)
        self.failures: dict[int, Callable[[], Error]] = {}
        self.unread, self.clearings = False, 0

    def settle(self, number: int) -> Error | None:
        """The error for what the word was found to hold, if any."""
        self.unread = False
        if not number:
            return None
        self._gpu.write(self.word.buffer, np.zeros(1, int32))
        self.clearings += 1
        return self.failures[number]()


class Verdict:
    """A copy of a status word as one run left it, which stays with the arrays of that run.

    It is never cleared, so they raise however often they are read, and whoever saw the error first.
    """

    _count = itertools.count()

    def __init__(self, status: Status, gpu: Gpu) -> None:
        self.status, self.word = status, Stored(gpu.allocate(4), (), int32)
        self.clearings, self.order = status.clearings, next(self._count)
        self.unread = True

    def settle(self, number: int) -> Error | None:
        """The error for what the word was found to hold, if any."""
        self.unread = bool(number)
        return self.status.failures[number]() if number else None


def merged(*groups: Iterable[Watched]) -> frozenset[Watched]:
    """All that is in the groups, less the verdicts that add nothing, so that a chain stays short.

    Between two clearings a word never returns to 0, so the last verdict speaks for the others.
    """
    watched = set(itertools.chain(*groups))
    verdicts = sorted((x for x in watched if isinstance(x, Verdict)), key=lambda x: x.order)
    last = {(x.status, x.clearings): x for x in verdicts if x.unread}
    return frozenset(watched.difference(verdicts).union(last.values()))
