"""The elementwise functions in every dtype, over the whole range of each, and at special values.

Results are stacked, so that a few shaders serve all the functions.
"""

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.records.elementwise import oracle_for

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NAN, INF = np.nan, np.inf
LARGEST, TINY = np.finfo("float32").max, np.finfo("float32").tiny
SPECIAL = [0, 1e-6, 0.5, 1, 1.5, 2, 2.5, 3, 10, 50, 87, 89.2, 1000, 2**24, LARGEST, INF, NAN]

#: The most error, in units in the last place. A driver may add that of its division, up to 2.5.
EXACT, CLOSE = 0.5, 6
UNARY = {
    **dict.fromkeys(
        ["abs", "ceil", "floor", "negative", "round", "sign", "square", "trunc"], EXACT
    ),
    **dict.fromkeys(
        ["acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "erf", "exp2", "log", "log10"],
        CLOSE,
    ),
    **dict.fromkeys(["log1p", "log2", "reciprocal", "rsqrt", "sin", "sqrt", "tan", "tanh"], CLOSE),
}
BINARY = {
    **dict.fromkeys(
        ["add", "copysign", "fmod", "maximum", "minimum", "multiply", "remainder", "subtract"],
        EXACT,
    ),
    **dict.fromkeys(["atan2", "divide", "floor_divide", "hypot"], CLOSE),
}
#: An exponential's argument is rounded, which adds two units for each factor of e in the result.
EXPONENTIALS = ["cosh", "erfc", "exp", "expm1", "sigmoid", "sinh"]


def sample(rng, dtype, count=2000):
    """Numbers of every size, and more of those near 0, near 1, and whole."""
    signs, top = rng.choice([-1, 1], count), np.log(float(np.finfo(dtype).max))
    parts = [
        signs * np.exp(rng.uniform(2 - top, top, count)),
        signs * (1 + rng.choice([-1, 1], count) * np.exp(rng.uniform(-16, 0, count))),
        *(rng.uniform(-limit, limit, count) for limit in (1, 12, 100)),
        rng.integers(-40, 40, count),
        rng.integers(1, 10**5, count) * np.pi / 2,
    ]
    return rng.permutation(np.concatenate(parts)).astype(dtype)


def pairs(edges, first, second):
    """Every pair of `edges`, then the two samples."""
    return np.r_[edges.repeat(edges.size), first], np.r_[np.tile(edges, edges.size), second]


def specials(dtype):
    return np.r_[SPECIAL, np.negative(SPECIAL)].astype(dtype)


def run_all(names, *arrays, device="wgpu"):
    """Each function's result, by name."""
    g = sd.Graph()
    feeds = {g.placeholder(f"x{n}", ("n",), x.dtype): x for n, x in enumerate(arrays)}
    results = [getattr(sd, name)(*feeds) for name in names]
    assert len({result.dtype for result in results}) == 1
    return dict(zip(names, sd.run(sd.stack(results), feeds, device=device), strict=True))


def assert_accurate(name, result, arrays, units):
    """Compare with float64. A device may flush whatever is near the subnormals to zero."""
    true = oracle_for(name)(*(x.astype(np.float64) for x in arrays))
    rounded = true.astype(result.dtype)
    second_largest = np.nextafter(np.finfo(result.dtype).max, 0, dtype=result.dtype)
    unit = np.spacing(np.minimum(np.abs(rounded), second_largest)).astype(np.float64)
    units = units(true) if callable(units) else units
    allowed = unit * (units if result.itemsize == 4 else 0.51) + 4 * TINY
    right = np.where(np.isfinite(rounded), np.abs(result - true) <= allowed, result == rounded)
    right |= np.isnan(result) & np.isnan(true)
    if name not in ("maximum", "minimum", "sign"):  # whose zeros may have either sign
        right &= (true != 0) | (np.signbit(result) == np.signbit(true))
    wrong = np.column_stack([*arrays, result, true])[~right]
    assert not wrong.size, f"{name}: arguments, result and true value\n{wrong[:5]}"


def growing(true):
    return CLOSE + 2 * np.abs(np.log(np.maximum(np.abs(true), TINY)))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_functions_of_one_float_are_accurate(rng, dtype):
    x = np.r_[specials(dtype), sample(rng, dtype)]
    if dtype == "float16":
        x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    for name, result in run_all([*UNARY, *EXPONENTIALS], x).items():
        assert_accurate(name, result, [x], UNARY.get(name, growing))


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_functions_of_two_floats_are_accurate(rng, dtype):
    a, b = pairs(specials(dtype), sample(rng, dtype), sample(rng, dtype))
    results = run_all([*BINARY, "pow", "logaddexp", "nextafter"], a, b)
    for name, units in BINARY.items():
        assert_accurate(name, results[name], [a, b], units)
    assert_accurate("pow", results["pow"], [a, b], lambda true: 10 + 2 * growing(true))
    np.testing.assert_array_equal(results["nextafter"], np.nextafter(a, b))
    tolerance = 4 * np.finfo(dtype).eps  # a result near 0 is a difference of two that are not
    np.testing.assert_allclose(results["logaddexp"], np.logaddexp(a, b), tolerance, tolerance)


@pytest.mark.kernels
def test_tests_and_comparisons_know_nan_and_infinity():
    a, b = pairs(specials("float32"), *[np.float32([])] * 2)
    tests = ["isnan", "isinf", "isfinite", "signbit", "logical_not"]
    comparisons = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]
    for names, arrays in ((tests, [a]), ([*comparisons, "isclose", "logical_xor"], [a, b])):
        for name, result in run_all(names, *arrays).items():
            np.testing.assert_array_equal(result, getattr(np, name)(*arrays), name)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_integers_are_exact(rng, dtype):
    info = np.iinfo(dtype)
    edges = [info.min, info.min + 1, -(2**32), -7, -3, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64]
    edges = [n for n in [*edges, 2**32, 2**40 + 1, info.max] if info.min <= n <= info.max]
    first, second = rng.integers(info.min, info.max, (2, 20_000), dtype)
    shifts = rng.integers(0, info.bits, (2, 20_000), dtype)
    a, b = pairs(np.array(edges, dtype), first >> shifts[0], second >> shifts[1])
    arithmetic = "add subtract multiply floor_divide remainder fmod maximum minimum"
    bits = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    for names, arrays in [
        (f"{arithmetic} {bits}", [a, b]),
        ("abs negative sign square bitwise_invert floor round", [a]),
        ("equal not_equal less less_equal greater greater_equal", [a, b]),
        ("pow", [a, b & info.max]),
    ]:
        for name, result in run_all(names.split(), *arrays).items():
            assert result.dtype in (dtype, bool)
            np.testing.assert_array_equal(result, getattr(np, name)(*arrays), name)


