"""A user's elementwise arithmetic keeps its written order on every driver, fused or not.

`+`, `-` and `*` are correctly rounded, so a chain of them has NumPy's bits. A quotient may be a few
units off. So the oracle takes each quotient from a kernel that does nothing else, checks it against
NumPy's, and goes on from there.
"""

import operator
import os

import numpy as np
import pytest

import sdgraph as sd

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SEEDS = range(300 if os.environ.get("SDGRAPH_TEST_ALL") else 6)
COUNT, CHAINS, STEPS = 512, 8, 7
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
#: Below this, a device may flush a float32 to zero.
FLUSHED = 5e-38


def numbers(rng, dtype, count):
    """Of every size; of sizes that cancel in part; and zeros, infinities and NaN."""
    info = np.finfo(dtype)
    wide = np.exp(rng.uniform(np.log(5 * float(info.tiny)), np.log(float(info.max)), count))
    near = rng.choice([1, 1, 3, 1000], count) + rng.choice([0, 1e-3, 1], count) * rng.random(count)
    special = rng.choice([0, 1, 2, np.inf, np.nan, info.max], count)
    sizes = np.choose(rng.choice(3, count, p=[0.45, 0.45, 0.1]), [wide, near, special])
    return (sizes * rng.choice([-1, 1], count)).astype(dtype)


def random_chain(rng, dtype):
    """Steps `(operator, other, swapped)`. `other` is a literal, or an earlier value's place."""
    return [
        (
            rng.choice(OPERATORS),
            int(rng.integers(3 + n)) if rng.random() < 0.5 else float(numbers(rng, dtype, 1)[0]),
            rng.random() < 0.3,
        )
        for n in range(STEPS)
    ]


def follow(chain, inputs, apply):
    """The inputs, then the result of each step, which combines the last value with another."""
    values = list(inputs)
    for function, other, swapped in chain:
        operands = [values[-1], values[other] if isinstance(other, int) else other]
        values.append(apply(function, *operands[:: -1 if swapped else 1]))
    return values


class Oracle:
    """NumPy, one step at a time. `trusted` are the elements that met no number near underflow."""

    def __init__(self, dtype, device):
        g = sd.Graph()
        self.dtype, self.trusted = dtype, np.ones(COUNT, bool)
        a, b = (g.placeholder(name, (COUNT,), dtype) for name in "ab")
        self.divide = sd.Executor(a / b, device=device)

    def __call__(self, function, *operands):
        a, b = (np.broadcast_to(np.asarray(x, self.dtype), COUNT) for x in operands)
        result, exact = function(a, b), np.abs(function(a.astype(float), b.astype(float)))
        if self.dtype == "float32":
            self.trusted &= ~((exact > 0) & (exact < FLUSHED))
        if function is operator.truediv:
            quotient = self.divide.run({"a": a, "b": b})
            tolerance = 6 * np.finfo("float32").eps if self.dtype == "float32" else 1e-3
            np.testing.assert_allclose(
                *(np.clip(x, -3.4e38, 3.4e38)[self.trusted] for x in (quotient, result)),
                rtol=tolerance,
                atol=np.finfo(self.dtype).smallest_subnormal,
            )
            return quotient
        if function is not operator.mul and 0 in [x for x in operands if isinstance(x, float)]:
            self.trusted &= result != 0  # x + 0 is x even for -0.0
        return result


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_chains_have_numpys_bits(g, seed, dtype):
    rng, device = np.random.default_rng(seed), sd.Device("wgpu")
    feeds = {g.placeholder(name, (COUNT,), dtype): numbers(rng, dtype, COUNT) for name in "xyz"}
    chains = [random_chain(rng, dtype) for _ in range(CHAINS)]
    built = [follow(chain, feeds, lambda function, a, b: function(a, b)) for chain in chains]
    fused = sd.run(sd.stack([values[-1] for values in built]), feeds, device=device)
    stored = sd.run(built[0], feeds, device=device)
    for number, chain in enumerate(chains):
        oracle = Oracle(dtype, device)
        expected = follow(chain, feeds.values(), oracle)[-1]
        for found in [fused[number], *([stored[-1]] if number == 0 else [])]:
            same = found.view(f"u{found.itemsize}") == expected.view(f"u{found.itemsize}")
            wrong = oracle.trusted & ~same & ~(np.isnan(found) & np.isnan(expected))
            rows = np.column_stack([*feeds.values(), found, expected])[wrong]
            assert not wrong.any(), f"{chain}\nx, y, z, found, expected\n{rows[:5]}"


def cross_entropy(xp, logit):
    p = 1 / (1 + xp.exp(-logit))
    return -(1 * xp.log(p + 1e-8) + 0 * xp.log(1 - p + 1e-8))


@pytest.mark.parametrize(
    ("formula", "at", "expected"),
    [
        (lambda xp, p: xp.log(1 - p + 1e-8), [1], -18.420681),
        (cross_entropy, [20], 0),
        (lambda xp, a: a * 1.38e-23 * 1.6e-19, [6e23], 1.3248e-18),
        (lambda xp, a: (a - 1e6) - 0.01, [1e6], -0.01),
        (lambda xp, a, b: (a + b) - a, [1e8, 3], 0),
        (lambda xp, a, b: xp.sum(xp.stack([a, b]), axis=0) - a, [1e8, 3], 0),
        (lambda xp, a, b: a * b - a * b, [1e30, 1e30], np.nan),
        (lambda xp, a, b: (a + b) - (b + a), [np.inf, 1], np.nan),
        (lambda xp, a: a + -a, [np.inf], np.nan),
        (lambda xp, a: a * 0, [np.nan], np.nan),
        (lambda xp, a: a * (a < 0), [np.inf], np.nan),
        (lambda xp, a, b: a * b + 1, [1 + 2**-12, -1 + 2**-12], 2**-24),
        (lambda xp, a, b: a * a - b, [1 + 2**-12, 1 + 2**-11], 0),
        (lambda xp, a: a / 3e38, [1.5e38], 0.5),
        (lambda xp, a: a / 2 + a / 2, [3e38], 3e38),
        (lambda xp, a: xp.median(xp.stack([a, a, a * 0]), axis=0), [3e38], 3e38),
    ],
)
def test_what_drivers_would_regroup_fuse_or_fold(g, device, formula, at, expected):
    feeds = {g.placeholder(f"x{n}", (4,)): np.full(4, x, "float32") for n, x in enumerate(at)}
    for found in sd.run(formula(sd, *feeds), feeds, device=device), formula(np, *feeds.values()):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_every_float16_survives_a_load_and_a_store(g, device):
    halves = np.arange(1 << 16, dtype=np.uint16).view("float16")
    x = g.placeholder("x", halves.shape, "float16")
    wide = x.astype("float32")
    found = sd.run([wide, x[::-1], x[1:], (wide * 2).astype("float16")], {x: halves}, device=device)
    for result, expected in zip(found, [halves, halves[::-1], halves[1:], halves * 2], strict=True):
        np.testing.assert_array_equal(result, expected)
        assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()
