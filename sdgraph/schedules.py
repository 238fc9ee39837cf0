"""Learning rates that change as training goes on. Any optimiser's `lr` may be one.

A schedule is a formula of the number of updates made so far. That number lives on the device, so
a new rate costs no transfer and no compilation.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

from sdgraph import ops
from sdgraph.graph.config import Config, NamedConfig, register_config
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.runtime.executor import run

__all__ = ["Cosine", "Exponential", "OneCycle", "Schedule", "Step", "Warmup"]


@dataclass(frozen=True)
class Schedule(NamedConfig):
    """The base of schedules. Define `rate`, and use `sd.register_config` so that it saves."""

    def rate(self, count: Variable) -> Variable:
        """The rate of the next update, after `count` of them: a float scalar that starts at 0."""
        raise NotImplementedError(f"{type(self).__name__} must define rate")

    def __call__(self, count: int) -> float:
        """The rate after `count` updates, as a number."""
        return float(run(self.rate(Graph().constant(count, "float64")), device="numpy"))


Rate: TypeAlias = float | Schedule


def rate_at(lr: Rate, count: Variable) -> Variable:
    """A constant or scheduled rate, as a variable like `count`."""
    rate = lr.rate(count) if isinstance(lr, Schedule) else lr
    return rate if isinstance(rate, Variable) else count.graph.literal(rate, count.dtype)


def require_not_negative(config: Config, *names: str) -> None:
    """Check that each of the fields is a schedule, or a finite number of at least 0."""
    for name in names:
        value = getattr(config, name)
        valid = isinstance(value, Schedule) or 0 <= value < math.inf
        config.require(name, valid, "finite and at least 0")


def _half_cosine(start: float, end: float, fraction: Variable) -> Variable:
    """From `start` to `end`. The sine keeps its relative precision as the rate nears `end`."""
    left = 1 - ops.minimum(fraction, 1)
    return end + (start - end) * ops.square(ops.sin(math.pi / 2 * left))


@register_config("schedules.step")
@dataclass(frozen=True)
class Step(Schedule):
    """`lr`, multiplied by `gamma` after every `step_size` updates."""

    lr: float
    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "lr")
        self.require("step_size", self.step_size >= 1, "at least 1")
        self.require("gamma", 0 < self.gamma < math.inf, "finite and above 0")

    def rate(self, count: Variable) -> Variable:
        drops = ops.astype(count, "int32") // self.step_size
        return self.lr * ops.exp(ops.astype(drops, count.dtype) * math.log(self.gamma))


@register_config("schedules.exponential")
@dataclass(frozen=True)
class Exponential(Schedule):
    """`lr * gamma ** (count / steps)`: a smooth fall by the factor `gamma` in `steps` updates."""

    lr: float
    gamma: float
    steps: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "lr")
        self.require("gamma", 0 < self.gamma < math.inf, "finite and above 0")
        self.require("steps", self.steps >= 1, "at least 1")

    def rate(self, count: Variable) -> Variable:
        return self.lr * ops.exp(count * (math.log(self.gamma) / self.steps))


@register_config("schedules.cosine")
@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine from `lr` to `final` in `steps` updates, and `final` from then on."""

    lr: float
    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "lr", "final")
        self.require("steps", self.steps >= 1, "at least 1")

    def rate(self, count: Variable) -> Variable:
        return _half_cosine(self.lr, self.final, count / self.steps)


@register_config("schedules.warmup")
@dataclass(frozen=True)
class Warmup(Schedule):
    """A straight rise that reaches `lr` in `steps` updates. A schedule as `lr` starts only then."""

    lr: Rate
    steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "lr")
        self.require("steps", self.steps >= 1, "at least 1")

    def rate(self, count: Variable) -> Variable:
        rise = ops.minimum((count + 1) / self.steps, 1)
        return rise * rate_at(self.lr, ops.maximum(count - self.steps, 0))


@register_config("schedules.one_cycle")
@dataclass(frozen=True)
class OneCycle(Schedule):
    """The rates of PyTorch's `OneCycleLR`: up to `max_lr`, then down, each along half a cosine.

    It starts at `max_lr / div_factor`, and ends `final_div_factor` times lower than that.
    """

    max_lr: float
    total_steps: int
    pct_start: float = 0.3
    div_factor: float = 25.0
    final_div_factor: float = 1e4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_not_negative(self, "max_lr")
        self.require("total_steps", self.total_steps >= 1, "at least 1")
        self.require("pct_start", 0 <= self.pct_start < 1, "at least 0 and below 1")
        self.require("div_factor", self.div_factor > 0, "above 0")
        self.require("final_div_factor", self.final_div_factor > 0, "above 0")

    def rate(self, count: Variable) -> Variable:
        first, peak = self.max_lr / self.div_factor, self.pct_start * self.total_steps - 1
        fallen = (count - peak) / (self.total_steps - 1 - peak)
        fall = _half_cosine(self.max_lr, first / self.final_div_factor, fallen)
        if peak <= 0:
            return fall
        return ops.where(count < peak, _half_cosine(first, self.max_lr, count / peak), fall)
