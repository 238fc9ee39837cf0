"""The output of a subcommand, as text and as JSON data."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import sdgraph as sd
from sdgraph.base.text_tables import printable


class Report(NamedTuple):
    """`data` is printed with `--json`, and otherwise `text`."""

    text: str
    data: Any
    passed: bool = True


def type_record(name: str, array: Any) -> dict[str, Any]:
    """The name, dtype and shape of a variable or an array. A symbolic size is text."""
    shape = [str(size) if isinstance(size, sd.Dim) else size for size in array.shape]
    return {"name": name, "dtype": str(array.dtype), "shape": shape}


def type_lines(label: str, records: Iterable[dict[str, Any]]) -> list[str]:
    """A line for each `type_record`."""
    return [
        printable(f"{label} {x['name']}: {x['dtype']} ({', '.join(map(str, x['shape']))})")
        for x in records
    ]
