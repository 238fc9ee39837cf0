"""The table of converters. A converter is a function whose signature says what it needs.

- Positional parameters are the op's inputs, read as their annotations say: a `Variable`, a raw
  `Value` or `ValueList`, or one of the aliases below for numbers that must be known at import. An
  input that an older opset gave as an attribute is found there, under the same name.
- Keyword parameters are the op's attributes, in snake case and with the standard's defaults, or
  one of `graph`, `op_type`, `version` (of the op) and `outputs` (how many the node has).
  `**attributes` takes the rest, for a helper that names them.

An input or an attribute that the signature does not name is refused, unless it has its default.
So a later opset cannot add a meaning that is silently ignored.
"""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

from sdgraph.base.dims import Size
from sdgraph.base.errors import UnsupportedError
from sdgraph.graph.variable import Variable
from sdgraph.serialization.onnx.import_values import NotKnownError, Value, ValueList

Int: TypeAlias = Annotated[int, Value.number]
Ints: TypeAlias = Annotated[Sequence[int], Value.numbers]
Floats: TypeAlias = Annotated[Sequence[float], Value.numbers]
OneSize: TypeAlias = Annotated[Size, Value.element]
SizeList: TypeAlias = Annotated[Sequence[Size], Value.elements]

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Option = TypeVar("_Option")


class DeclinedError(UnsupportedError):
    """A converter does not cover this form of its op, so the standard's function body is tried."""


@dataclass(frozen=True)
class Converter:
    """A converter function, with what constant folding needs to know of its op.

    Attributes:
        folds: whether the op may be computed on the host, when its inputs are known.
        moves: the inputs whose elements the op only rearranges, so that they may be symbolic.
    """

    function: Callable[..., Any]
    folds: bool
    moves: slice

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def __call__(
        self,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        changed: set[str],
        context: Mapping[str, Any],
    ) -> list[Value | None]:
        """The op's outputs. `changed` names the attributes that are off their defaults."""
        unread = {_snake_case(name): value for name, value in attributes.items()}
        pending, arguments, keywords = list(inputs), [], {}
        for name, parameter in self._parameters.items():
            default = None if parameter.default is parameter.empty else parameter.default
            if parameter.kind is parameter.KEYWORD_ONLY:
                keywords[name] = unread.pop(name, context.get(name, default))
            elif parameter.kind is parameter.VAR_KEYWORD:
                keywords, unread = keywords | unread, {}
            elif parameter.kind is parameter.VAR_POSITIONAL:
                arguments += [_read(parameter, value) for value in pending]
                pending = []
            else:
                value = pending.pop(0) if pending else None
                given = unread.pop(name, default)
                arguments.append(given if value is None else _read(parameter, value))
        ignored = sorted(name for name in changed if _snake_case(name) in unread)
        if ignored or any(value is not None for value in pending):
            what = f"the attributes {ignored} are" if ignored else "its last inputs are"
            raise DeclinedError(f"{what} not supported")
        results = self.function(*arguments, **keywords)
        results = results if isinstance(results, list | tuple) else [results]
        return [Value.of(x) if isinstance(x, Variable) else x for x in results]


#: By the op's name, in the standard's default domain.
CONVERTERS: dict[str, Converter] = {}


def converts(
    *names: str, folds: bool = True, moves: slice = slice(0)
) -> Callable[[_Function], _Function]:
    """A decorator that enters a function as the converter of these ops. See `Converter`."""

    def enter(function: _Function) -> _Function:
        CONVERTERS.update(dict.fromkeys(names, Converter(function, folds, moves)))
        return function

    return enter


#: For `moves`: the usual case, where the first input is the data.
FIRST = slice(1)


def option(options: Mapping[Any, _Option], name: Any) -> _Option:
    """`options[name]`, for an attribute's value. One that is not listed is unsupported."""
    if name not in options:
        raise UnsupportedError(f"{name!r} is not supported, only {list(options)}")
    return options[name]


def _snake_case(name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", name).lower()


def _read(parameter: inspect.Parameter, value: Value | None) -> Any:
    annotation = parameter.annotation
    if type(None) in typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]
    if value is None or annotation in (Value, ValueList):
        return value
    try:
        return value.variable() if annotation is Variable else annotation.__metadata__[0](value)
    except NotKnownError as error:
        error.args = (f"its input {parameter.name!r}: {error}",)
        raise
