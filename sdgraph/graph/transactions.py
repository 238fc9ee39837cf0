"""What every graph-building call shares: it is all or nothing, and its errors say where.

Each change to a graph leaves an undo action in the current thread's journal. A call that raises
runs the actions that it left, so the graph is as it was.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from sdgraph.base.errors import Error
from sdgraph.base.user_location import user_location

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

_journal: ContextVar[list[Callable[[], object]] | None] = ContextVar("journal", default=None)


def on_failure(undo: Callable[[], object]) -> None:
    """Have `undo` called if the enclosing transaction fails."""
    journal = _journal.get()
    if journal is not None:
        journal.append(undo)


@contextmanager
def transaction(name: str = "", arguments: Iterable[object] = ()) -> Iterator[None]:
    """Undo the block's changes to graphs if it raises. Our errors are told of the call `name`."""
    outer = _journal.get()
    journal = [] if outer is None else outer
    token = _journal.set(journal)
    start = len(journal)
    try:
        yield
    except BaseException as error:
        while len(journal) > start:
            journal.pop()()
        if name and isinstance(error, Error):
            _explain(error, name, arguments)
        raise
    finally:
        _journal.reset(token)


def builder(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Make a public function that adds to a graph a transaction."""

    @functools.wraps(function)
    def build(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        with transaction(build.__name__, args):
            return function(*args, **kwargs)

    return build


def _explain(error: Error, name: str, arguments: Iterable[object]) -> None:
    """Rewrite the message. Of the calls made from one line of the user's, the outermost wins."""
    location = user_location()
    reason, first_location = vars(error).setdefault("_origin", (str(error), location))
    if location != first_location:
        return
    items = (item for each in arguments for item in (each if type(each) is list else [each]))
    inputs = [str(item) for item in items if hasattr(item, "node")][:8]
    lines = [f"{name}: {reason}", *(f"  input {text}" for text in inputs), f"  at {location}"]
    error.args = ("\n".join(lines),)
