import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sdgraph as sd
from tests.train.networks import make_data, make_trainer, tanh_network, weights

DATA = make_data()
DEVICES = ["numpy", pytest.param("wgpu", marks=pytest.mark.kernels)]


@pytest.mark.parametrize("device", DEVICES)
def test_half_precision_follows_full_with_dropout_and_batch_norm(device):
    full = make_trainer(sd.optim.SGD(0.1), noisy=True)
    half = make_trainer(sd.optim.SGD(0.1), noisy=True, precision="float16", device=device)
    for trainer in (full, half):
        size = {"size": sd.metrics.mean(abs(trainer.graph["logits"]))}
        trainer.fit([DATA] * 5, metrics=size)
    assert all(parameter.dtype == np.float32 for parameter in half.parameters)
    assert 1e-6 < np.abs(weights(half) - weights(full)).max() < 2e-3
    assert half.history["size"] == pytest.approx(full.history["size"], rel=1e-2)


def perceptron(x):
    for _ in range(2):
        x = sd.nn.relu(sd.layers.dense(x, 256))
    return x


def convolutional(x):
    x = sd.reshape(x, (x.shape[0], 16, 16, 1))
    x = sd.nn.max_pool2d(sd.nn.relu(sd.layers.conv2d(x, 8, 3, padding="same")), kernel=2)
    return sd.nn.global_avg_pool(sd.nn.relu(sd.layers.batch_norm(sd.layers.conv2d(x, 16, 3))))


def transformer(x):
    x = sd.layers.dense(sd.reshape(x, (x.shape[0], 16, 16)), 32)
    x = x + sd.layers.multi_head_attention(sd.layers.layer_norm(x), num_heads=2, causal=True)
    h = sd.nn.gelu(sd.layers.dense(sd.layers.layer_norm(x), 128), approximate="tanh")
    return sd.mean(x + sd.layers.dense(h, 32), axis=1)


@pytest.mark.parametrize("body", [perceptron, convolutional, transformer])
def test_half_precision_reserves_at_most_six_tenths(g, body):
    x, y = g.placeholder("x", ("batch", 256)), g.placeholder("y", ("batch",), "int32")
    loss = sd.losses.cross_entropy(sd.layers.dense(body(x), 10), y)
    full, half = (
        sd.Trainer(loss, sd.optim.Adam(), precision=precision).plan({x: (32, 256), y: (32,)})
        for precision in ("float32", "float16")
    )
    assert half.memory.reserve <= 0.6 * full.memory.reserve


def scaled_trainer(factor, device="numpy", **settings):
    """Its steps do not depend on `factor`, but the sizes of its gradients do."""
    rate = sd.schedules.Exponential(0.5 / factor, 0.5)
    loss = tanh_network()["loss"] * factor
    return sd.Trainer(loss, sd.optim.SGD(rate, momentum=0.5), device=device, **settings)


def test_gradients_too_small_for_float16_still_train():
    full, half = scaled_trainer(1), scaled_trainer(1e-7, precision="float16")
    full.step(DATA)
    half.step(DATA)
    assert_allclose(weights(half), weights(full), atol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_that_overflows_is_skipped_and_not_counted(device):
    full, half = scaled_trainer(1), scaled_trainer(1e4, device, precision="float16")
    before, skipped = weights(half), -1
    while np.array_equal(weights(half), before) and skipped < 20:
        half.step(DATA)
        skipped += 1
    full.step(DATA)
    assert 0 < skipped < 20
    assert_allclose(weights(half), weights(full), atol=1e-3)


def test_the_loss_scale_grows_while_nothing_overflows(g):
    trainer = sd.Trainer(
        g.parameter("w", ()) * 1, sd.optim.SGD(), precision="float16", device="numpy"
    )
    factor = trainer._stepper.workspace.states["loss_scale/factor"]
    before = factor.value
    trainer.fit([{}] * 200)
    assert factor.value == 2 * before


def test_a_gradient_that_is_never_finite_raises(g):
    w = g.parameter("w", value=0.0)
    trainer = sd.Trainer(sd.sqrt(w), sd.optim.SGD(), precision="float16", device="numpy")
    with pytest.raises(FloatingPointError, match="every loss scale"):
        trainer.fit([{}] * 100)
    assert_array_equal(w.value, 0)


class Doubled(sd.Op):
    def expand(self, x):
        assert x.dtype == np.float32
        return [2 * x]


@pytest.mark.parametrize(
    "middle",
    [
        lambda h: sd.exp(h + 20) / sd.sum(sd.exp(h + 20), axis=-1, keepdims=True),
        lambda h: (h + 400) ** 2 * 1e-5,
        lambda h: sd.nn.softmax(sd.where(h > 99, h, -1e9)) * h,
        lambda h: sd.nn.softmax(h + np.full(8, -1e9, np.float32)) + h,
        lambda h: sd.cond(sd.max(h) > 0, sd.tanh, sd.sigmoid, h),
        lambda h: sd.recompute(sd.tanh, h),
        lambda h: Doubled()(h),
    ],
)
def test_what_float16_cannot_hold_or_run_stays_float32(g, middle):
    h = middle(sd.layers.dense(g.placeholder("x", ("batch", 4)), 8))
    loss = sd.mean(sd.square(sd.layers.dense(h, 2)))
    expected = sd.run(loss, {"x": DATA["x"]}, device="numpy")
    trainer = sd.Trainer(loss, sd.optim.SGD(), precision="float16", device="numpy")
    assert trainer.step({"x": DATA["x"]}) == pytest.approx(expected, rel=5e-3)
