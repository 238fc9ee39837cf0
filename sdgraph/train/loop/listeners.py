"""The base of listeners, and the built-in ones. They run on every rank; only the first writes."""

from __future__ import annotations

import csv
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import ConfigError, NotFiniteError
from sdgraph.base.optional_imports import import_extra
from sdgraph.base.user_location import user_location
from sdgraph.graph.variable import Variable
from sdgraph.serialization.atomic_files import FileInUseError, PathLike, as_path, replacing
from sdgraph.train.loop.data import require_count

if TYPE_CHECKING:
    from sdgraph.train.trainer import Trainer

__all__ = ["CSVLogger", "Checkpoint", "EarlyStopping", "Listener", "TensorBoard"]

Values = Mapping[str, float]
Mode = Literal["min", "max"]
#: A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Listener:
    """The base of listeners. Override any of the methods; `trainer.stop()` ends the training.

    Attributes:
        needs: the names of the epoch's values without which `fit` refuses to start.
    """

    needs: Sequence[str] = ()

    def on_fit_begin(self, trainer: Trainer) -> None:
        """Called before the first step."""

    def on_step_end(self, trainer: Trainer, values: Values) -> None:
        """Called with a batch's loss and metrics. Only reading one of them waits for the device."""

    def on_epoch_end(self, trainer: Trainer, values: Values) -> None:
        """Called with the epoch's results, which `trainer.history` already has."""

    def on_fit_end(self, trainer: Trainer) -> None:
        """Called last, also after an error or Ctrl-C."""


def as_listeners(listeners: Any, measured: Sequence[str]) -> list[Listener]:
    """One listener or several, checked now so that a mistake does not cost an epoch."""
    found = list(listeners) if isinstance(listeners, Iterable) else [listeners]
    for listener in found:
        if not isinstance(listener, Listener):
            raise ConfigError(f"a listener must be an sd.listeners.Listener, got {listener!r:.80}")
        if missing := [name for name in listener.needs if name not in measured]:
            raise ConfigError(
                f"{type(listener).__name__} needs {missing}, but fit measures only {measured}; "
                "pass it validation= or metrics="
            )
    return found


class _Monitor:
    """One of an epoch's values, as a cost: lower is better, and NaN is the worst."""

    def __init__(self, name: str, mode: Mode | None) -> None:
        if mode is None and not str(name).endswith("loss"):
            raise ConfigError(f"say whether {name!r} should rise or fall: mode='max' or mode='min'")
        if mode not in (None, "min", "max"):
            raise ConfigError(f"mode must be 'min' or 'max', got {mode!r}")
        self.name, self._sign = name, -1 if mode == "max" else 1

    def costs(self, trainer: Trainer) -> list[float]:
        """The cost of every finished epoch."""
        values = trainer.history[self.name]
        return [math.inf if math.isnan(value) else self._sign * value for value in values]


