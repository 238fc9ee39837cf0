"""The functions whose results have a size that depends on the data. Each names what to use."""

from collections.abc import Callable
from typing import NoReturn

from sdgraph.base.errors import UnsupportedError
from sdgraph.base.public_names import named

__all__ = [
    "argwhere",
    "bincount",
    "nonzero",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]

#: What to use in place of each function.
ALTERNATIVES: dict[str, str] = {}

_POSITIONS = "`sd.where(mask, x, fill)`, or `sd.argsort(~mask)` with `sd.count_nonzero(mask)`"
_COUNTS = "`sd.segment_sum(sd.ones_like(x), x, count)`"
_VALUES = "`sd.sort(x)`, in which `sd.diff` is not 0 where a new value starts"


def _refused(name: str, alternative: str) -> Callable[..., NoReturn]:
    def function(x: object, /, *args: object, **kwargs: object) -> NoReturn:
        raise UnsupportedError(
            f"{name}: the size of its result depends on the data, but a graph's sizes follow from "
            f"those of its feeds; use {alternative}, or fetch the array and call NumPy's {name}"
        )

    ALTERNATIVES[name] = alternative
    doc = f"Raises `UnsupportedError`, since sizes cannot be data. Use {alternative}."
    return named(function, name, doc)


argwhere = _refused("argwhere", _POSITIONS)
bincount = _refused("bincount", _COUNTS)
nonzero = _refused("nonzero", _POSITIONS)
unique = _refused("unique", _VALUES)
unique_all = _refused("unique_all", _VALUES)
unique_counts = _refused("unique_counts", _COUNTS)
unique_inverse = _refused("unique_inverse", "`sd.searchsorted(known_values, x)`")
unique_values = _refused("unique_values", _VALUES)
