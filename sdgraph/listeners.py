"""Listeners, which `Trainer.fit` calls as it goes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sdgraph.train.trainer import Trainer

__all__ = ["Listener"]


class Listener:
    """The base of listeners. Override any of the methods; `trainer.stop()` ends the training."""

    def on_fit_begin(self, trainer: Trainer) -> None:
        """Called before the first step."""

    def on_step_end(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        """Called with a batch's loss and metrics. Only reading one of them waits for the device."""

    def on_epoch_end(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        """Called with the epoch's results, which `trainer.history` already has."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Called last, also after an error or Ctrl-C."""
