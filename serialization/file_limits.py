"""The limits on a file's content, and the errors for files. Writers keep to the limits too."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sdgraph.base.errors import FormatError, LimitError, UnsupportedError

#: Set by safetensors. It bounds the graph's text.
MAX_HEADER_BYTES = 100_000_000
MAX_NODES = 1_000_000
#: Of JSON lists and objects, which bounds that of subgraphs and of symbolic dims.
MAX_DEPTH = 100
#: As in NumPy.
MAX_AXES = 64
#: Completes a sentence about a file or a graph.
TOO_DEEP = f"its subgraphs or properties are nested deeper than the limit of {MAX_DEPTH} levels"


class UnsupportedFileError(FormatError, UnsupportedError):
    """A file may be sound, but needs something that this process does not have."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put the file's name in the message of a `FormatError`."""
    try:
        yield
    except FormatError as error:
        if not str(error).startswith("cannot load "):  # an inner block knows the file better
            error.args = (f"cannot load {path}: {error}",)
        raise


def exceeded_limit(content: dict[str, Any]) -> str | None:
    """How the content of an `.sdg` file exceeds a limit, if it does."""
    nodes = content.get("nodes")
    if isinstance(nodes, list) and len(nodes) > MAX_NODES:
        return f"it has {len(nodes):,} nodes, and the limit is {MAX_NODES:,}"
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(item, dict | list | tuple)
        ]
        if not level:
            return None
    return TOO_DEEP


def require_axes(shape: Sized, name: str) -> None:
    """Raise `LimitError` for a shape with too many axes."""
    if len(shape) > MAX_AXES:
        raise LimitError(f"{name!r:.80} has {len(shape)} axes, and the limit is {MAX_AXES}")
