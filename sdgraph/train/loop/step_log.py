"""The host's record of training, which lags the device so that it need not wait for each step.

Steps wait in a backlog until their results are read back together. Only then do they count toward
the epoch, so the record never includes a step that the device refused.

Another thread may save at any time, so the record changes only under the graph's lock.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sdgraph.base.errors import Error
from sdgraph.base.interrupts import Uninterrupted
from sdgraph.runtime.device.arrays import download_all
from sdgraph.serialization.snapshot import follow
from sdgraph.train.distributed.ranks import Ranks
from sdgraph.train.loop.data import Batch
from sdgraph.train.loop.history import History
from sdgraph.train.loop.metric_sums import Measures, Sums, add_sums
from sdgraph.train.step.stepper import Stepper

#: How far the host runs ahead. Each waiting run keeps its feeds in the driver's memory.
_MAX_RUNS, _MAX_BYTES = 64, 1 << 28


@dataclass
class Pending:
    """A batch that has been submitted. Its `sums` are filled in once its results are read back."""

    rows: int
    end: int
    results: list[Any]
    sums: Sums = field(default_factory=dict)


class Backlog:
    """Runs whose results have not been read."""

    def __init__(self) -> None:
        self.runs: list[Pending] = []
        self._bytes = 0

    def add(self, batch: Batch, results: list[Any]) -> Pending:
        """Add a run that has been submitted."""
        self.runs.append(Pending(batch.rows, batch.end, results))
        held = [*batch.feeds.values(), *results]
        self._bytes += sum(4 * math.prod(getattr(x, "shape", ())) for x in held)
        return self.runs[-1]

    @property
    def full(self) -> bool:
        """Whether it is time to wait for the device."""
        return len(self.runs) >= _MAX_RUNS or self._bytes >= _MAX_BYTES

    def read(self, refused: int = 0) -> list[Pending]:
        """Remove the runs, and return all but the last `refused`, with NumPy arrays as results."""
        runs, self.runs, self._bytes = self.runs[: max(len(self.runs) - refused, 0)], [], 0
        arrays = iter(download_all([x for run in runs for x in run.results]))
        for run in runs:
            run.results = [next(arrays) for _ in run.results]
        return runs


@dataclass
class EpochProgress:
    """How far an unfinished epoch has come. `source` is the description of its data."""

    source: str = ""
    position: int = 0
    sums: Sums = field(default_factory=dict)
    #: The iterator that has got this far, if the data is one. It need not be wound forward.
    iterator: object = None


class StepLog:
    """The history of the finished epochs, and the progress of the current one."""

    def __init__(self, stepper: Stepper, ranks: Ranks) -> None:
        self.history, self.place = History(), EpochProgress()
        self.stepper, self._ranks, self._backlog = stepper, ranks, Backlog()
        self._measures: Measures | None = None
        self._failure: Error | None = None
        self._lock = stepper.workspace.graph._lock
        follow(stepper.workspace.graph, self)

    def step(self, batch: Batch, measures: Measures) -> Mapping[str, float]:
        """Submit a step of the epoch. Its values are read back when someone looks at them."""
        with self._lock.held():
            if measures is not self._measures or self._failure:
                self.synchronize()
                self._measures = measures
            with Uninterrupted():
                results = self.stepper.step(batch.feeds, batch.rows, measures, fetch=False)
                run = self._backlog.add(batch, results)
            if self._backlog.full or self._ranks.size > 1:
                self.synchronize()
        return StepValues(self, measures, run)

    def synchronize(self) -> None:
        """Call `catch_up`, then raise a failed check's error. For the training thread only."""
        with self._lock.held():
            self.catch_up()
            failure, self._failure = self._failure, None
        if failure:
            raise failure

    def catch_up(self) -> None:
        """Wait for the steps in the backlog, and record them. A failed check is kept for `fit`."""
        with self._lock.held():
            if not self._backlog.runs:
                return
            with Uninterrupted():
                submitted = self.stepper.steps
                try:
                    self.stepper.read_step_count()
                except Error as error:
                    self.stepper.read_step_count()
                    self._failure = error
                finally:
                    self._record(refused=submitted - self.stepper.steps)

    def _record(self, refused: int) -> None:
        assert self._measures is not None
        for run in self._backlog.read(refused):
            run.sums = self._ranks.combine(self._measures.sums(run.results, run.rows))
            add_sums(self.place.sums, run.sums)
            self.place.position = run.end

    def finish_epoch(self, values: Mapping[str, float]) -> None:
        """Record the epoch's results, and go to the start of the next."""
        with self._lock.held():
            self.history.add(len(self.history.epochs) + 1, values)
            self.place = EpochProgress()


class StepValues(Mapping[str, float]):
    """The loss and the metrics of one step. Reading one waits for the device."""

    def __init__(self, log: StepLog, measures: Measures, run: Pending) -> None:
        self._log, self._measures, self._run = log, measures, run

    def __getitem__(self, name: str) -> float:
        if not self._run.sums:
            self._log.synchronize()
        return self._measures.values({name: self._run.sums[name]})[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._measures.names)

    def __len__(self) -> int:
        return len(self._measures.names)
