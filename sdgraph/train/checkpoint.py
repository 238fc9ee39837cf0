"""Checkpoints: an `.sdg` file with trainers' states, and for each a document that rebuilds it.

A trainer's nodes are not in the file, so its steps are built for the device and the ranks that load
it. The file's `extra` has one document as `"trainer"`, or a dict of them as `"trainers"`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sdgraph.base.dims import Dim
from sdgraph.base.errors import ConfigError, FormatError, UnknownNameError
from sdgraph.graph.config import Config
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.optim import Optimizer
from sdgraph.serialization.atomic_files import PathLike
from sdgraph.serialization.sdg.files import load_checkpoint, save_checkpoint
from sdgraph.train.loop.history import History
from sdgraph.train.loop.step_log import EpochProgress, StepLog
from sdgraph.train.step.parameter_groups import Group
from sdgraph.train.step.stepper import Setup, TrainerConfig
from sdgraph.train.step.updates import EMPTY_UPDATES

_Series = tuple[tuple[str, tuple[float, ...]], ...]


@dataclass(frozen=True)
class _Document(Config):
    """The JSON that describes a trainer. Its states are tensors named `<scope>/<state>`."""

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


class Saved(NamedTuple):
    """All that is read from a checkpoint to rebuild one trainer."""

    setup: Setup
    states: Mapping[str, Variable]
    history: History
    place: EpochProgress

    def require_states(self, states: Mapping[str, Variable]) -> None:
        """Raise unless the trainer that was built from it has the same states."""
        # A file may lack the count of empty updates, which then starts at 0.
        if different := sorted({*self.states, EMPTY_UPDATES} ^ set(states)):
            raise FormatError(
                f"the optimiser has changed since the checkpoint was saved: only one of the two "
                f"has the states {different}"
            )


def write(path: PathLike, logs: StepLog | Mapping[str, StepLog]) -> None:
    """Save the trainers that own these logs. If that fails, the old file stays whole."""
    several = logs if isinstance(logs, Mapping) else {"": logs}
    graph = next(iter(several.values())).stepper.workspace.graph
    for x in (x for log in several.values() for x in log.stepper.setup[:2]):
        # A loss or a weight that reads another trainer's gradient norm is saved once it has a name.
        if isinstance(x, Variable) and not (x.name in graph and graph[x.name] is x):
            x.rename(graph.names.generate("loss"))
    scopes = dict(zip(several, _free_scopes(graph), strict=False))
    states = {
        f"{scopes[key]}/{name}": state
        for key, log in several.items()
        for name, state in log.stepper.workspace.states.items()
    }

    def extra() -> dict[str, Any]:
        documents = {key: _encode(log, scopes[key]) for key, log in several.items()}
        return {"trainers": documents} if several is logs else {"trainer": documents[""]}

    save_checkpoint(graph, path, extra, states)


def read(path: PathLike, several: bool) -> dict[str, Saved]:
    """The trainers of a checkpoint, on a new graph. Unless `several`, the only key is `""`."""
    graph, extra, states = load_checkpoint(path)
    match extra, several:
        case {"trainer": document}, False:
            documents = {"": document}
        case {"trainers": dict(documents)}, True:
            pass
        case {"trainer": _}, True:
            raise FormatError(f"{path} holds one trainer; read it with sd.Trainer.load")
        case {"trainers": dict(documents)}, False:
            raise FormatError(
                f"{path} holds the trainers {list(documents)}; read it with sd.Trainer.load_all"
            )
        case _:
            raise FormatError(
                f"{path} holds a graph but no trainer; read it with sd.load, and make a new Trainer"
            )
    try:
        return {key: _decode(data, graph, states) for key, data in documents.items()}
    except (ConfigError, UnknownNameError) as error:
        raise FormatError(f"cannot load the trainer in {path}: {error}") from None


def _free_scopes(graph: Graph) -> Iterator[str]:
    variables = [*graph.leaves, *(output for node in graph.nodes for output in node.outputs)]
    taken = {x.name.partition("/")[0] for x in variables}
    names = (f"trainer_{n}" if n > 1 else "trainer" for n in itertools.count(1))
    return (name for name in names if name not in taken)


def _encode(log: StepLog, scope: str) -> dict[str, Any]:
    loss, weight, groups, config = log.stepper.setup
    properties = {
        "loss": loss.name,
        "weight": weight.name if isinstance(weight, Variable) else weight,
        "scope": scope,
        "groups": [([x.name for x in some], optimizer) for some, optimizer in groups],
        **config.fields(),
        "states": list(log.stepper.workspace.states),
        "history": list(log.history.items()),
        "source": log.place.source,
        "position": log.place.position,
        "sums": [(name, vector.tolist()) for name, vector in log.place.sums.items()],
    }
    return _Document.from_properties(properties).properties()


def _decode(data: Any, graph: Graph, states: dict[str, Variable]) -> Saved:
    """Decode one trainer's document, and move its states out of `states`."""
    document = _Document.from_properties(data, graph)
    setup = Setup(
        graph[document.loss],
        graph[document.weight] if isinstance(document.weight, str) else document.weight,
        [Group([graph[name] for name in names], its) for names, its in document.groups],
        TrainerConfig(document.clip_norm, document.accumulate, document.precision),  # type: ignore[arg-type]
    )
    try:
        own = {name: states.pop(f"{document.scope}/{name}") for name in document.states}
    except KeyError as error:
        raise ConfigError(f"its state {error} is missing") from None
    history, names = History(), [name for name, _ in document.history]
    for values in zip(*(series for _, series in document.history), strict=True):
        history.add(len(history.epochs) + 1, dict(zip(names, values, strict=True)))
    sums = {name: np.array(vector) for name, vector in document.sums}
    return Saved(setup, own, history, EpochProgress(document.source, document.position, sums))
