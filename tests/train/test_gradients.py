"""Gradients that are huge, tiny or not finite."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sdgraph as sd

every_device = pytest.mark.parametrize(
    "device", ["numpy", pytest.param("wgpu", marks=pytest.mark.kernels)]
)


def linear_trainer(device, dtype="float32", **settings):
    """Its two parameters start at 0, and their gradient is the feed."""
    g = sd.Graph()
    x = g.placeholder("x", (2,), dtype)
    loss = x[0] * g.parameter("a", (), dtype) + x[1] * g.parameter("b", (), dtype)
    return sd.Trainer(loss, sd.optim.SGD(1), device=device, **settings)


@every_device
@pytest.mark.parametrize("limit", [1, 1e-4, 1e25])
def test_a_huge_gradient_is_clipped(device, limit):
    trainer = linear_trainer(device, clip_norm=limit)
    for unit in (1e18, 1e19, 1e30, 8e37):  # the last has a length that float32 cannot hold
        for parameter in trainer.parameters:
            parameter.value = 0
        trainer.step({"x": [3 * unit, 4 * unit]})
        expected = np.array([0.6, 0.8]) * min(limit, 5 * unit)
        assert_allclose([-x.value for x in trainer.parameters], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("device", "dtype", "largest"),
    [
        ("numpy", "float32", 37),
        ("numpy", "float64", 307),
        pytest.param("wgpu", "float32", 37, marks=pytest.mark.kernels),
    ],
)
def test_the_norm_is_right_at_every_magnitude(device, dtype, largest):
    trainer = linear_trainer(device, dtype)
    norm = sd.Executor(trainer.gradient_norm, device=device)
    for unit in [0, *10.0 ** np.arange(-largest, largest + 1)]:
        assert_allclose(norm.run({"x": [3 * unit, 4 * unit]}), 5 * unit, rtol=1e-6)
    assert np.isnan(norm.run({"x": [np.nan, 1]}))
    assert norm.run({"x": [np.inf, 1]}) == np.inf


@pytest.mark.kernels
def test_the_norm_of_a_long_gradient(g, rng, device):
    x = g.placeholder("x", (300, 1000))
    trainer = sd.Trainer(sd.sum(x * g.parameter("w", value=np.zeros(x.shape))), sd.optim.SGD())
    for unit in (1e-30, 1e-19, 1e-12, 1, 1e17, 1e30):
        data = rng.normal(size=x.shape) * unit
        found = sd.run(trainer.gradient_norm, {x: data}, device=device)
        assert_allclose(found, np.linalg.norm(data), rtol=1e-5)


def root_trainer(device, **settings):
    """Where a row of the feed is 0, the loss is finite, but the slope of `inner` is not."""
    g = sd.Graph()
    x = g.placeholder("x", ("batch", 2))
    roots = sd.sqrt(x @ g.parameter("inner", value=np.ones((2, 3))))
    loss = sd.mean(roots @ g.parameter("outer", value=[[1.0], [2], [3]]))
    return sd.Trainer(loss, sd.optim.Adam(0.1), device=device, **settings)


def everything(trainer):
    return {x.name: x.value.tobytes() for x in trainer.graph.leaves if x.kind != "placeholder"}


GOOD, BAD = {"x": [[1.0, 2], [3, 4]]}, {"x": [[1.0, 2], [0, 0]]}
every_setting = pytest.mark.parametrize(
    "settings",
    [{}, {"clip_norm": 1}, {"accumulate": 2}, {"accumulate": 2, "clip_norm": 1}],
    ids=str,
)


@every_device
@every_setting
def test_a_nan_gradient_raises_at_its_step_and_changes_nothing(device, settings):
    trainer, clean = root_trainer(device, **settings), root_trainer(device, **settings)
    for done in range(3):
        before = everything(trainer)
        with pytest.raises(FloatingPointError, match="a gradient is NaN"):
            trainer.step(BAD)
        assert (trainer.steps, everything(trainer)) == (done, before)
        with pytest.raises(FloatingPointError, match="the loss is NaN"):
            trainer.step({"x": [[-1.0, -2], [3, 4]]})
        assert trainer.step(GOOD) == clean.step(GOOD)
    assert everything(trainer) == everything(clean)


@every_device
def test_fit_stops_at_the_step_whose_gradient_is_nan(device):
    trainer, clean = root_trainer(device), root_trainer(device)
    with pytest.raises(FloatingPointError, match="a gradient is NaN"):
        trainer.fit([GOOD, GOOD, BAD, GOOD])
    clean.fit([GOOD, GOOD])
    assert (trainer.steps, everything(trainer)) == (2, everything(clean))


@pytest.mark.filterwarnings("ignore:the loss")  # it is no mean
def test_a_sum_of_gradients_that_overflows_is_refused_before_it_is_kept():
    trainer = linear_trainer("numpy", accumulate=3)
    trainer.step({"x": [1e38, 0]})  # each of its two rows counts
    with pytest.raises(FloatingPointError, match="a gradient is NaN or infinite"):
        trainer.step({"x": [1e38, 0]})
    trainer.fit([{"x": [-1e38, 3]}, {"x": [0, 3]}])
    assert_allclose([x.value for x in trainer.parameters], [0, -2])


def squares_trainer(device="numpy", **settings):
    """Its gradient is `x * w`, and `w` is (3, 4)."""
    g = sd.Graph()
    loss = sd.sum(g.placeholder("x", ()) * g.parameter("w", value=[3.0, 4.0]) ** 2) / 2
    return sd.Trainer(loss, sd.optim.SGD(), device=device, **settings)


@every_device
@pytest.mark.parametrize("x", [1e-15, 1e-3, 1, 1e8])
def test_the_norm_has_a_gradient(device, x):
    trainer = squares_trainer(device)
    slope = sd.grad(trainer.gradient_norm, trainer.graph["w"])
    assert_allclose(sd.run(slope, {"x": x}, device=device), [0.6 * x, 0.8 * x], rtol=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_named_norm_is_found_saved_and_copied(accumulate, tmp_path):
    trainer = squares_trainer(accumulate=accumulate)
    g = trainer.graph
    twice = (trainer.gradient_norm * 2).rename("first").rename("twice")
    g.outputs = [trainer.gradient_norm.rename("norm"), trainer.gradient_norm * 3]
    assert g["twice"] is twice
    assert "first" not in g
    with pytest.raises(sd.GraphError, match="taken"):
        (twice + 1).rename("w")
    g.parameter("matrix", (2, 2))
    sd.save(g, tmp_path / "graph.sdg")
    trainer.save(tmp_path / "state.sdg")
    resumed = sd.Trainer.load(tmp_path / "state.sdg").graph
    for copy in (sd.load(tmp_path / "graph.sdg"), resumed, sd.quantize(g, "float16")):
        assert copy.outputs[0].name == "norm"
        assert_allclose(
            sd.run([*copy.outputs, copy["twice"]], {"x": 1}, device="numpy"), [5, 15, 10]
        )


def test_a_penalty_on_the_norm_trains_and_is_saved(tmp_path):
    first = squares_trainer()
    trainer = sd.Trainer(first.loss + first.gradient_norm, sd.optim.SGD(0.5), device="numpy")
    trainer.save(tmp_path / "state.sdg")
    for each in (trainer, sd.Trainer.load(tmp_path / "state.sdg", device="numpy")):
        assert each.step({"x": 1}) == 17.5
        assert_allclose(each.graph["w"].value, [1.2, 1.6], rtol=1e-6)
