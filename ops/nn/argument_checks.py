"""Checks of the arguments that several functions and layers take."""

from numbers import Integral

from sdgraph.base.dtypes import bool_
from sdgraph.base.errors import ConfigError
from sdgraph.graph.config import Config
from sdgraph.graph.graph import Graph
from sdgraph.graph.operands import as_variable
from sdgraph.graph.variable import Variable


def as_count(value: object, what: str) -> int:
    """An argument that must be a positive int."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ConfigError(f"{what} must be a positive int, got {value!r}")
    return int(value)


def as_training_flag(training: bool | Variable | None, graph: Graph) -> Variable:
    """A function's `training` as a bool scalar. None stands for the run's mode."""
    mode = graph.training if training is None else as_variable(training, graph)
    if (mode.shape, mode.dtype) != ((), bool_):
        raise ConfigError(f"training must be None, a bool or a bool scalar, got {training!r}")
    return mode


def require_rate(config: Config, name: str) -> None:
    """Raise `ConfigError` unless the field `name` is a probability."""
    config.require(name, 0 <= getattr(config, name) <= 1, "from 0 to 1")
