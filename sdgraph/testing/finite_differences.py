"""Finite differences, with an estimate of their own error.

A step is chosen by the estimate of its own error, and never by how well it agrees with the gradient
under test.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sdgraph.base.dtypes import Array, float16, float32, float64
from sdgraph.graph.op import Variables
from sdgraph.graph.transform import keep, transform
from sdgraph.graph.variable import Variable
from sdgraph.graph.walk import needed_variables
from sdgraph.ops.layout.views import reshape
from sdgraph.runtime.devices import Device
from sdgraph.runtime.execution.feeds import Feeds
from sdgraph.testing.harness import Float64Evaluator, compiled, program_for, runs_on_numpy

#: Multiples of the step at which rounding and curvature are expected to balance.
_STEPS = (3.0, 1.0, 0.2, 0.03)


class Derivative(NamedTuple):
    """A directional derivative, with its truncation error (curvature, kinks) and rounding error."""

    value: float
    truncation: float
    rounding: float

    @property
    def error(self) -> float:
        """How far the true derivative may be from `value`."""
        return self.truncation + self.rounding if np.isfinite(self.value) else np.inf


class Differences:
    """Differentiates a weighted sum of `outputs` numerically, by shifting the variable `x`.

    It is evaluated in float64 where the ops allow, and otherwise on `device` as it was declared.

    Attributes:
        precision: the relative rounding error of an evaluation.
        magnitude: the norm of the weighted elements.
    """

    def __init__(
        self,
        outputs: Variables,
        weights: Sequence[Array],
        x: Variable,
        value: Array,
        feeds: Feeds | None,
        device: Device,
        training: bool,
    ) -> None:
        self._weights = np.concatenate([weight.ravel() for weight in weights])
        shift = x.graph.add_leaf("constant", "shift", value.shape, x.dtype, np.zeros_like(value))
        shifted = {x: x + reshape(shift, x.shape)}
        program = program_for(transform(outputs, keep, shifted, updates=False))
        origin = np.zeros(value.shape)

        self._evaluate: Callable[[Array], Sequence[Array]]
        widened = Float64Evaluator(program, feeds, training) if runs_on_numpy(program) else None
        if widened and (precision := _precision(widened, shift, value)):
            self._evaluate = lambda moved: widened.run(shift, moved)
        else:
            run = compiled(program, device, feeds, training)
            precision = coarsest_precision(program.outputs)

            def evaluate(moved: Array) -> Sequence[Array]:
                assert shift.cell is not None
                shift.cell.write(np.array(moved, x.dtype))
                return run()

            self._evaluate = evaluate
        self.precision = precision
        self._centre = self._elements(origin)
        self.magnitude = norm((self._weights * self._centre)[np.isfinite(self._centre)])

    def slope(self, direction: Array) -> Derivative:
        """The derivative of the weighted sum along `direction`, which has the scale of `x`."""
        slopes = [self._slope(direction, n * self.precision ** (1 / 3)) for n in _STEPS]
        # The change from the step before shows what one step cannot: that it is too small to move
        # a rounded value, or that the function is odd about this point.
        judged = [
            new._replace(truncation=new.truncation + abs(new.value - old.value))
            if np.isfinite(old.value)
            else new
            for old, new in itertools.pairwise(slopes)
        ]
        return min(judged, key=lambda slope: slope.error)

    def _slope(self, direction: Array, step: float) -> Derivative:
        centre = self._centre
        with np.errstate(invalid="ignore"):  # an output may be infinite, as a masked logit is
            ahead, behind = (
                np.where(moved == centre, 0, moved - centre) * self._weights / step
                for moved in (self._elements(h * direction) for h in (step, -step))
            )
            rounding = 2 * self.precision * (self.magnitude + norm(ahead)) / step
            return Derivative(float(np.sum(ahead - behind)) / 2, norm(ahead + behind), rounding)

    def _elements(self, shift: Array) -> Array:
        return np.concatenate([np.ravel(y) for y in self._evaluate(shift)], dtype=float64)


def norm(array: Array) -> float:
    """The Euclidean length of all the elements."""
    return float(np.linalg.norm(np.ravel(array).astype(float64)))


def typical_size(array: Array) -> float:
    """The median magnitude of the finite elements that are not zero, or 1."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)].astype(float64))
    return float(np.median(sizes)) if sizes.size else 1.0


def coarsest_precision(outputs: Variables) -> float:
    """The machine epsilon of the narrowest float that goes into `outputs`."""
    variables = needed_variables(outputs)
    return max(float(np.finfo(x.dtype).eps) for x in variables if x.dtype.kind == "f")


def _precision(widened: Float64Evaluator, shift: Variable, value: Array) -> float | None:
    """The epsilon of a float64 run: float32's if a reference rounds, None if one refuses."""
    noise = np.random.default_rng(0).normal(size=(2, *value.shape)) * typical_size(value)
    try:
        first, second = (widened.run(shift, 1e-3 * each, everything=True) for each in noise)
    except (TypeError, ValueError, AssertionError):
        return None
    for one, other in zip(first, second, strict=True):
        moved = one[(one != other) & np.isfinite(one)]
        with np.errstate(over="ignore"):
            fits = [bool(np.all(moved == moved.astype(dtype))) for dtype in (float16, float32)]
        if fits == [False, True]:  # what fits a float16 too is taken for a step function's value
            return float(np.finfo(float32).eps)
    return float(np.finfo(float64).eps)
