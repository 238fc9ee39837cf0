"""The JSON form of config values, and the check of a value against its field's annotation.

What JSON cannot say is a dict with one tag: `{"$float": "inf"}`, `{"$dim": ...}`, and the tags of
the `Tagged` classes.
"""

import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

import numpy as np

from sdgraph.base import dims
from sdgraph.base.dims import Atom, Dim, Quotient, Size, Symbol
from sdgraph.base.errors import ConfigError

_DECODERS: dict[str, Callable[[Any, object], Any]] = {}


class Tagged:
    """A class whose instances may be config values. It is registered under its `tag`."""

    tag: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "tag" in vars(cls):
            _DECODERS[cls.tag] = cls.from_json

    def to_json(self) -> Any:
        """Its content as JSON data, which is saved as `{tag: content}`."""
        raise NotImplementedError

    @classmethod
    def from_json(cls, data: Any, graph: object) -> Any:
        """The inverse of `to_json`, for use in `graph`."""
        raise NotImplementedError

    def dims(self) -> list[Dim]:
        """The symbolic dims in it."""
        return []

    def map_dims(self, change: Callable[[Dim], Size]) -> Any:
        """A copy with each symbolic dim changed."""
        return self


def encode(value: Any) -> Any:
    """`value` as strict JSON data."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Enum):
        return encode(value.value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, Dim):
        terms = sorted(value.terms.items(), reverse=True)  # so that equal dims give equal text
        return {"$dim": [[n, *map(_encode_atom, atoms)] for atoms, n in terms]}
    if isinstance(value, Tagged):
        return {value.tag: value.to_json()}
    if isinstance(value, np.dtype):
        return value.name
    raise ConfigError(
        f"{value!r} cannot be a property; use numbers, strings, bools, None and tuples of them, "
        "and pass arrays as inputs"
    )


def decode(data: Any, graph: object = None) -> Any:
    """The inverse of `encode`, with tuples for lists. Symbolic dims will belong to `graph`."""
    if isinstance(data, list | tuple):
        return tuple(decode(item, graph) for item in data)
    if not isinstance(data, Mapping):
        return data
    if len(data) != 1 or next(iter(data)) not in _DECODERS:
        raise ConfigError(f"a dict must have one of the tags {sorted(_DECODERS)}, got {data!r:.80}")
    ((tag, content),) = data.items()
    return _DECODERS[tag](content, graph)


def _encode_atom(atom: Atom) -> Any:
    if isinstance(atom, Symbol):
        return atom.name
    return ["floor" if isinstance(atom, Quotient) else "ramp", *map(encode, atom.operands)]


def _decode_dim(terms: Any, graph: object) -> Size:
    def size(data: Any) -> Size:
        found: Size = conform(decode(data, graph), Size)
        return found

    def factor(data: Any) -> Size:
        match data:
            case str():
                return dims.symbol(data, graph)
            case ["floor", numerator, denominator] if denominator != 0:
                return size(numerator) // size(denominator)
            case ["ramp", operand]:
                return dims.maximum(size(operand), 0)
        return size(data)

    if not isinstance(terms, list) or not all(isinstance(term, list) for term in terms):
        raise ConfigError(f"a symbolic dim must be a list of products, got {terms!r:.80}")
    return sum(math.prod(map(factor, term)) for term in terms)


def _decode_float(text: Any, graph: object) -> float:
    if text not in ("inf", "-inf", "nan"):
        raise ConfigError(f"a tagged float must be inf, -inf or nan, got {text!r:.80}")
    return float(text)


_DECODERS.update({"$dim": _decode_dim, "$float": _decode_float})


def conform(value: Any, annotation: Any) -> Any:
    """`value` as the type that `annotation` names: a list as a tuple, a NumPy int as an int."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if type(value) is annotation:
        return value
    if origin in (typing.Union, types.UnionType):
        if type(value) in arguments:
            return value
        for option in arguments:
            try:
                return conform(value, option)
            except ConfigError:
                continue
    elif origin is Literal:
        if isinstance(value, str | int | None) and value in arguments:
            return value
    elif (origin or annotation) in (tuple, list, Sequence):
        if isinstance(value, tuple | list | range) or np.ndim(value) == 1:
            fixed = origin is tuple and ... not in arguments
            kinds = arguments if fixed else [arguments[0] if arguments else Any] * len(value)
            if len(kinds) == len(value):
                return tuple(map(conform, value, kinds))
    elif annotation is Any or not isinstance(origin or annotation, type):
        return value
    else:
        found = _convert(value, origin or annotation)
        if found is not None:
            return found
    raise ConfigError(f"must be {_describe(annotation)}")


def _convert(value: Any, kind: type) -> Any:
    if isinstance(value, bool | np.bool_):
        return bool(value) if kind in (bool, object) else None
    if kind is int and isinstance(value, Integral):
        return int(value)
    if kind is float and isinstance(value, Real):
        return float(value)
    if issubclass(kind, Enum):
        return next((member for member in kind if value in (member, member.value)), None)
    if kind is np.dtype and isinstance(value, str):
        return np.dtype(value) if value in np.sctypeDict else None
    return value if isinstance(value, kind) else None


def _describe(annotation: Any) -> str:
    if typing.get_origin(annotation) is Literal:
        return "one of " + ", ".join(map(repr, typing.get_args(annotation)))
    text = annotation.__name__ if type(annotation) is type else str(annotation)
    return "of type " + text.replace("typing.", "").replace("sdgraph.base.dims.", "")
