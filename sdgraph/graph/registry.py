"""Tables of names, through which saved files find their ops and configs."""

import difflib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from sdgraph.base.errors import GraphError, UnknownNameError

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry(Generic[Entry]):
    """Classes or functions by name. Looking one up never imports anything."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._entries: dict[str, Entry] = {}

    def add(self, name: str, entry: Entry) -> None:
        """Register `entry`. Only the same definition, run again as in a notebook, replaces one."""
        if not isinstance(name, str) or not name:
            raise GraphError(f"a registered {self._what} needs a name, got {name!r}")
        old = self._entries.get(name, entry)
        if (old.__module__, old.__qualname__) != (entry.__module__, entry.__qualname__):
            raise GraphError(
                f"the {self._what} name {name!r} is taken by {old.__module__}.{old.__qualname__}"
            )
        self._entries[name] = entry

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise UnknownNameError(
                f"no {self._what} is registered as {name!r}{suggest(name, self._entries)}; "
                "if it is a custom one, import the module that defines it first"
            )
        return self._entries[name]

    def names(self) -> list[str]:
        """The registered names, sorted."""
        return sorted(self._entries)


def suggest(name: object, known: Any) -> str:
    """A hint at the one of the `known` names that was probably meant, or nothing."""
    close = difflib.get_close_matches(str(name), list(known)[:10_000], n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
