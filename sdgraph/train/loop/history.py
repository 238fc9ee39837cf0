"""The loss and the metrics of finished epochs."""

import math
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from sdgraph.base.errors import UnknownNameError
from sdgraph.base.optional_imports import import_extra


class History(dict[str, list[float]]):
    """A list for each name, with a value for each epoch: NaN where it was not measured.

    Attributes:
        epochs: the number of each epoch, counted from 1 over the trainer's whole life.
    """

    def __init__(self) -> None:
        self.epochs: list[int] = []

    def add(self, epoch: int, values: Mapping[str, float]) -> None:
        """Record an epoch."""
        for name in {**self, **values}:
            series = self.setdefault(name, [math.nan] * len(self.epochs))
            series.append(values.get(name, math.nan))
        self.epochs.append(epoch)

    def __missing__(self, name: str) -> NoReturn:
        raise UnknownNameError(f"the history has no {name!r}; it has {list(self)}")

    def __repr__(self) -> str:
        last = describe({name: series[-1] for name, series in self.items()})
        return f"<History: {len(self.epochs)} epochs{', ending with ' if last else ''}{last}>"

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each measure. With a `path`, it is saved there."""
        pyplot = import_extra("matplotlib.pyplot", "plot")
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self)) or ["loss"]
        figure, (panels,) = pyplot.subplots(
            1, len(names), figsize=(4.5 * len(names), 3.5), squeeze=False, layout="constrained"
        )
        for name, panel in zip(names, panels, strict=True):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                if key in self:
                    panel.plot(self.epochs, self[key], marker=".", label=label)
                    panel.legend()
            panel.set(xlabel="epoch", ylabel=name)
            panel.locator_params(axis="x", integer=True)
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure


def describe(values: Mapping[str, float]) -> str:
    """Named values as one line of text."""
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items())
