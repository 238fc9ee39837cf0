"""A record describes one public function, and drives every generic test of it."""

import importlib
import itertools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import sdgraph as sd


@dataclass(frozen=True)
class Data:
    """Describes a random argument. Floats are spaced apart, so that no two tie."""

    shape: tuple
    dtype: str
    low: float
    high: float

    def draw(self, rng):
        if self.dtype == "bool":
            return np.asarray(rng.random(self.shape) < 0.5)
        if np.dtype(self.dtype).kind != "f":
            return np.asarray(rng.integers(self.low, self.high, self.shape, self.dtype))
        count = int(np.prod(self.shape))
        steps = (rng.permutation(count) + rng.uniform(0.2, 0.8, count)) / max(count, 1)
        return (self.low + steps * (self.high - self.low)).astype(self.dtype).reshape(self.shape)


def floats(*shape, low=-1.5, high=2.5, dtype="float32"):
    """The default range is off centre, or every sum would cancel to nearly nothing."""
    return Data(shape, dtype, low, high)


def ints(*shape, low=-9, high=10, dtype="int32"):
    return Data(shape, dtype, low, high)


def bools(*shape):
    return Data(shape, "bool", 0, 1)


class Case:
    """The arguments of one call. Each `Data` or NumPy array in them, at any depth, is fed."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs
        self.differentiable = True

    def values_only(self):
        """For inputs at which finite differences mean nothing: ties, kinks, NaN, infinity."""
        self.differentiable = False
        return self

    def call(self, function, convert):
        """`function`'s results as a list, with `convert` applied to each array argument."""
        rng = np.random.default_rng(0)

        def visit(item):
            if isinstance(item, Data | np.ndarray):
                return convert(item.draw(rng) if isinstance(item, Data) else item)
            if isinstance(item, dict):
                return {key: visit(value) for key, value in item.items()}
            return type(item)(map(visit, item)) if type(item) in (list, tuple) else item

        results = function(*visit(self.args), **visit(self.kwargs))
        return list(results) if isinstance(results, list | tuple) else [results]


@dataclass(frozen=True)
class Record:
    """A function, an oracle that shares no code with it, and the calls to try.

    The oracle gets the same arguments, with float arrays as float64. `symbolic` says whether the
    function takes symbolic sizes on every axis. `build` stands in for a function that cannot be
    called on the arguments as they are, such as one that needs `graph=`.
    """

    function: Callable
    oracle: Callable
    cases: list[Case]
    symbolic: bool = True
    build: Callable | None = None

    @property
    def name(self):
        return self.function.__name__


class Built:
    """One case, declared in a graph of its own."""

    def __init__(self, record, case, symbolic=False, wide=False):
        self.graph, self.feeds = sd.Graph(), {}
        numbers = itertools.count()

        def declare(array):
            # Equal sizes share a symbol, as they would in a user's graph.
            vary = symbolic and record.symbolic
            shape = tuple(f"n{size}" if vary and size != 1 else size for size in array.shape)
            dtype = "float64" if wide and array.dtype.kind == "f" else array.dtype
            name = f"x{next(numbers)}"
            self.feeds[name] = array.astype(dtype)
            return self.graph.placeholder(name, shape, dtype)

        self.outputs = case.call(record.build or record.function, declare)
        self.inputs = [x for x in self.graph.placeholders if x.dtype.kind == "f"]
        results = [y for y in self.outputs if y.dtype.kind == "f"]
        self.differentiable = case.differentiable and bool(self.inputs and results)

    def weighted_sum(self, variables):
        """A scalar that depends on every element of `variables`, each with a weight of its own."""
        rng, total = np.random.default_rng(1), 0
        variables = [y for y in variables if y.dtype.kind == "f"]
        for y, value in zip(variables, sd.run(variables, self.feeds, device="numpy"), strict=True):
            weight = self.graph.placeholder(f"weight{len(self.feeds)}", y.shape, y.dtype)
            self.feeds[weight.name] = rng.uniform(0.5, 1.5, value.shape)
            total = total + sd.sum(y * weight)
        return total

    def with_gradients(self):
        """The outputs, then the gradients of their weighted sum."""
        if not self.differentiable:
            return self.outputs
        total = self.weighted_sum(self.outputs)
        return self.outputs + sd.grad(total, self.inputs, allow_unused=True)


def all_records():
    """The records of every file in `records/`, by its name."""
    folder = Path(__file__).parent / "records"
    return {
        found.name: importlib.import_module(f"tests.ops.records.{found.name}").RECORDS
        for found in pkgutil.iter_modules([str(folder)])
    }


def assert_close(actual, expected):
    """Exact for integers. Floats may differ by rounding, at the scale of the largest finite one."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = {2: 4e-3, 4: 2e-5, 8: 1e-9}[actual.dtype.itemsize]
    with np.errstate(over="ignore"):
        expected = expected.astype(actual.dtype).astype(np.float64)
    scale = min(np.abs(expected[np.isfinite(expected)]).max(initial=0), 100)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale / 4)
