"""Configs: frozen dataclasses whose fields give the property map, equality and the saved form."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from sdgraph.base.dims import Dim, Size
from sdgraph.base.errors import ConfigError
from sdgraph.graph.config_values import Tagged, conform, decode, encode
from sdgraph.graph.registry import Registry, suggest


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of an op. Subclass it as a frozen dataclass.

    Values are checked against the fields' annotations. To check more, override `__post_init__`,
    call this one first, and use `require`.
    """

    def __post_init__(self) -> None:
        for name, annotation in _annotations(type(self)).items():
            self._set(name, _conform_field(type(self), name, getattr(self, name), annotation))

    def _set(self, name: str, value: object) -> None:
        """Put a field in its canonical form, during construction."""
        object.__setattr__(self, name, value)

    def require(self, name: str, condition: bool, requirement: str) -> None:
        """Raise a `ConfigError` that names the field and its value, unless `condition` holds."""
        if not condition:
            value = getattr(self, name)
            raise ConfigError(f"{type(self).__name__}.{name} must be {requirement}, got {value!r}")

    def fields(self) -> dict[str, Any]:
        """The values by field name, as they are."""
        return {name: getattr(self, name) for name in _annotations(type(self))}

    def properties(self) -> dict[str, Any]:
        """The values by field name, ready for JSON."""
        return {name: encode(value) for name, value in self.fields().items()}

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any], graph: object = None) -> Self:
        """The inverse of `properties`. Any symbolic dims will belong to `graph`."""
        if not isinstance(properties, Mapping):
            raise ConfigError(
                f"the properties of {cls.__name__} must be a dict, got {properties!r}"
            )
        known = _annotations(cls)
        values = {}
        for name, value in properties.items():
            if name not in known:
                raise ConfigError(
                    f"{cls.__name__} has no property {name!r} (given as {value!r})"
                    f"{suggest(name, known)}; it has {', '.join(known) or 'none'}"
                )
            values[name] = _conform_field(cls, name, decode(value, graph), known[name])
        missing = [
            field.name
            for field in dataclasses.fields(cls)
            if field.init and field.name not in values and field.default is field.default_factory
        ]
        if missing:
            raise ConfigError(f"{cls.__name__} needs a value for {', '.join(missing)}")
        return cls(**values)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return self.from_properties(self.fields() | changes) if changes else self

    def map_dims(self, change: Callable[[Dim], Size]) -> Self:
        """A copy with each symbolic dim changed."""

        def visit(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            if isinstance(value, Tagged):
                return value.map_dims(change)
            return change(value) if isinstance(value, Dim) else value

        return self.replace(**{k: visit(v) for k, v in self.fields().items() if _dims_in(v)})

    @classmethod
    def holds_sizes(cls) -> bool:
        """Whether a field is of a type that holds sizes of arrays."""
        return any(map(_holds_sizes, _annotations(cls).values()))

    def dims(self) -> list[Dim]:
        """The symbolic dims in the fields."""
        return _dims_in(tuple(self.fields().values()))

    def key(self) -> Hashable:
        """An identity that is stricter than `==`: it tells 0.0 from -0.0, and 1 from True."""
        return tuple(map(_exact, self.fields().values()))


@dataclasses.dataclass(frozen=True)
class NamedConfig(Config, Tagged):
    """A config that is saved with the name of its class, as initialisers and optimisers are."""

    tag: ClassVar[str] = "$config"
    registered_name: ClassVar[str]

    def to_json(self) -> Any:
        if "registered_name" not in vars(type(self)):
            raise ConfigError(f"{type(self).__name__} cannot be saved; use @sd.register_config")
        return [self.registered_name, self.properties()]

    @classmethod
    def from_json(cls, data: Any, graph: object) -> NamedConfig:
        match data:
            case [str(name), properties]:
                return _CONFIGS[name].from_properties(properties, graph)
        raise ConfigError(f"a saved config must be a name and properties, got {data!r:.80}")


_CONFIGS: Registry[type[NamedConfig]] = Registry("config")
_Named = TypeVar("_Named", bound=NamedConfig)
_AnyConfig = TypeVar("_AnyConfig", bound=Config)


def register_config(name: str) -> Callable[[type[_Named]], type[_Named]]:
    """A class decorator that lets an initialiser, optimiser or schedule be saved under `name`."""

    def register(cls: type[_Named]) -> type[_Named]:
        _CONFIGS.add(name, cls)
        cls.registered_name = name
        return cls

    return register


def resolve(kind: type[_AnyConfig], config: object, keywords: Mapping[str, Any]) -> _AnyConfig:
    """The config of a function that takes it as `config=`, as keywords, or as both."""
    if config is None:
        return kind.from_properties(keywords)
    if not isinstance(config, kind):
        raise ConfigError(f"config must be a {kind.__name__}, got {config!r}")
    return config.replace(**keywords)


def _read_annotations(cls: type) -> dict[str, Any]:
    """The type of each field that the constructor takes."""
    fields = {field.name: field.type for field in dataclasses.fields(cls) if field.init}
    if "__dataclass_fields__" not in vars(cls) and vars(cls).get("__annotations__"):
        raise ConfigError(f"{cls.__name__} must be decorated with @dataclass(frozen=True)")
    try:
        hints = typing.get_type_hints(cls)
    except NameError:  # an annotation names a local of the function that defined the class
        hints = {}
    return {name: hints.get(name, Any) for name in fields}


_annotations: Callable[[type], dict[str, Any]] = functools.cache(_read_annotations)


def _conform_field(cls: type, name: str, value: Any, annotation: Any) -> Any:
    try:
        return conform(value, annotation)
    except (ValueError, OverflowError) as error:
        reason = error if isinstance(error, ConfigError) else "is out of range"
        raise ConfigError(f"{cls.__name__}.{name} {reason}, got {value!r:.200}") from None


def _dims_in(value: Any) -> list[Dim]:
    if isinstance(value, tuple):
        return [dim for item in value for dim in _dims_in(item)]
    if isinstance(value, Tagged):
        return value.dims()
    return [value] if isinstance(value, Dim) else []


def _holds_sizes(annotation: Any) -> bool:
    return annotation is Dim or any(map(_holds_sizes, typing.get_args(annotation)))


def _exact(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_exact, value))
    if isinstance(value, bool | float | np.generic):
        return frozenset([repr(value)])
    if isinstance(value, Config):
        return _exact((type(value), value.key()))
    return value if isinstance(value, Hashable) else id(value)
