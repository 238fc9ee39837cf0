"""The `only=` argument, which picks variables by identity, by name or by shell pattern."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from sdgraph.base.errors import ConfigError, UnknownNameError
from sdgraph.graph.registry import suggest
from sdgraph.graph.variable import Variable

Only: TypeAlias = Variable | str | Iterable[Variable | str]


def select_variables(
    candidates: Sequence[Variable], only: Only | None, what: str = "weight"
) -> list[Variable]:
    """The candidates that `only` picks, in their own order. None picks them all.

    An entry that matches nothing raises, and the message calls a candidate a `what`.
    """
    if only is None:
        return list(candidates)
    entries = [only] if isinstance(only, Variable | str) or not isinstance(only, Iterable) else only
    by_name = {x.name: x for x in candidates}
    picked = {x for entry in entries for x in _matches(entry, by_name, what)}
    return [x for x in candidates if x in picked]


def _matches(entry: object, by_name: Mapping[str, Variable], what: str) -> list[Variable]:
    if isinstance(entry, Variable):
        if by_name.get(entry.name) is not entry:
            raise UnknownNameError(f"only= has {entry}, which is not a {what} of this graph")
        return [entry]
    if not isinstance(entry, str):
        raise ConfigError(f"only= takes variables, names and shell patterns, got {entry!r:.80}")
    if entry in by_name:  # a name such as "w[0]" is not read as a pattern
        return [by_name[entry]]
    if found := [x for name, x in by_name.items() if fnmatchcase(name, entry)]:
        return found
    raise UnknownNameError(f"only= has {entry!r}, which matches no {what}{suggest(entry, by_name)}")