class EarlyStopping(Listener):
    """Stops after `patience` epochs in a row without an improvement of more than `min_delta`.

    Args:
        mode: whether lower or higher is better. It may be left out for a loss.
        restore_best: when `fit` ends, put back the best epoch's parameters and running statistics.

    Attributes:
        best_epoch: the number of the best epoch of this `fit`, if one has finished.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: Mode | None = None,
        restore_best: bool = False,
    ) -> None:
        if not min_delta >= 0:
            raise ConfigError(f"min_delta must be at least 0, got {min_delta!r}")
        self._monitor, self.needs = _Monitor(monitor, mode), [monitor]
        self._patience = require_count("patience", patience, 0)
        self._min_delta, self._restore_best = min_delta, restore_best
        self.best_epoch: int | None = None
        self._lowest = math.inf
        self._best: dict[Variable, Array] = {}

    def on_fit_begin(self, trainer: Trainer) -> None:
        self.best_epoch = None

    def on_epoch_end(self, trainer: Trainer, values: Values) -> None:
        cost = self._monitor.costs(trainer)[-1]
        if self.best_epoch is None or cost < self._lowest - self._min_delta:
            self.best_epoch, self._lowest = trainer.epoch, cost
            if self._restore_best:
                running = [x for x, _, trigger in trainer.graph.updates if x is not trigger]
                self._best = {x: x.value for x in [*trainer.parameters, *running]}
        elif trainer.epoch - self.best_epoch >= self._patience:
            trainer.stop()

    def on_fit_end(self, trainer: Trainer) -> None:
        with trainer.graph._lock.held():
            while self._best:
                variable, value = self._best.popitem()
                variable.value = value


class Checkpoint(Listener):
    """Saves the trainer after each epoch. `{epoch}` and `{steps}` in the path are filled in.

    Parameters that have turned NaN raise an error, and never replace an earlier checkpoint. If
    another program has the file open, it warns, and training goes on.

    Args:
        every: also save after every so many steps.
        monitor: save only an epoch in which this value is the best in the trainer's history.
        mode: whether lower or higher is better. It may be left out for a loss.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        every: int | None = None,
        monitor: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        if every is not None and monitor is not None:
            raise ConfigError("steps would overwrite the best epoch; use two Checkpoint listeners")
        self._path = str(as_path(path))
        self._every = None if every is None else require_count("every", every)
        self._monitor = None if monitor is None else _Monitor(monitor, mode)
        self.needs = [] if monitor is None else [monitor]
        self._unsaved: set[int] = set()
        try:
            self._path.format(epoch=0, steps=0)
        except (LookupError, ValueError, AttributeError, TypeError):
            raise ConfigError(
                f"braces in a path must hold epoch or steps, or be doubled, got {self._path!r}"
            ) from None

    def on_step_end(self, trainer: Trainer, values: Values) -> None:
        if self._every is not None and trainer.steps % self._every == 0:
            self._save(trainer)

    def on_epoch_end(self, trainer: Trainer, values: Values) -> None:
        *earlier, last = self._monitor.costs(trainer) if self._monitor else [0.0]
        # An epoch that could not be saved must not keep a later one from replacing a worse file.
        rivals = (cost for epoch, cost in enumerate(earlier, 1) if epoch not in self._unsaved)
        if all(last < cost for cost in rivals) and not self._save(trainer):
            self._unsaved.add(trainer.epoch)

    def _save(self, trainer: Trainer) -> bool:
        path = as_path(self._path.format(epoch=trainer.epoch, steps=trainer.steps))
        if names := [x.name for x in trainer.parameters if np.isnan(x.value).any()]:
            raise NotFiniteError(f"the parameters {names} are NaN, so {path} was not written")
        if trainer.rank == 0:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            trainer.save(path)
        except FileInUseError as error:
            _warn_unwritten(error, trainer)
            return False
        return True


class CSVLogger(Listener):
    """Keeps a CSV file equal to the trainer's history, so resuming repeats and drops no row.

    While another program has the file open, it warns, and catches up after a later epoch.
    """

    def __init__(self, path: PathLike) -> None:
        self._path = as_path(path)

    def on_epoch_end(self, trainer: Trainer, values: Values) -> None:
        if trainer.rank:
            return
        history = trainer.history
        names = ["'" + name if name.startswith(_FORMULA_STARTS) else name for name in history]
        rows = zip(history.epochs, *history.values(), strict=True)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with (
                replacing(self._path) as path,
                path.open("w", encoding="utf-8", newline="") as file,
            ):
                csv.writer(file).writerows([["epoch", *names], *rows])
        except FileInUseError as error:
            _warn_unwritten(error, trainer)


def _warn_unwritten(error: FileInUseError, trainer: Trainer) -> None:
    message = (
        f"{error.filename} was not written at step {trainer.steps}, and training goes on: "
        f"{error.strerror}"
    )
    warnings.warn_explicit(message, UserWarning, *user_location())


class TensorBoard(Listener):
    """Writes each epoch's results for TensorBoard, and with `every`, those of every nth step."""

    def __init__(self, folder: PathLike, *, every: int | None = None) -> None:
        self._module = import_extra("tensorboardX", "tensorboard")
        self._folder = str(folder)
        self._every = None if every is None else require_count("every", every)
        self._writer: Any = None

    def on_fit_begin(self, trainer: Trainer) -> None:
        if trainer.rank == 0:
            self._writer = self._module.SummaryWriter(self._folder)

    def on_step_end(self, trainer: Trainer, values: Values) -> None:
        if self._writer is not None and self._every and trainer.steps % self._every == 0:
            for name, value in values.items():
                self._writer.add_scalar(f"step/{name}", value, trainer.steps)

    def on_epoch_end(self, trainer: Trainer, values: Values) -> None:
        if self._writer is not None:
            for name, value in values.items():
                self._writer.add_scalar(name, value, trainer.epoch)
            self._writer.flush()

    def on_fit_end(self, trainer: Trainer) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
