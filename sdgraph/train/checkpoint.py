"""Checkpoints: an `.sdg` file with a trainer's states, and a document from which it is rebuilt.

The trainer's nodes are not in the file. So saving and loading any number of times gives a file of
the same size, and the steps are built for the device and the ranks that load it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sdgraph.base.dims import Dim
from sdgraph.base.errors import ConfigError, FormatError, UnknownNameError
from sdgraph.graph.config import Config
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.optim import Optimizer
from sdgraph.serialization.paths import PathLike
from sdgraph.serialization.sdg.files import load_checkpoint, save_checkpoint
from sdgraph.train.annex import Annex
from sdgraph.train.loop.step_log import Journal, Place
from sdgraph.train.step.parameter_groups import Group
from sdgraph.train.step.stepper import BatchWeight, TrainerConfig
from sdgraph.train.step.updates import EMPTY_UPDATES

_Series = tuple[tuple[str, tuple[float, ...]], ...]


@dataclass(frozen=True)
class Document(Config):
    """All that a checkpoint has besides the graph. Variables are given by name."""

    loss: str
    scope: str
    groups: tuple[tuple[tuple[str, ...], Optimizer], ...]
    clip_norm: float | None
    accumulate: int
    precision: str
    states: tuple[str, ...]
    history: _Series
    source: str
    position: int
    sums: _Series
    weight: str | Dim | float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("position", self.position >= 0, "at least 0")
        self.require("history", len({len(x) for _, x in self.history}) <= 1, "of equal lengths")

    @property
    def config(self) -> TrainerConfig:
        """The trainer's settings."""
        return TrainerConfig(self.clip_norm, self.accumulate, self.precision)  # type: ignore[arg-type]

    def restore(self, annex: Annex, journal: Journal) -> None:
        """Check that a rebuilt trainer has taken over every state, and fill in its journal."""
        # A file may lack the count of empty updates, which then starts at 0.
        if different := sorted({*self.states, EMPTY_UPDATES} ^ set(annex.states)):
            raise FormatError(
                f"the optimiser has changed since the checkpoint was saved: only one of the two "
                f"has the states {different}"
            )
        names = [name for name, _ in self.history]
        for values in zip(*(series for _, series in self.history), strict=True):
            journal.finish_epoch(dict(zip(names, values, strict=True)))
        sums = {name: np.array(vector) for name, vector in self.sums}
        journal.place = Place(self.source, self.position, sums)


def write(
    path: PathLike,
    loss: Variable,
    weight: BatchWeight,
    groups: Sequence[Group],
    config: TrainerConfig,
    annex: Annex,
    journal: Journal,
) -> None:
    """Replace the file at `path`, or leave it as it was."""

    def extra() -> dict[str, Any]:
        place = journal.place
        properties = {
            "loss": loss.name,
            "weight": weight.name if isinstance(weight, Variable) else weight,
            "scope": annex.scope,
            "groups": [([x.name for x in some], optimizer) for some, optimizer in groups],
            **config.fields(),
            "states": list(annex.states),
            "history": list(journal.history.items()),
            "source": place.source,
            "position": place.position,
            "sums": [(name, vector.tolist()) for name, vector in place.sums.items()],
        }
        return {"trainer": Document.from_properties(properties).properties()}

    save_checkpoint(loss.graph, path, extra, set(annex.states.values()))


def read(path: PathLike) -> tuple[Graph, Document]:
    """The graph of a checkpoint, with the trainer's states in it, and its document."""
    graph, extra = load_checkpoint(path)
    if extra is None or "trainer" not in extra:
        raise FormatError(
            f"{path} holds a graph but no trainer; read it with sd.load, and make a new Trainer"
        )
    try:
        return graph, Document.from_properties(extra["trainer"], graph)
    except (ConfigError, UnknownNameError) as error:
        raise FormatError(f"cannot load the trainer in {path}: {error}") from None
