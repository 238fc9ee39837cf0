"""Random graphs, built from recipes that hypothesis can shrink and that a test can keep.

An exact graph holds only small whole numbers, so every order of evaluation gives the same bits, in
every dtype. A smooth graph is float32, has no jumps, and is compared within rounding.
"""

import os
from random import Random
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import sdgraph as sd
from tests.properties.steps import STEPS, Unsuitable, cast, need

_SIZES = [1, 2, 3, 4, 4, 5, 6, 8, 12, 17, 32, 70, 260]
_MOST_ELEMENTS = 6000


def examples(quick, long):
    """Seeded and quick, or with SDGRAPH_TEST_ALL=1 long and different each time."""
    everything = os.environ.get("SDGRAPH_TEST_ALL") == "1"
    return settings(
        max_examples=long if everything else quick,
        derandomize=not everything,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


class Recipe(NamedTuple):
    """`seed` decides the leaves, outputs and updates. A step is a name and a seed of its own."""

    exact: bool
    seed: int
    steps: list


def step_names(exact):
    suitable = (None, "exact" if exact else "smooth")
    return [name for name, s in STEPS.items() if s.only in suitable for _ in range(s.weight)]


def recipes(exact):
    seeds = st.integers(0, 2**16)
    steps = st.tuples(st.sampled_from(step_names(exact)), seeds)
    return st.builds(Recipe, st.just(exact), seeds, st.lists(steps, min_size=6, max_size=24))


def numbered_recipe(number, exact=True):
    random, names = Random(number), step_names(exact)
    count = random.randint(6, 24)
    return Recipe(
        exact, number, [(random.choice(names), random.getrandbits(16)) for _ in range(count)]
    )


def with_a_row_of(xp, x, y):
    """`x` with its first row replaced by the last of `y`, through a scatter."""
    if not x.ndim or not x.size:
        return x
    rows = xp.broadcast_to(y, x.shape)[-1:]
    return np.concat([rows, x[1:]]) if xp is np else x.at[np.array([0])].set(rows)


class Sample:
    """The graph of a recipe, with the feeds and the expected results of two runs in a row.

    The runs have different symbolic sizes, and the second sees the updates of the first.

    Attributes:
        values: for each variable, the value that NumPy gives it in the first run.
    """

    def __init__(self, recipe):
        self.exact, self.graph = recipe.exact, sd.Graph()
        self._random, self._rng = Random(recipe.seed), np.random.default_rng(recipe.seed)
        self._functions, self._pool, self.values = {}, [], {}
        self._declare_leaves()
        for name, seed in recipe.steps:
            self._try(STEPS[name], Random(seed))
        self.updates = self._choose_updates()
        used = {x for _, operands in self._functions.values() for x in operands}
        ends = [y for y in self._pool[len(self.leaves) :] if y not in used]
        self.outputs = ends + self._random.sample(self._pool, 1)
        self.expected = []
        state = {x: self.values[x] for x in self.states}
        for feeds in self.feeds:
            values = {**state, **{self.graph[name]: data for name, data in feeds.items()}}
            for y in self._functions:
                values[y] = self._evaluate(y, values)
            state |= {x: values[new] for x, new in self.updates.items()}
            self.expected.append([values[y] for y in self.outputs] + list(state.values()))

    def check(self, run, graph=None):
        """Compare the results of `run(feeds)`, and the states after it, in both runs."""
        states = [(graph or self.graph)[x.name] for x in self.states]
        for x, original in zip(states, self.states, strict=True):
            x.value = self.values[original]
        for feeds, expected in zip(self.feeds, self.expected, strict=True):
            self.compare([*run(feeds), *(x.value for x in states)], expected)

    def compare(self, results, expected):
        for result, wanted in zip(results, expected, strict=True):
            if self.exact:
                np.testing.assert_array_equal(result, wanted, strict=True)
            else:
                assert result.shape == wanted.shape
                scale = np.abs(wanted).max(initial=1)
                np.testing.assert_allclose(result, wanted, rtol=0, atol=2e-4 * scale)

    def _declare_leaves(self):
        random = self._random
        # Few distinct sizes make for square shapes, in which a wrong axis goes unnoticed by types.
        sizes = [random.choice(_SIZES), *random.choices(_SIZES[:9], k=2)]
        symbols = {f"n{n}": (size, random.choice(_SIZES[:8])) for n, size in enumerate(sizes[:2])}
        choices = sizes + random.sample(sorted(symbols), random.randint(0, 2)) * 2
        dtypes = ["float32"] * 6 + ["float16", "int32", "int64"] * self.exact
        self.feeds, self.states, self._second = [{}, {}], [], {}
        for number in range(random.randint(2, 6)):
            stored = number % 2 == 1
            shape = random.choices(sizes if stored else choices, k=random.choice([1, 2, 2, 2, 3]))
            if number > 2 and random.random() < 0.5:
                like = self._pool[number - 2].shape
                shape = [size if isinstance(size, int) else str(size) for size in like]
            shapes = [[symbols[s][run] if s in symbols else s for s in shape] for run in (0, 1)]
            while np.prod(shapes[0]) > _MOST_ELEMENTS:
                shape, shapes = shape[1:], [each[1:] for each in shapes]
            dtype = random.choice(dtypes)
            first, second = (self._draw(each, dtype) for each in shapes)
            if stored:
                x = self.graph.state(f"state{number}", dtype=dtype, value=first)
                self.states.append(x)
            else:
                x = self.graph.placeholder(f"input{number}", shape, dtype)
                self.feeds[0][x.name], self.feeds[1][x.name] = first, second
            self._pool.append(x)
            self.values[x], self._second[x] = first, first if stored else second
        self.leaves = list(self._pool)

    def _draw(self, shape, dtype):
        data = self._rng.integers(-6, 7, shape) if self.exact else self._rng.normal(size=shape)
        return data.astype(dtype)

    def _pick(self, random, suits=lambda y: True):
        """Recent values make chains, and the others make sharing."""
        suitable = [y for y in self._pool if suits(y)]
        need(suitable)
        return random.choice(suitable[-2:] if random.random() < 0.55 else suitable)

    def _try(self, step, random):
        for _ in range(4):
            try:
                x = self._pick(random)
                function, *others = step(random, x, lambda suits: self._pick(random, suits))
                self._pool.append(self._apply(function, x, *others))
                return
            except Unsuitable:
                continue

    def _apply(self, function, *operands):
        """Bring the operands to one dtype and a safe range, and apply `function` to them."""
        dtype = operands[0].dtype if operands[0].dtype.kind in "fi" else np.dtype("int32")
        operands = [self._tamed(x, dtype) for x in operands]
        for values in (self.values, self._second):
            result = np.asarray(function(np, *(values[x] for x in operands)))
            need(0 < result.size <= _MOST_ELEMENTS and result.ndim <= 5)
            need(dtype != "float16" or np.abs(result.astype(float)).max() < 500)
        return self._add(function, *operands)

    def _tamed(self, x, dtype):
        largest = max(
            np.abs(values[x].astype(float)).max() for values in (self.values, self._second)
        )
        if not self.exact:
            # Not to exactly 1, where x and its powers tie, and a maximum of them has a kink.
            return x if largest < 8 else self._add(lambda xp, x: x / float(1.1 * largest), x)
        if largest > 30:
            return self._add(lambda xp, x: cast(xp, cast(xp, x, "int32") % 13 - 6, dtype), x)
        return x if x.dtype == dtype else self._add(lambda xp, x: cast(xp, x, dtype), x)

    def _add(self, function, *operands):
        y = function(sd, *operands)
        if y not in self.values:  # a view that changes nothing may be its operand
            self._functions[y] = function, operands
            for values in (self.values, self._second):
                values[y] = self._evaluate(y, values)
        return y

    def _evaluate(self, y, values):
        function, operands = self._functions[y]
        arrays = [values[x] for x in operands]
        wide = [a.astype(float) if a.dtype.kind == "f" else a for a in arrays]
        return np.asarray(function(np, *wide)).astype(y.dtype)

    def _choose_updates(self):
        random, updates = self._random, {}
        for x in self.states:

            def fits(y, x=x):
                pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
                return y.ndim <= x.ndim and all(theirs in (1, own) for own, theirs in pairs)

            ways = [
                (fits, lambda xp, x, y: x - y),
                (fits, lambda xp, x, y: xp.flip(x) + y),
                (fits, lambda xp, x, y: x + y - xp.max(x, axis=-1, keepdims=True)),
                (fits, lambda xp, x, y: xp.reshape(x.T, x.shape) if x.ndim == 2 else x * y),
                (fits, lambda xp, x, y: xp.broadcast_to(y, x.shape)),
                (fits, with_a_row_of),
                (lambda y, x=x: y.shape == x.shape and y.kind == "state", lambda xp, x, y: y),
                (lambda y, x=x: y.size == x.size, lambda xp, x, y: xp.reshape(y, x.shape)),
            ]
            if random.random() < 0.8:
                suits, function = random.choice(ways)
                y = self._tamed(self._pick(random, suits), x.dtype)
                updates[x] = self._add(function, x, y)
        return updates