@pytest.mark.kernels
def test_bools():
    a, b = np.array([[0, 0, 1, 1, 1], [0, 1, 0, 1, 0]], bool)
    names = "add multiply maximum minimum bitwise_and bitwise_or bitwise_xor equal less not_equal"
    for name, result in run_all(names.split(), a, b).items():
        np.testing.assert_array_equal(result, getattr(np, name)(a, b), name)


@pytest.mark.kernels
def test_casts_between_all_dtypes(g, rng):
    wide = rng.integers(-(2**63), 2**63 - 1, 999) >> rng.integers(0, 63, 999)
    sources = [wide, wide.astype("int32"), wide.astype("uint8"), wide > 0]
    sources += [rng.uniform(0, 255, 999).astype(dtype) for dtype in ("float16", "float32")]
    feeds = {g.placeholder(f"x{n}", (999,), x.dtype): x for n, x in enumerate(sources)}
    dtypes = [x.dtype for x in sources]
    outputs = [sd.stack([x.astype(dtype) for x in feeds]) for dtype in dtypes]
    for dtype, result in zip(dtypes, sd.run(outputs, feeds), strict=True):
        np.testing.assert_array_equal(result, [x.astype(dtype) for x in sources])


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["numpy", "wgpu"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_float_saturates_when_it_becomes_an_integer(g, dtype, spec):
    x, info = g.placeholder("x", (6,)), np.iinfo(dtype)
    result = sd.run(x.astype(dtype), {x: [NAN, INF, -INF, 1e30, -1e30, -2.9]}, device=spec)
    assert result.tolist() == [0, info.max, info.min, info.max, info.min, -2]


@pytest.mark.kernels
def test_results_that_can_be_exact_are():
    x, y = np.float32([[-2, -2, 0, 10, 2, 2, 3], [2, 3, 0, 5, 100, -3, 15]])
    assert run_all(["pow"], x, y)["pow"].tolist() == [4, -8, 1, 1e5, 2.0**100, 0.125, 3**15]
    logs = run_all(["log2", "log10"], np.float32([*2.0 ** np.r_[-126:128], *10.0 ** np.r_[:11]]))
    assert logs["log2"][:-11].tolist() == list(range(-126, 128))
    assert logs["log10"][-11:].tolist() == list(range(11))


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["numpy", "wgpu"])
def test_a_fed_negative_power_of_an_integer_rounds_toward_zero(spec):
    x, y = np.int32([[2, 1, -1, -1, 0, -5], [-1, -3, -3, -2, -1, -2]])
    assert run_all(["pow"], x, y, device=spec)["pow"].tolist() == [0, 1, -1, 1, 0, 0]


