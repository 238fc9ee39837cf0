"""The loop over epochs. However it ends, the step log holds exactly the steps that were applied."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sdgraph.base.interrupts import Uninterrupted
from sdgraph.train.distributed.ranks import Ranks
from sdgraph.train.loop.data import DataSource, IterableSource, ShortDataError
from sdgraph.train.loop.history import History
from sdgraph.train.loop.listeners import Listener
from sdgraph.train.loop.metric_sums import Measures
from sdgraph.train.loop.progress import Progress
from sdgraph.train.loop.step_log import EpochProgress, StepLog

if TYPE_CHECKING:
    from sdgraph.train.trainer import Trainer


@dataclass
class FitLoop:
    """One call of `fit`.

    Attributes:
        validate: called after an epoch's last step. It returns the validation's values, if any.
        stopping: set to end the loop after the current step.
    """

    trainer: Trainer
    log: StepLog
    ranks: Ranks
    source: DataSource
    measures: Measures
    validate: Callable[[], dict[str, float]]
    listeners: Sequence[Listener]
    progress: bool | None
    stopping: bool = False
    history: History = field(default_factory=History)

    def run(self, epochs: int) -> History:
        """Finish that many more epochs, unless it is stopped."""
        self.ranks.require_same(self.source)
        last = self.trainer.epoch + epochs
        with ExitStack() as ending:
            for listener in self.listeners:
                listener.on_fit_begin(self.trainer)
                ending.callback(listener.on_fit_end, self.trainer)
            ending.callback(self.log.synchronize)
            while self.trainer.epoch < last and not self._stopped():
                try:
                    self._epoch(f"epoch {self.trainer.epoch + 1}/{last}")
                except ShortDataError:
                    self.log.place = EpochProgress()
                    raise
        return self.history

    def _stopped(self) -> bool:
        self.stopping = bool(self.ranks.count(self.stopping))
        return self.stopping

    def _epoch(self, title: str) -> None:
        place, ranks = self._place(), self.ranks
        batches = self.source.batches(self.trainer.epoch, place.position, ranks.rank, ranks.size)
        wanted = False if ranks.rank else self.progress
        with closing(Progress(wanted, title, self.source.remaining(place.position))) as progress:
            for batch in ranks.in_lockstep(batches, place.position):
                step = self.log.step(batch, self.measures)
                progress.advance(self.measures.loss(place.sums))
                for listener in self.listeners:
                    listener.on_step_end(self.trainer, step)
                if self._stopped():
                    return
            self.log.synchronize()
            values = self.measures.values(place.sums) | self.validate()
            with Uninterrupted():
                self.log.finish_epoch(values)
                self.history.add(self.trainer.epoch, values)
            progress.finish(values)
        for listener in self.listeners:
            listener.on_epoch_end(self.trainer, dict(values))

    def _place(self) -> EpochProgress:
        place, source = self.log.place, self.source.description
        if place.source != source:
            if place.position:
                warnings.warn(
                    f"the unfinished epoch was over other data ({place.source}), so it starts "
                    f"again on this ({source})",
                    stacklevel=5,
                )
            self.log.place = place = EpochProgress(source)
        if isinstance(self.source, IterableSource) and isinstance(self.source.data, Iterator):
            self.source.taken = place.position if place.iterator is self.source.data else 0
            place.iterator = self.source.data
        return place
