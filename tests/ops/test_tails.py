"""Derivatives keep their digits in the tails, and take their limits at infinity.

The oracles are closed forms in float64, arranged so that nothing in them cancels.
"""

import numpy as np
import pytest

import sdgraph as sd

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

nn, losses, INF = sd.nn, sd.losses, np.inf
SIZES = np.r_[10.0 ** np.arange(-37, 38, 0.75), np.geomspace(0.011, 101, 60), 3e38, INF]


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def bell(x):
    return 0.25 / np.cosh(x / 2) ** 2


def bend(x):
    return -bell(x) * np.tanh(x / 2)


def mish_slope(x):
    soft = np.logaddexp(0, x)
    return np.tanh(soft) + x * sigmoid(x) / np.cosh(soft) ** 2


def mish_curvature(x):
    soft = np.logaddexp(0, x)
    return (
        sigmoid(x) / np.cosh(soft) ** 2 * (2 + x * (sigmoid(-x) - 2 * sigmoid(x) * np.tanh(soft)))
    )


def beside(x, number):
    return sd.stack([x, sd.full_like(x, number)], -1)


def gauss(x):
    return 2 / np.sqrt(np.pi) * np.exp(-x * x)


#: A function, its first derivative and its second.
ELEMENTWISE = {
    "tanh": (sd.tanh, lambda x: 4 * bell(2 * x), lambda x: 8 * bend(2 * x)),
    "sigmoid": (sd.sigmoid, bell, bend),
    "logsigmoid": (nn.logsigmoid, lambda x: sigmoid(-x), lambda x: -bell(x)),
    "softplus": (lambda x: nn.softplus(x, threshold=INF), sigmoid, bell),
    "logaddexp": (lambda x: sd.logaddexp(x, 0), sigmoid, bell),
    "silu": (nn.silu, lambda x: sigmoid(x) + x * bell(x), lambda x: 2 * bell(x) + x * bend(x)),
    "mish": (nn.mish, mish_slope, mish_curvature),
    "elu": (nn.elu, lambda x: np.exp(np.minimum(x, 0)), lambda x: np.exp(-abs(x)) * (x < 0)),
    "softsign": (
        nn.softsign,
        lambda x: (1 + abs(x)) ** -2,
        lambda x: -2 * np.sign(x) * (1 + abs(x)) ** -3,
    ),
    "tanhshrink": (nn.tanhshrink, lambda x: np.tanh(x) ** 2, lambda x: -8 * bend(2 * x)),
    "erf": (sd.erf, gauss, lambda x: -2 * x * gauss(x)),
    "erfc": (sd.erfc, lambda x: -gauss(x), lambda x: 2 * x * gauss(x)),
    "atan": (sd.atan, lambda x: 1 / (1 + x * x), lambda x: -2 * x / (1 + x * x) ** 2),
    "asinh": (sd.asinh, lambda x: (1 + x * x) ** -0.5, lambda x: -x * (1 + x * x) ** -1.5),
    "asin": (sd.asin, lambda x: (1 - x * x) ** -0.5, lambda x: x * (1 - x * x) ** -1.5),
    "atanh": (sd.atanh, lambda x: 1 / (1 - x * x), lambda x: 2 * x / (1 - x * x) ** 2),
    "hypot": (
        lambda x: sd.hypot(x, 2),
        lambda x: x / np.hypot(x, 2),
        lambda x: 4 / np.hypot(x, 2) ** 3,
    ),
    "atan2": (
        lambda x: sd.atan2(x, 2),
        lambda x: 2 / (4 + x * x),
        lambda x: -4 * x / (4 + x * x) ** 2,
    ),
    "binary_cross_entropy_with_logits": (
        lambda x: losses.binary_cross_entropy_with_logits(x, sd.ones_like(x), reduction="none"),
        lambda x: -sigmoid(-x),
        bell,
    ),
}
#: The same for functions of the logits `(x, 0)`.
OF_LOGITS = {
    "logsumexp": (lambda x: sd.logsumexp(beside(x, 0), -1), sigmoid, bell),
    "softmax": (lambda x: nn.softmax(beside(x, 0))[:, 0], bell, None),
    "log_softmax": (
        lambda x: nn.log_softmax(beside(x, 0))[:, 0],
        lambda x: sigmoid(-x),
        lambda x: -bell(x),
    ),
    "cross_entropy": (
        lambda x: losses.cross_entropy(
            beside(x, 0), sd.zeros_like(x, dtype="int32"), reduction="none"
        ),
        lambda x: -sigmoid(-x),
        bell,
    ),
    "soft_labels": (
        lambda x: losses.cross_entropy(
            beside(x, 0), beside(sd.ones_like(x), 2**-40), reduction="none"
        ),
        lambda x: 2**-40 * sigmoid(x) - sigmoid(-x),
        bell,
    ),
}


