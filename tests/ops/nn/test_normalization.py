"""Normalisation far from zero, and batch norm's modes and running statistics."""

import numpy as np
import pytest

import sdgraph as sd


def running(g, name="norm"):
    return np.stack([g[f"{name}/running_mean"].value, g[f"{name}/running_var"].value])


def moved(before, batch, momentum=0.1):
    return (1 - momentum) * before + momentum * np.stack([batch.mean(0), batch.var(0, ddof=1)])


@pytest.mark.kernels
def test_layer_norm_far_from_zero(g, any_device):
    y = sd.nn.layer_norm(g.placeholder("x", (3,)))
    result = sd.run(y, {"x": [10000, 10001, 10002]}, device=any_device)
    np.testing.assert_allclose(result, [-1.22474, 0, 1.22474], atol=1e-5)


@pytest.mark.kernels
def test_zero_vectors_stay_zero_with_finite_gradients(g, any_device):
    x = g.placeholder("x", (2, 3))
    for y in (sd.nn.normalize(x), sd.nn.rms_norm(x), sd.nn.layer_norm(x)):
        outputs = [y, sd.grad(y, x, cotangent=1)]
        y, gradient = sd.run(outputs, {x: np.zeros((2, 3))}, device=any_device)
        assert not y.any() and np.isfinite(gradient).all()


@pytest.mark.kernels
def test_batch_norm_learns_statistics_in_training_and_uses_them_after(g, rng, any_device):
    y = sd.layers.batch_norm(g.placeholder("x", ("batch", 3)), name="norm", momentum=0.3)
    expected = running(g)
    for rows in (5, 8):
        x = rng.normal(2, 3, (rows, 3))
        result = sd.run(y, {"x": x}, device=any_device, training=True)
        np.testing.assert_allclose(result, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), atol=1e-5)
        expected = moved(expected, x, 0.3)
    result = sd.run(y, {"x": x}, device=any_device)
    np.testing.assert_allclose(result, (x - expected[0]) / np.sqrt(expected[1] + 1e-5), atol=1e-5)
    np.testing.assert_allclose(running(g), expected, rtol=1e-5)


def test_outside_training_batch_norm_takes_no_statistics(g):
    x = g.placeholder("x", ("batch", 3))
    y = sd.layers.batch_norm(x, name="norm")
    gradient = sd.grad(y, x, cotangent=1)
    assert not any("running" in str(w) for w in written(sd.Executor([y, gradient]), {x: (4, 3)}))
    result = sd.run(gradient, {x: [[1, 2, 3], [np.nan] * 3]}, device="numpy")
    np.testing.assert_allclose(result[0], 1, rtol=1e-4)


def written(executor, feeds):
    return [w for step in executor.plan(feeds).steps for w in getattr(step, "writes", ())]


def test_only_the_layers_that_run_move_their_statistics(g, rng):
    x, batch = g.placeholder("x", ("batch", 3)), rng.normal(size=(6, 3))
    y = sd.layers.batch_norm(x, name="norm") + sd.layers.batch_norm(
        x, name="frozen", training=False
    )
    sd.layers.batch_norm(x, name="unused")
    start = running(g)
    sd.run(sd.grad(sd.sum(y * y), g["norm/weight"]), {x: batch}, device="numpy", training=True)
    np.testing.assert_allclose(running(g), moved(start, batch), rtol=1e-5)
    np.testing.assert_array_equal([running(g, "frozen"), running(g, "unused")], [start, start])


def test_a_layer_used_twice_moves_its_statistics_twice(g, rng):
    batches = {"a": rng.normal(1, 2, (6, 3)), "b": rng.normal(5, 1, (4, 3))}
    first = sd.layers.batch_norm(g.placeholder("a", (6, 3)), name="norm")
    second = sd.layers.batch_norm(g.placeholder("b", (4, 3)), name="norm", reuse=True)
    expected = moved(moved(running(g), batches["a"]), batches["b"])
    sd.run([first, second], batches, device="numpy", training=True)
    np.testing.assert_allclose(running(g), expected, rtol=1e-5)


def test_a_batch_too_small_for_a_statistic_leaves_it_alone(g):
    y = sd.layers.batch_norm(g.placeholder("x", ("batch", 2)), name="norm")
    for batch in (np.zeros((0, 2)), [[10, 20]]):
        sd.run(y, {"x": batch}, device="numpy", training=True)
    np.testing.assert_allclose(running(g), [[1, 2], [1, 1]])


def test_float16_has_float32_statistics(g):
    y = sd.layers.batch_norm(g.placeholder("x", (2, 1), "float16"), name="norm", momentum=1)
    result = sd.run(y, {"x": [[1000], [3000]]}, device="numpy", training=True)
    assert result.dtype == np.float16 and result.tolist() == [[-1], [1]]
    assert running(g).tolist() == [[2000], [2e6]]


def test_running_statistics_still_move_after_a_reload(g, rng, tmp_path):
    sd.layers.batch_norm(g.placeholder("x", ("batch", 3)), name="norm").rename("y")
    sd.save(g, tmp_path / "model.sdg")
    loaded, batch = sd.load(tmp_path / "model.sdg"), rng.normal(size=(6, 3))
    sd.run(loaded["y"], {"x": batch}, device="numpy", training=True)
    np.testing.assert_allclose(running(loaded), moved(running(g), batch), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sd.nn.layer_norm(x, np.ones(1)), sd.ShapeError, "the weight"),
        (lambda x: sd.nn.layer_norm(x, eps=-1), sd.ConfigError, "eps"),
        (lambda x: sd.nn.group_norm(x, 4), sd.ShapeError, "must divide the 6 channels"),
        (lambda x: sd.nn.group_norm(x, 0), sd.ConfigError, "num_groups"),
        (lambda x: sd.nn.instance_norm(x), sd.ShapeError, "at least 3 axes"),
        (lambda x: sd.nn.batch_norm(x, np.zeros(6)), sd.ConfigError, "both"),
        (lambda x: sd.nn.batch_norm(x, np.zeros(2), np.ones(6)), sd.ShapeError, "running_mean"),
        (lambda x: sd.layers.batch_norm(x, momentum=2), sd.ConfigError, "momentum"),
    ],
)
def test_a_mistake_raises_and_adds_nothing(g, call, error, message):
    x = g.placeholder("x", (2, 6))
    with pytest.raises(error, match=message):
        call(x)
    assert (g.nodes, g.leaves, g.updates) == ([], [x], [])


def test_a_running_statistic_is_not_silently_left_as_it_is(g):
    mean = g.state("mean", (6,))
    with pytest.raises(sd.ConfigError, match="both be states"):
        sd.nn.batch_norm(g.placeholder("x", (2, 6)), mean, np.ones(6))
