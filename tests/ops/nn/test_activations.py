"""Activations at extreme inputs, the random ones, and how they fuse."""

import numpy as np
import pytest

import sdgraph as sd

nn, INF = sd.nn, np.inf
SELU = 1.0507009873554805

# Each function's values and slopes at -100 and 100, then its limits at the two infinities.
EXTREMES = {
    "relu": (nn.relu, [0, 100], [0, 1], [0, INF]),
    "relu6": (nn.relu6, [0, 6], [0, 0], [0, 6]),
    "gelu": (nn.gelu, [0, 100], [0, 1], [0, INF]),
    "gelu_tanh": (lambda x: nn.gelu(x, "tanh"), [0, 100], [0, 1], [0, INF]),
    "silu": (nn.silu, [0, 100], [0, 1], [0, INF]),
    "mish": (nn.mish, [0, 100], [0, 1], [0, INF]),
    "softplus": (nn.softplus, [0, 100], [0, 1], [0, INF]),
    "logsigmoid": (nn.logsigmoid, [-100, 0], [1, 0], [-INF, 0]),
    "elu": (nn.elu, [-1, 100], [0, 1], [-1, INF]),
    "celu": (lambda x: nn.celu(x, 2), [-2, 100], [0, 1], [-2, INF]),
    "selu": (nn.selu, [-1.7580993, 100 * SELU], [0, SELU], [-1.7580993, INF]),
    "leaky_relu": (nn.leaky_relu, [-1, 100], [0.01, 1], [-INF, INF]),
    "prelu": (lambda x: nn.prelu(x, 0.25), [-25, 100], [0.25, 1], [-INF, INF]),
    "hardtanh": (nn.hardtanh, [-1, 1], [0, 0], [-1, 1]),
    "hardsigmoid": (nn.hardsigmoid, [0, 1], [0, 0], [0, 1]),
    "hardswish": (nn.hardswish, [0, 100], [0, 1], [0, INF]),
    "hardshrink": (nn.hardshrink, [-100, 100], [1, 1], [-INF, INF]),
    "softshrink": (nn.softshrink, [-99.5, 99.5], [1, 1], [-INF, INF]),
    "tanhshrink": (nn.tanhshrink, [-99, 99], [1, 1], [-INF, INF]),
    "threshold": (lambda x: nn.threshold(x, 1, 7), [7, 100], [0, 1], [7, INF]),
    "softsign": (lambda x: nn.softsign(1e6 * x), [-1, 1], [0, 0], [-1, 1]),
}


@pytest.mark.kernels
@pytest.mark.parametrize("device", ["numpy", "wgpu"])
@pytest.mark.parametrize("name", EXTREMES)
def test_extreme_inputs_give_limits_and_finite_gradients(g, name, device):
    function, values, slopes, limits = EXTREMES[name]
    x = g.placeholder("x", (5,))
    y = function(x)
    outputs = [y, sd.grad(y, x, cotangent=1)]
    y, slope = sd.run(outputs, {x: [-100, 100, -INF, INF, np.nan]}, device=device)
    np.testing.assert_allclose(y, [*values, *limits, np.nan], rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(slope[:4], slopes * 2, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", EXTREMES)
def test_second_derivatives_are_finite_far_out(g, name):
    x = g.placeholder("x", (4,))
    slope = sd.grad(EXTREMES[name][0](x), x, cotangent=1)
    curvature = sd.grad(slope, x, cotangent=1, allow_unused=True)
    result = sd.run(curvature, {x: [-100, 100, -1e30, 1e30]}, device="numpy")
    np.testing.assert_allclose(result, 0, atol=1e-6)


@pytest.mark.parametrize("name", EXTREMES)
def test_dtypes(g, name):
    function = EXTREMES[name][0]
    assert function(g.placeholder("half", (2,), "float16")).dtype == np.float16
    assert function(g.placeholder("whole", (2,), "int32")).dtype == np.float32


@pytest.mark.parametrize("function", [nn.relu, nn.gelu, nn.silu, nn.elu, nn.softplus])
def test_an_activation_is_the_epilogue_of_its_dense_layer(g, function):
    y = function(sd.layers.dense(g.placeholder("x", ("batch", 16)), 32))
    assert len(sd.Executor(y).plan({"x": (8, 16)}).steps) == 1


@pytest.mark.parametrize("function", [nn.softmax, nn.log_softmax, nn.layer_norm, nn.rms_norm])
def test_a_function_of_rows_and_its_gradient_are_one_dispatch_each(g, function):
    x, cotangent = g.placeholder("x", ("batch", 16)), g.placeholder("g", ("batch", 16))
    y = function(x)
    for output in (y, sd.grad(y, x, cotangent=cotangent)):
        assert len(sd.Executor(output).plan({x: (8, 16), cotangent: (8, 16)}).steps) == 1


def test_softmax_over_no_classes_is_empty(g):
    y = nn.softmax(g.placeholder("x", (2, 0)))
    assert sd.run(y, {"x": np.zeros((2, 0))}, device="numpy").shape == (2, 0)


def test_rrelu_draws_slopes_in_training(g):
    x = g.placeholder("x", (2000,))
    y = nn.rrelu(x, 0.1, 0.3)
    outputs = [y, sd.grad(y, x, cotangent=1)]
    y, slope = sd.run(outputs, {x: -np.ones(2000)}, device="numpy", training=True)
    np.testing.assert_array_equal(slope, -y)
    np.testing.assert_allclose(np.quantile(slope, [0, 0.5, 1]), [0.1, 0.2, 0.3], atol=0.01)


def test_hard_gumbel_softmax_samples_the_classes_and_has_a_gradient(g):
    x, chances = g.placeholder("x", (3, 4000)), np.array([0.1, 0.3, 0.6])
    y = nn.gumbel_softmax(x, 0.5, hard=True, axis=0)
    feeds = {x: np.log(chances)[:, None].repeat(4000, 1)}
    y, gradient = sd.run([y, sd.grad(sd.sum(y[0]), x)], feeds, device="numpy")
    assert set(y.flat) == {0, 1}
    np.testing.assert_allclose(y.mean(1), chances, atol=0.03)
    assert gradient[0].mean() > 0.01 > -0.01 > gradient[2].mean()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nn.gelu(x, "fast"), sd.ConfigError, "'none' or 'tanh'"),
        (lambda x: nn.hardtanh(x, 2, 1), sd.ConfigError, "min_val"),
        (lambda x: nn.leaky_relu(x, "steep"), sd.ConfigError, "negative_slope"),
        (lambda x: nn.celu(x, 0), sd.ConfigError, "alpha"),
        (lambda x: nn.softshrink(x, -1), sd.ConfigError, "lambd"),
        (lambda x: nn.glu(x), sd.ShapeError, "even size"),
        (lambda x: nn.prelu(x, np.ones(2)), sd.ShapeError, "the weight"),
        (lambda x: nn.softmax(x, 2), sd.ShapeError, "axis 2"),
        (lambda x: nn.gumbel_softmax(x, 0), sd.ConfigError, "tau"),
    ],
)
def test_a_mistake_raises_and_adds_nothing(g, call, error, message):
    x = g.placeholder("x", (2, 3))
    with pytest.raises(error, match=message):
        call(x)
    assert g.nodes == []
