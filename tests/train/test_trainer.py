import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sdgraph as sd
from tests.train.networks import At, make_data, make_trainer, rows_of, tanh_network, weights

DATA = make_data()


def gradients(g, feeds):
    return sd.run(sd.grad(g["loss"], g.parameters), feeds, device="numpy")


def test_a_step_returns_the_loss_before_it_and_descends(any_device):
    trainer = make_trainer(sd.optim.SGD(0.5), device=any_device)
    g = trainer.graph
    loss = sd.run(g["loss"], DATA, device="numpy")
    expected = [w.value - 0.5 * dw for w, dw in zip(g.parameters, gradients(g, DATA), strict=True)]
    found = trainer.step(DATA)
    assert type(found) is float
    assert found == pytest.approx(loss, rel=1e-5)
    for parameter, value in zip(g.parameters, expected, strict=True):
        assert_allclose(parameter.value, value, atol=1e-6)


def test_a_warm_step_is_one_submission_that_reads_back_only_the_loss(monkeypatch):
    trainer = make_trainer(device="wgpu")
    trainer.step(DATA)
    monkeypatch.setattr(sd.Graph, "add_node", None)
    before = trainer.device.stats
    trainer.step(DATA)
    after = trainer.device.stats
    assert after.submits - before.submits == 1
    assert after.pipelines == before.pipelines
    assert after.bytes_downloaded - before.bytes_downloaded == 12  # loss, divisor and status word
    assert after.bytes_uploaded - before.bytes_uploaded == DATA["x"].nbytes + DATA["y"].nbytes


def test_an_adam_step_of_a_small_network_takes_few_dispatches(g):
    x, y = g.placeholder("x", ("batch", 16)), g.placeholder("y", ("batch",), "int32")
    logits = sd.layers.dense(sd.nn.relu(sd.layers.dense(x, 32)), 4)
    trainer = sd.Trainer(sd.losses.cross_entropy(logits, y), sd.optim.Adam())
    steps = trainer.plan({"x": (16, 16), "y": (16,)}).steps
    assert sum(isinstance(step, sd.Dispatch) for step in steps) <= 12


def test_two_trainers_on_one_graph_keep_their_own_state():
    g, alone = tanh_network(), make_trainer()
    first, second = (sd.Trainer(g["loss"], sd.optim.Adam(lr), device="numpy") for lr in (0.01, 0))
    for _ in range(3):
        first.step(DATA)
        second.step(make_data(seed=1))
        alone.step(DATA)
    assert_array_equal(weights(first), weights(alone))


@pytest.mark.parametrize("settings", [{}, {"precision": "float16", "accumulate": 2}], ids=str)
def test_a_trainer_leaves_the_graph_as_it_was(settings, tmp_path):
    def contents():
        variables = [*g.leaves, *(y for node in g.nodes for y in node.outputs)]
        return [(id(x), x.name) for x in variables], len(g.updates), g.stream_count

    g = tanh_network(noisy=True)
    metrics = {"f1": sd.metrics.f1(g["logits"], g["y"]), "half": g["loss"] / 2}
    before = contents()
    optimizer = sd.optim.Adam(sd.schedules.Cosine(0.01, 9))
    trainer = sd.Trainer(g["loss"], optimizer, device="numpy", clip_norm=1, weight=2, **settings)
    trainer.fit(DATA, validation=DATA, metrics=metrics | {"norm": trainer.gradient_norm})
    trainer.predict(g["logits"], DATA)
    trainer.save(tmp_path / "state.sdg")
    assert contents() == before
    del trainer
    gc.collect()
    assert contents() == before
    for loaded in (sd.load(tmp_path / "state.sdg"), sd.Trainer.load(tmp_path / "state.sdg").graph):
        assert [x.name for x in loaded.leaves] == [x.name for x in g.leaves]
        assert len(loaded.nodes) == len(g.nodes)


def test_a_dropped_trainer_frees_the_host_memory_of_its_state(g):
    loss = sd.sum(g.parameter("w", (1 << 20,)) ** 2)
    tracemalloc.start()
    try:
        trainer = sd.Trainer(loss, sd.optim.Adam(), device="numpy")
        norm = trainer.gradient_norm
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
        del trainer
        gc.collect()
        freed = held - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert freed >= 2 * 4 << 20
    assert sd.run(norm, device="numpy") == 0


def test_a_dropped_trainer_frees_its_state():
    g, device = tanh_network(), sd.Device("wgpu")
    live = []
    for _ in range(3):
        sd.Trainer(g["loss"], sd.optim.Adam(0.01), device=device).step(DATA)
        gc.collect()
        gc.collect()
        live.append(device.stats.live_bytes)
    assert live[2] <= live[0]


def test_groups_have_their_own_optimisers_and_others_are_left_alone():
    g = tanh_network()
    before = {w.name: w.value for w in g.parameters}
    slopes = dict(zip(before, gradients(g, DATA), strict=True))
    g["head/bias"].freeze()
    groups = [
        ([g["hidden/weight"]], sd.optim.SGD(1)),
        (["head/weight", "head/bias"], sd.optim.SGD(2)),
    ]
    sd.Trainer(g["loss"], groups, device="numpy").step(DATA)
    for name, rate in {
        "hidden/weight": 1,
        "head/weight": 2,
        "hidden/bias": 0,
        "head/bias": 0,
    }.items():
        assert_allclose(g[name].value, before[name] - rate * slopes[name], atol=1e-6)


