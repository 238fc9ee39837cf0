"""Decides which optimiser trains which parameter. No parameter has two."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from sdgraph.base.errors import ConfigError, GraphError
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.optim import Optimizer


class Group(NamedTuple):
    """Parameters that share an optimiser."""

    parameters: list[Variable]
    optimizer: Optimizer


def parameter_groups(graph: Graph, optimizer: Any, parameters: Any) -> list[Group]:
    """The groups that a trainer's `optimizer` and `parameters` arguments ask for."""
    chosen = None if parameters is None else _as_parameters(graph, parameters)
    if isinstance(optimizer, Optimizer):
        groups = [Group(graph.parameters if chosen is None else chosen, optimizer)]
    elif isinstance(optimizer, list | tuple) and all(map(_is_pair, optimizer)):
        groups = [Group(_as_parameters(graph, some), each) for some, each in optimizer]
    else:
        raise ConfigError(
            "optimizer must be an optimiser, like sd.optim.Adam(), or a list of "
            f"(parameters, optimiser) pairs, got {optimizer!r:.200}"
        )
    counts = Counter(parameter for group in groups for parameter in group.parameters)
    if repeated := [parameter.name for parameter, count in counts.items() if count > 1]:
        raise ConfigError(f"each parameter can be listed only once, but these repeat: {repeated}")
    if chosen is not None and (missing := [each.name for each in chosen if each not in counts]):
        raise ConfigError(f"these of `parameters` are in no optimiser's group: {missing}")
    wanted = {each for each in (counts if chosen is None else chosen) if not each.frozen}
    if not wanted:
        raise ConfigError("there is no parameter to train; add one, or unfreeze one")
    kept = (Group([each for each in some if each in wanted], its) for some, its in groups)
    return [group for group in kept if group.parameters]


def _is_pair(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], Optimizer)


def _as_parameters(graph: Graph, given: Any) -> list[Variable]:
    several = isinstance(given, Iterable) and not isinstance(given, Variable | str)
    items = given.values() if isinstance(given, dict) else given if several else [given]
    found = [graph[item] if isinstance(item, str) else item for item in items]
    for item in found:
        if not isinstance(item, Variable) or item.kind != "parameter":
            raise GraphError(f"only parameters can be trained, not {item!r:.80}")
        if item.graph is not graph:
            raise GraphError(f"{item} belongs to another graph than the loss")
        item._refuse_if_packed("trained")
    return found
