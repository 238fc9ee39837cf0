"""Compares gradients with finite differences. All that it builds is on an overlay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from sdgraph.autodiff import grad
from sdgraph.base.dtypes import Array, float32, float64
from sdgraph.base.errors import ConfigError, GradientError
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import graph_of
from sdgraph.graph.tape import Tape, on_overlay
from sdgraph.graph.variable import Variable
from sdgraph.graph.walk import Structure
from sdgraph.ops.layout.views import reshape
from sdgraph.ops.reductions.basic import sum as sum_
from sdgraph.runtime.devices import Device, as_device
from sdgraph.runtime.execution.feeds import Feeds
from sdgraph.testing.finite_differences import Differences, coarsest_precision, norm, typical_size
from sdgraph.testing.harness import compiled, failing_as_assertion, program_for, runs_as_shaders

_ORDINALS = {1: "gradient", 2: "second derivative", 3: "third derivative"}


def check_gradients(
    y: Any,
    wrt: Any,
    feeds: Feeds | None = None,
    order: int = 1,
    *,
    device: Any = None,
    training: bool = False,
    rtol: float | None = None,
) -> None:
    """Raise `AssertionError` unless the gradients of `y`, up to `order`, match finite differences.

    The gradients run on `device`, or on NumPy if shaders cannot run them. The differences are taken
    in float64 on NumPy where every op has a reference. The graph and its values do not change.

    Args:
        y: a float variable of any shape, or a list or dict of them.
        wrt: a float variable of any kind, or a list or dict of them.
        rtol: the error allowed, relative to the gradient's norm: by default 1e-3, or with float16
            in the graph 2e-2.
    """
    outputs, inputs = Structure(y, "y").variables, Structure(wrt, "wrt").variables
    if not isinstance(order, Integral) or order < 1:
        raise ConfigError(f"order must be an int of at least 1, got {order!r}")
    if not outputs or not inputs or any(v.dtype.kind != "f" for v in outputs + inputs):
        raise GradientError(f"y and wrt must be float variables, got {y!r:.200} and {wrt!r:.200}")
    graph = graph_of(*outputs, *inputs)
    check = _GradientCheck(feeds, as_device(device), training, rtol, np.random.default_rng(0))
    subject, named = ", ".join(repr(y.name) for y in outputs), {x: str(x) for x in inputs}
    with on_overlay(Tape.overlay(graph)):
        for n in range(1, order + 1):
            what = f"the {_ORDINALS.get(n, f'derivative of order {n}')} of {subject}"
            outputs = check.one_order(outputs, named, what)


@dataclass
class _GradientCheck:
    feeds: Feeds | None
    device: Device
    training: bool
    rtol: float | None
    rng: np.random.Generator

    def one_order(
        self, outputs: Variables, named: Mapping[Variable, str], what: str
    ) -> list[Variable]:
        """Check the gradients of a weighted sum of `outputs`, and return them."""
        inputs = list(named)
        values = self._run([*outputs, *inputs])
        # Unequal weights show what a plain sum hides: a transposed result, or that of a softmax.
        weights = [np.array(self._random_signed(y.shape), y.dtype) for y in values[: len(outputs)]]
        total: Any = sum(map(_weighted_sum, outputs, weights))
        with failing_as_assertion(f"{what} cannot be computed"):
            gradients: list[Variable] = grad(total, inputs, allow_unused=True)
            results = self._run(gradients)
        precision = coarsest_precision([*outputs, *gradients])
        device = self._device_for(outputs)
        for x, value, gradient in zip(inputs, values[len(outputs) :], results, strict=True):
            if value.size:
                function = Differences(
                    outputs, weights, x, value, self.feeds, device, self.training
                )
                self._compare(function, value, gradient, precision, f"{what} for {named[x]}")
        return gradients

    def _compare(
        self, function: Differences, value: Array, gradient: Array, precision: float, what: str
    ) -> None:
        if not np.isfinite(gradient).all():
            index = tuple(np.argwhere(~np.isfinite(gradient))[0].tolist())
            raise AssertionError(
                f"{what} is {gradient[index]} at {index}, where x is {value[index]}"
            )
        rtol = self.rtol or (2e-2 if precision > np.finfo(float32).eps else 1e-3)
        # Random signs find scattered errors. The gradient's own signs add up a small common one.
        directions = [self._random_signed(value.shape) * typical_size(value) for _ in range(3)]
        directions[0] = np.copysign(directions[0], gradient)
        for direction in directions:
            terms, slope = gradient.astype(float64) * direction, function.slope(direction)
            claimed = float(terms.sum())
            floor = 16 * precision * function.magnitude + slope.rounding
            noise = 100 * precision * norm(direction)
            if abs(claimed) <= noise and abs(slope.value) <= 1e-3 * noise:
                continue  # terms that cancel to zero leave their rounding errors
            scale = norm(terms) + abs(claimed)
            if not np.isfinite(slope.error) or slope.truncation > 10 * (scale + floor + noise):
                raise AssertionError(
                    f"{what} cannot be checked here, since the function jumps or is not finite "
                    "next to these inputs; use others"
                )
            if abs(claimed - slope.value) > rtol * scale + slope.truncation + floor:
                index, found = _worst_element(function, gradient, direction)
                raise AssertionError(
                    f"{what} is wrong: for a weighted sum of the outputs, element {index} is "
                    f"{gradient[index]:.6g}, but finite differences give {found:.6g}"
                )

    def _random_signed(self, shape: tuple[int, ...]) -> Array:
        return np.asarray(self.rng.uniform(0.5, 1, shape) * self.rng.choice([-1, 1], shape))

    def _device_for(self, outputs: Variables) -> Device:
        return self.device if runs_as_shaders(program_for(outputs)) else Device("numpy")

    def _run(self, outputs: Variables) -> Sequence[Array]:
        device = self._device_for(outputs)
        return compiled(program_for(outputs), device, self.feeds, self.training)()


def _weighted_sum(y: Variable, weight: Array) -> Variable:
    leaf = y.graph.add_leaf("constant", "weight", weight.shape, y.dtype, weight)
    return sum_(y * reshape(leaf, y.shape))


def _worst_element(
    function: Differences, gradient: Array, direction: Array
) -> tuple[tuple[int, ...], float]:
    """The index of a wrong element of `gradient`, found by bisection, and its finite difference."""

    def measure(positions: Array) -> tuple[float, float]:
        part = np.zeros(direction.shape)
        part.flat[positions] = direction.flat[positions]
        slope = function.slope(part).value
        return abs(slope - float(np.sum(gradient * part))), slope

    suspects = np.arange(direction.size)
    while len(suspects) > 1:
        suspects = max(np.array_split(suspects, 2), key=measure)
    index = tuple(map(int, np.unravel_index(suspects[0], direction.shape)))
    return index, measure(suspects)[1] / float(direction[index])