def check(cases, points, device, orders=(1, 2)):
    """The error is relative, but for what a device may flush, and what the dtype cannot hold."""
    x = sd.Graph().placeholder("x", points.shape, points.dtype)
    outputs, oracles = {}, {}
    for name, (function, *derivatives) in cases.items():
        y = function(x)
        for order, oracle in zip(orders, derivatives, strict=False):
            if oracle is not None:
                outputs[name, order] = y = sd.grad(y, x, cotangent=1)
                oracles[name, order] = oracle
    results = sd.run(sd.stack(list(outputs.values())), {x: points}, device=device)
    rtol, atol = (1e-4, 1e-35) if points.dtype == np.float32 else (2e-3, 1e-7)
    for (key, oracle), result in zip(oracles.items(), results, strict=True):
        inside = np.abs(points) < 1 if key[0] in ("asin", "atanh") else slice(None)
        expected = oracle(np.clip(points[inside].astype(np.float64), -1e60, 1e60))
        np.testing.assert_allclose(result[inside], expected, rtol, atol, err_msg=str(key))


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["numpy", "wgpu"])
def test_two_derivatives_of_elementwise_functions(spec):
    check(ELEMENTWISE, np.float32([*SIZES, *-SIZES]), spec)


@pytest.mark.parametrize("spec", ["numpy", "wgpu"])
def test_slopes_of_float16(spec):
    names = ["tanh", "sigmoid", "softsign", "tanhshrink", "atan", "asinh", "hypot", "atan2", "erf"]
    sizes = np.geomspace(1e-4, 6e4, 200)
    check({name: ELEMENTWISE[name] for name in names}, np.float16([*sizes, *-sizes]), spec, [1])


@pytest.mark.kernels
def test_derivatives_where_one_class_is_nearly_certain(any_device):
    check(OF_LOGITS, np.float32([*SIZES[:-1], *-SIZES]), any_device)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "loss",
    [
        lambda z: losses.binary_cross_entropy(sd.sigmoid(z), sd.zeros_like(z), reduction="none"),
        lambda z: -sd.log(1 - sd.sigmoid(z)[None].T[:, 0] + 1e-12),
        lambda z: -sd.log(1 - sd.recompute(sd.sigmoid, z) + 1e-12),
        lambda z: -sd.log(1 - sd.scan(lambda c, x: (c, sd.sigmoid(x)), 0.0, z)[1] + 1e-12),
    ],
)
def test_a_loss_that_divides_by_one_minus_a_sigmoid(g, any_device, loss):
    """Its slope is the sigmoid itself, until that rounds to 1 and nothing is left of it."""
    z, points = g.placeholder("z", (8,)), np.array([0, 5, 10, 14, 16, 18, 20, 40])
    slopes = sd.run(sd.grad(sd.sum(loss(z)), z), {z: points}, device=any_device)
    np.testing.assert_allclose(slopes, np.where(points < 17, sigmoid(points), 0), rtol=2e-5)


@pytest.mark.kernels
def test_limits_of_reductions(g, any_device):
    x, half = g.placeholder("x", (6, 2)), 0.5**0.5
    data = [[1, INF], [INF, INF], [-INF, 1], [-INF, -INF], [3e38, 3e38], [np.nan, INF]]
    totals = [sd.logsumexp(x, 1), sd.vector_norm(x, 1), sd.hypot(x[:, 0], x[:, 1])]
    slopes = sd.stack([sd.grad(y, x, cotangent=8) / 8 for y in totals])
    values, slopes = sd.run([sd.stack(totals), slopes], {x: data}, device=any_device)
    np.testing.assert_allclose(values[0], [INF, INF, 1, -INF, 3e38, np.nan], rtol=1e-6)
    np.testing.assert_array_equal(values[1], [INF] * 5 + [np.nan])
    shares = [[0, 1], [0.5, 0.5], [0, 1], [0, 0], [0.5, 0.5]]
    directions = [[0, 1], [half, half], [-1, 0], [-half, -half], [half, half]]
    np.testing.assert_allclose(slopes[:, :5], [shares, directions, directions], rtol=1e-6)
    assert np.isnan(slopes[:, 5, 0]).all()


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["numpy", "wgpu"])
def test_limits_of_a_power(g, spec):
    x, y = g.placeholder("x", (3,)), g.placeholder("y", (3,))
    slopes = sd.stack(sd.grad(x**y, [x, y], cotangent=1))
    assert not sd.run(slopes, {x: [INF, 0.5, 2], y: [-2, INF, -INF]}, device=spec).any()


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["numpy", "wgpu"])
def test_values_that_are_small_differences(g, spec):
    x, points = g.placeholder("x", (4,)), np.array([1e-10, -1e-3, 2**-7, -(2**-20)])
    outputs = [nn.tanhshrink(x), sd.logsumexp(beside(sd.log(x * x), 0), -1)]
    expected = [points**3 / 3 - 2 * points**5 / 15, np.log1p(points**2)]
    np.testing.assert_allclose(sd.run(sd.stack(outputs), {x: points}, device=spec), expected, 2e-5)


@pytest.mark.parametrize("function", [sd.tanh, sd.sigmoid, nn.softsign, nn.tanhshrink])
def test_a_product_stores_one_array_for_the_slope_of_its_activation(g, function):
    x, w = g.placeholder("x", (8, 16)), g.parameter("w", (16, 32))
    y = function(x @ w)
    gradient = sd.grad(y, w, cotangent=g.placeholder("g", (8, 4)) @ np.ones((4, 32)))
    for outputs in ([gradient], [gradient, y]):
        steps = sd.Executor(outputs).plan({x: (8, 16), "g": (8, 4)}).dispatches
        stored = 3 if function is sd.sigmoid else 2 + len(outputs)  # its slope reads its output
        assert len(steps) == 3 and sum(len(step.writes) for step in steps) == stored
