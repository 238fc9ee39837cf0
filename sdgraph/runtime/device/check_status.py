"""How the host learns that a check on data has failed, and which results that spoils."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from sdgraph.base.dtypes import int32
from sdgraph.base.errors import Error
from sdgraph.runtime.device.commands import Commands, Stored, Watched
from sdgraph.runtime.device.gpu import Binding, Gpu

_INHERIT = """
@group(0) @binding(0) var<storage, read> verdict: u32;
@group(0) @binding(1) var<storage, read_write> status: u32;

@compute @workgroup_size(1)
fn main() {
    if (status == 0u) { status = verdict; }
}
"""


class Status:
    """The word in which the checks of one graph record a failure, on one device.

    It stays set until the next read-back, which raises its error, once, and clears it.

    Attributes:
        failures: makes the error for each number that a check may leave.
        unread: whether a check has run since the host last looked.
        clearings: how often it has been cleared.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.word = gpu, Stored(gpu.word(), (), int32)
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

    def inherit(self, commands: Commands, checks: Iterable[Watched]) -> None:
        """Copy the failure of any of `checks` into this word, so that it stops our updates too."""
        for verdict in (each for each in checks if isinstance(each, Verdict)):
            if verdict.status is self and verdict.clearings == self.clearings:
                continue  # the word still holds all that this copy of it does
            pipeline = self._gpu.pipeline(_INHERIT, ("read-only-storage", "storage"), "inherit")
            words = [Binding(x.word.buffer, x.word.nbytes) for x in (verdict, self)]
            commands.dispatch(pipeline, self._gpu.bind(pipeline, words), (1, 1, 1))
            self.failures |= verdict.status.failures
            self.unread = True


class Verdict:
    """A copy of a status word as one run left it, which stays with the arrays of that run.

    It is never cleared, so they raise however often they are read, and whoever saw the error first.
    """

    _count = itertools.count()

    def __init__(self, status: Status, commands: Commands) -> None:
        """Add the copy to `commands`, after the run."""
        self.status, self.word = status, Stored(commands.gpu.word(), (), int32)
        commands.copy(status.word.buffer, self.word.buffer, self.word.nbytes)
        self.clearings, self.order = status.clearings, next(self._count)
        self.unread = True

    def settle(self, number: int) -> Error | None:
        """The error for what the word was found to hold, if any."""
        self.unread = bool(number)
        return self.status.failures[number]() if number else None


def merged(*groups: Iterable[Watched]) -> frozenset[Watched]:
    """The union of the groups, without redundant verdicts, so that a chain of runs keeps few.

    Between two clearings a word never returns to 0, so the last verdict speaks for the others.
    """
    watched = set(itertools.chain(*groups))
    verdicts = sorted((x for x in watched if isinstance(x, Verdict)), key=lambda x: x.order)
    last = {(x.status, x.clearings): x for x in verdicts if x.unread}
    return frozenset(watched.difference(verdicts).union(last.values()))