def test_an_unreached_parameter_is_named_and_the_graph_is_unchanged():
    g = tanh_network()
    used = g.parameters
    g.parameter("spare", (2,))
    size = len(g.nodes), len(g.leaves)
    with pytest.raises(sd.GradientError, match=r"'spare'.*leave them out of `parameters`"):
        sd.Trainer(g["loss"], sd.optim.Adam(), precision="float16")
    assert (len(g.nodes), len(g.leaves)) == size
    assert sd.Trainer(g["loss"], sd.optim.SGD(), parameters=used).parameters == used


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"optimizer": sd.optim.Adam}, sd.ConfigError, "must be an optimiser"),
        ({"optimizer": [("head/bias", sd.optim.SGD())] * 2}, sd.ConfigError, "head/bias"),
        ({"parameters": []}, sd.ConfigError, "no parameter"),
        ({"parameters": ["x"]}, sd.GraphError, "only parameters"),
        ({"parameters": tanh_network().parameters}, sd.GraphError, "another graph"),
        ({"accumulate": 0}, sd.ConfigError, "accumulate"),
        ({"clip_norm": 0}, sd.ConfigError, "clip_norm"),
        ({"precision": "bfloat16"}, sd.ConfigError, "precision"),
        ({"comm": "world"}, sd.ConfigError, "comm"),
    ],
)
def test_bad_settings_are_refused(settings, error, message):
    with pytest.raises(error, match=message):
        make_trainer(**settings)


def test_the_loss_must_be_a_scalar():
    with pytest.raises(sd.GradientError, match="scalar"):
        sd.Trainer(tanh_network()["logits"], sd.optim.SGD())


@pytest.mark.parametrize("limit", [0.05, 100])
def test_clipping_bounds_the_joint_length(limit):
    trainer = make_trainer(sd.optim.SGD(1), clip_norm=limit)
    before = weights(trainer)
    slope = np.concatenate([each.ravel() for each in gradients(trainer.graph, DATA)])
    norm = trainer.step(DATA, {"norm": trainer.gradient_norm})["norm"]
    assert norm == pytest.approx(np.linalg.norm(slope), rel=1e-5)
    assert_allclose(before - weights(trainer), slope * min(1, limit / norm), atol=1e-6)


@pytest.mark.parametrize("device", ["numpy", pytest.param("wgpu", marks=pytest.mark.kernels)])
def test_accumulated_uneven_batches_equal_one_large_batch(device):
    optimizer = sd.optim.SGD(sd.schedules.Step(0.5, 1, 0.5), momentum=0.9)
    whole = make_trainer(optimizer, clip_norm=0.3)
    pieces = make_trainer(optimizer, clip_norm=0.3, accumulate=2, device=device)
    for _ in range(3):
        pieces.step(rows_of(DATA, 0, 23))
        assert_allclose(weights(pieces), weights(whole), atol=1e-6)
        pieces.step(rows_of(DATA, 23, 40))
        whole.step(DATA)
    assert_allclose(weights(pieces), weights(whole), atol=1e-6)


@pytest.mark.parametrize("device", ["numpy", pytest.param("wgpu", marks=pytest.mark.kernels)])
def test_a_nan_loss_applies_nothing_and_training_can_go_on(device):
    trainer, clean = make_trainer(device=device), make_trainer(device=device)
    with pytest.raises(sd.Error, match="loss is NaN") as caught:
        trainer.step({**DATA, "x": DATA["x"] * np.nan})
    assert isinstance(caught.value, FloatingPointError)
    assert trainer.steps == 0
    assert trainer.step(DATA) == clean.step(DATA)
    assert_array_equal(weights(trainer), weights(clean))


@pytest.mark.parametrize("device", ["numpy", "wgpu"])
@pytest.mark.parametrize("listeners", [[], [At(5, weights)]], ids=["alone", "raised in a listener"])
def test_fit_stops_at_the_step_whose_loss_is_nan(device, listeners):
    good = [make_data(seed=seed) for seed in range(6)]
    spoilt = [*good[:3], {**DATA, "x": DATA["x"] * np.nan}, *good[4:]]
    trainer, clean = make_trainer(device=device), make_trainer(device=device)
    with pytest.raises(FloatingPointError, match="loss is NaN"):
        trainer.fit(spoilt, listeners=listeners)
    assert (trainer.steps, trainer.epoch) == (3, 0)
    assert trainer.fit(good) == clean.fit(good)
    assert_array_equal(weights(trainer), weights(clean))


def test_a_loss_without_placeholders_needs_no_feeds(g):
    w = g.parameter("w", value=np.float16(3))
    trainer = sd.Trainer(w * w, sd.optim.Adam(0.5), device="numpy")
    assert trainer.step() == 9
    assert (w.value, w.value.dtype) == (2.5, np.float16)