@pytest.mark.kernels
def test_python_scalars_give_numpys_bits(g):
    def formulas(xp, x):
        masked = xp.where(x > 0, x, -INF)
        return xp.stack([x * 1e-10, x * 16777216.0, x + 0.1, masked, x * 0, x - x, x / x, x // x])

    x, data = g.placeholder("x", (5,)), np.float32([1, -3, 0, INF, NAN])
    np.testing.assert_array_equal(sd.run(formulas(sd, x), {x: data}), formulas(np, data))


@pytest.mark.parametrize(
    ("function", "at", "slopes"),
    [
        (lambda x: x**2, [-3, 0], [-6, 0]),
        (lambda x: x**0.0, [-3, 0], [0, 0]),
        (lambda x: x**7, [-1, 0], [7, 0]),
        (lambda x: 0.0**x, [1, 2], [0, 0]),
        (lambda x: x**0.5 + x**-0.5, [1, 4], [0, 0.1875]),
        (sd.abs, [-3, 0], [-1, 0]),
        (lambda x: sd.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (lambda x: sd.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: sd.hypot(x, 0), [-2, 0], [-1, 0]),
        (lambda x: sd.atan2(x, 0), [1, 0], [0, 0]),
        (lambda x: sd.logaddexp(x, -INF), [1, -INF], [1, 0.5]),
        (sd.asinh, [0, 2.0**100], [1, 2.0**-100]),
        (sd.std, [2, 2], [0, 0]),
        (sd.vector_norm, [0, 0], [0, 0]),
        (sd.logsumexp, [-INF, -INF], [0, 0]),
        (sd.max, [3, 1, 3], [0.5, 0, 0.5]),
        (sd.prod, [2, 0, 3], [0, 6, 0]),
        (sd.prod, [0, 0, 3], [0, 0, 0]),
        (sd.cumulative_prod, [2, 0, 3], [1, 8, 0]),
        (lambda x: sd.take(x, [0, 0, 2]), [5, 6, 7], [2, 0, 1]),
        (lambda x: sd.segment_max(x, [0, 0, 0], 1), [3, 1, 3], [0.5, 0, 0.5]),
    ],
)
def test_gradients_at_kinks_ties_and_zeros(g, function, at, slopes):
    x = g.placeholder("x", (len(at),))
    assert sd.run(sd.grad(sd.sum(function(x)), x), {x: at}, device="numpy").tolist() == slopes


def test_the_third_derivative_of_a_power(g):
    x = g.placeholder("x", ())
    assert sd.run(sd.grad(sd.grad(sd.grad(x**4, x), x), x), {x: 2}, device="numpy") == 48


@pytest.mark.kernels
def test_bools_that_are_chosen_and_then_reduced(g, rng, device):
    def formulas(xp, a, b):
        chosen = [xp.where(a < 5, b < 90, a == b), a < b + 90, xp.concat([a[1:] < 99, b[:1] < 99])]
        return xp.stack([f(y, axis=1) for x in chosen for f, y in ((xp.all, x), (xp.any, ~x))])

    data = rng.integers(0, 100, (2, 50, 3))
    data[0] = np.where(rng.random((50, 3)) < 0.8, 0, data[0])
    feeds = {g.placeholder(name, (50, "n"), "int64"): x for name, x in zip("ab", data, strict=True)}
    found = sd.run(formulas(sd, *feeds), feeds, device=device)
    np.testing.assert_array_equal(found, formulas(np, *data))
