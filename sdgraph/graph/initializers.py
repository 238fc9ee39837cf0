"""Initialisers: how a parameter's first value is drawn. They are saved with it.

Fans are read with channels last: a shape is `(*window, inputs, outputs)`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sdgraph.base.dtypes import Array, DType, to_array
from sdgraph.base.errors import ShapeError
from sdgraph.graph.cell import LazyArray, pieces
from sdgraph.graph.config import NamedConfig, register_config

__all__ = [
    "Initializer",
    "constant",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "lecun_uniform",
    "normal",
    "ones",
    "orthogonal",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "zeros",
]

Fan = Literal["fan_in", "fan_out", "fan_avg"]
Distribution = Literal["normal", "uniform"]


@dataclass(frozen=True)
class Initializer(NamedConfig):
    """The base of initialisers. Define `draw`, and use `sd.register_config` so that it saves."""

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        """A new value, with all its randomness taken from `generator`."""
        raise NotImplementedError


@register_config("init.constant")
@dataclass(frozen=True)
class Constant(Initializer):
    """One value everywhere."""

    value: bool | int | float = 0

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return np.broadcast_to(self.value, shape)


@register_config("init.normal")
@dataclass(frozen=True)
class Normal(Initializer):
    """A normal distribution, drawn again wherever it is more than `cut` deviations out."""

    mean: float = 0.0
    std: float = 1.0
    cut: float = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("std", 0 <= self.std < math.inf, "finite and at least 0")
        self.require("cut", self.cut >= 0.1, "at least 0.1")

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = generator.standard_normal(shape, np.float32)
        parts = [values.reshape(-1)[start:stop] for start, stop in pieces(0, values.size)]
        while parts := [part for part in parts if (np.abs(part) > self.cut).any()]:
            for part in parts:
                outside = np.abs(part) > self.cut
                part[outside] = generator.standard_normal(int(outside.sum()), np.float32)
        values *= self.std
        values += self.mean
        return values


@register_config("init.uniform")
@dataclass(frozen=True)
class Uniform(Initializer):
    """A uniform distribution from `low` to `high`."""

    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("high", 0 <= self.high - self.low < math.inf, "finite and at least low")

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = generator.random(shape, np.float32)
        values *= self.high - self.low
        values += self.low
        return values


@register_config("init.variance_scaling")
@dataclass(frozen=True)
class VarianceScaling(Initializer):
    """A distribution around zero whose variance is `scale` over a fan."""

    scale: float = 1.0
    mode: Fan = "fan_in"
    distribution: Distribution = "normal"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require("scale", 0 < self.scale < math.inf, "positive")

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        *window, inputs, outputs = shape if len(shape) > 1 else (math.prod(shape),) * 2
        fans = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
        std = math.sqrt(self.scale / max(fans[self.mode] * math.prod(window), 1))
        if self.distribution == "normal":
            return Normal(0.0, std).draw(generator, shape)
        return Uniform(-std * math.sqrt(3), std * math.sqrt(3)).draw(generator, shape)


@register_config("init.orthogonal")
@dataclass(frozen=True)
class Orthogonal(Initializer):
    """A random matrix with orthonormal rows or columns, times `gain`."""

    gain: float = 1.0

    def draw(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        if len(shape) < 2:
            raise ShapeError(f"an orthogonal value needs at least 2 axes, got shape {shape}")
        rows, columns = math.prod(shape[:-1]), shape[-1]
        q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
        matrix: Array = q * np.sign(np.diagonal(r)) * self.gain
        return (matrix if rows >= columns else matrix.T).reshape(shape)


def draw_value(
    initializer: Initializer, generator: np.random.Generator, shape: tuple[int, ...], dtype: DType
) -> Array:
    """What `initializer` draws, as an array of `dtype` that nobody else refers to."""
    drawn = initializer.draw(generator, shape)
    if type(initializer) not in (Constant, Normal, Uniform, VarianceScaling):
        return to_array(drawn, dtype).copy()  # a user's may return an array that it keeps
    if drawn.dtype == dtype and drawn.flags.owndata:
        return drawn
    return LazyArray.of(drawn).astype(dtype).whole()


def constant(value: float) -> Initializer:
    """`value` everywhere."""
    return Constant(value)


def zeros() -> Initializer:
    """Zero everywhere."""
    return Constant(0)


def ones() -> Initializer:
    """One everywhere."""
    return Constant(1)


def normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """A normal distribution."""
    return Normal(mean, std)


def truncated_normal(mean: float = 0.0, std: float = 1.0) -> Initializer:
    """A normal distribution, cut off two deviations from the mean."""
    return Normal(mean, std, cut=2.0)


def uniform(low: float = 0.0, high: float = 1.0) -> Initializer:
    """A uniform distribution."""
    return Uniform(low, high)


def variance_scaling(
    scale: float = 1.0, mode: Fan = "fan_in", distribution: Distribution = "normal"
) -> Initializer:
    """A variance of `scale` over the fan that `mode` names."""
    return VarianceScaling(scale, mode, distribution)


def he_normal() -> Initializer:
    """Normal, with variance `2 / fan_in`: for layers before a relu."""
    return VarianceScaling(2.0, "fan_in", "normal")


def he_uniform() -> Initializer:
    """Uniform, with variance `2 / fan_in`: for layers before a relu."""
    return VarianceScaling(2.0, "fan_in", "uniform")


def glorot_normal() -> Initializer:
    """Normal, with variance `2 / (fan_in + fan_out)`."""
    return VarianceScaling(1.0, "fan_avg", "normal")


def glorot_uniform() -> Initializer:
    """Uniform, with variance `2 / (fan_in + fan_out)`."""
    return VarianceScaling(1.0, "fan_avg", "uniform")


def lecun_normal() -> Initializer:
    """Normal, with variance `1 / fan_in`."""
    return VarianceScaling(1.0, "fan_in", "normal")


def lecun_uniform() -> Initializer:
    """Uniform, with variance `1 / fan_in`."""
    return VarianceScaling(1.0, "fan_in", "uniform")


def orthogonal(gain: float = 1.0) -> Initializer:
    """Orthonormal rows or columns, with the last axis as the columns."""
    return Orthogonal(gain)
