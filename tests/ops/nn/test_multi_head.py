import dataclasses

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.nn.attention_oracles import plain_multi_head

CONFIG = sd.nn.AttentionConfig(2, 4, 3, 5, 4, 4, 2, 4, biases=True)
UNUSUAL = sd.nn.AttentionConfig(
    2, 4, 3, 5, 4, 4, 2, 4, 0.5, True, "one_to_one", 0.25, 0.125, "TMBV", 9, 8, 7, 6
)


def arrays_for(rng, config=CONFIG, batch=2, queries=4, keys=6):
    shapes = {
        "q": (batch, queries, config.q_size),
        "k": (batch, keys, config.k_size),
        "v": (batch, keys, config.v_size),
        "weights": (config.weight_count,),
        "residuals": (batch, queries, config.output_size),
    }
    return {name: rng.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}


def declare(g, arrays):
    return {name: g.placeholder(name, x.shape, x.dtype) for name, x in arrays.items()}


def dispatches(plan):
    return [step for step in plan.steps if isinstance(step, sd.Dispatch)]


@pytest.mark.parametrize("spec", ["numpy", pytest.param("wgpu", marks=pytest.mark.kernels)])
def test_padding_has_no_effect_and_new_lengths_compile_nothing(g, rng, spec):
    device, config = sd.Device(spec), sd.nn.AttentionConfig(2, 4, 4, 4, v_proj_size=4)
    floats = arrays_for(rng, config)
    steps = {"q_lengths": [3, 4], "kv_lengths": [4, 0], "window_hi": [1, 0, 9, 9]}
    steps = {name: np.int32(x) for name, x in steps.items()}
    y = sd.nn.multi_head_attention(**declare(g, floats | steps), config=config)
    outputs = {"y": y} | sd.grad(sd.sum(y * y), {name: g[name] for name in floats})
    clean = sd.run(outputs, floats | steps, device=device)

    padding = {"q": np.s_[0, 3], "residuals": np.s_[0, 3], "k": np.s_[:, 4:], "v": np.s_[1]}
    poisoned = {name: x.copy() for name, x in floats.items()}
    for name, where in padding.items():
        poisoned[name][where] = np.nan
        assert not clean[name][where].any()
    for name, result in sd.run(outputs, poisoned | steps, device=device).items():
        np.testing.assert_array_equal(result, clean[name])
        assert np.isfinite(result).all()
    assert not clean["y"][0, 3].any()
    np.testing.assert_array_equal(clean["y"][1], floats["residuals"][1])

    pipelines = device.stats.pipelines
    feeds = floats | {name: x + 1 for name, x in steps.items()}
    result = sd.run(outputs, feeds, device=device)["y"]
    np.testing.assert_allclose(result, plain_multi_head(**feeds, config=config), atol=1e-5)
    assert device.stats.pipelines == pipelines


def test_an_empty_window_leaves_the_bias_and_the_residual(g, rng):
    arrays = arrays_for(rng)
    y = sd.nn.multi_head_attention(**declare(g, arrays), config=CONFIG, window_lo=[6] * 4)
    expected = arrays["residuals"] + CONFIG.split_weights(arrays["weights"])["bo"]
    np.testing.assert_array_equal(sd.run(y, arrays, device="numpy"), expected)


def test_steps_one_at_a_time_make_the_whole(g, rng):
    arrays = arrays_for(rng) | {"window_hi": np.arange(1, 5), "q_lengths": np.array([4, 2])}
    inputs, step = declare(g, arrays), g.placeholder("step", (), "int32")
    whole = sd.nn.multi_head_attention(**inputs, config=CONFIG)
    one = sd.nn.multi_head_attention(**inputs, config=CONFIG, step=step)
    steps = [sd.run(one, arrays | {step: t}, device="numpy") for t in range(4)]
    expected = sd.run(whole, arrays, device="numpy")
    np.testing.assert_allclose(np.concatenate(steps, axis=1), expected, atol=1e-6)
    with pytest.raises(sd.Error, match="step: an index is out of range"):
        sd.run(one, arrays | {step: 4}, device="numpy")


def test_each_dropout_acts_in_training_only(g, rng):
    arrays = arrays_for(rng, batch=40)
    inputs = declare(g, arrays)
    outputs = [
        sd.nn.multi_head_attention(**inputs, config=CONFIG, **rate) - inputs["residuals"]
        for rate in ({}, {"post_dropout": 0.5}, {"attention_dropout": 1})
    ]
    plain, post, inner = sd.run(outputs, arrays, device="numpy", training=True)
    assert np.mean(post == 0) == pytest.approx(0.5, abs=0.08)
    np.testing.assert_allclose(post[post != 0], 2 * plain[post != 0], atol=1e-5)
    bias = CONFIG.split_weights(arrays["weights"])["bo"]
    np.testing.assert_allclose(inner, np.broadcast_to(bias, inner.shape), atol=1e-6)
    for result in sd.run(outputs, arrays, device="numpy"):
        np.testing.assert_array_equal(result, plain)


def test_data_and_weight_gradients_cost_only_their_own_dispatches(g):
    x = g.placeholder("x", (2, 1024, 16))
    ends = g.placeholder("ends", (1024,), "int32")
    y = sd.layers.multi_head_attention(x, num_heads=2, window_hi=ends, attention_dropout=0.1)

    def plan(wrt):
        executor = sd.Executor(sd.grad(sd.sum(y * y), wrt), training=True)
        return executor.plan({x: x.shape, ends: ends.shape}, target=sd.DeviceInfo())

    data, weights, both = plan([x]), plan(g.parameters), plan([x, *g.parameters])
    assert max(len(dispatches(data)), len(dispatches(weights))) < len(dispatches(both))
    assert both.memory.weights == pytest.approx(4 * 4 * (16 * 16 + 16), abs=16)
    assert both.memory.reserve > 0
    assert both.memory.total < 1024 * 1024 * 4  # neither the scores nor the windows are stored


def test_the_flat_weights_have_the_documented_order():
    assert list(CONFIG.weight_shapes().items()) == [
        ("wq", (2, 4, 4)),
        ("wk", (2, 4, 3)),
        ("wv", (2, 2, 5)),
        ("wo", (2, 4, 2)),
        ("bq", (2, 4)),
        ("bk", (2, 4)),
        ("bv", (2, 2)),
        ("bo", (4,)),
    ]
    assert CONFIG.weight_count == 116
    pieces = CONFIG.split_weights(np.arange(116)).values()
    np.testing.assert_array_equal(np.concatenate([x.ravel() for x in pieces]), np.arange(116))
    assert list(CONFIG.replace(q_proj_size=0, o_proj_size=0).weight_shapes()) == [
        *("wk", "wv", "bk", "bv")
    ]


def test_a_config_survives_its_properties_and_a_file(g, rng, tmp_path):
    assert all(getattr(UNUSUAL, f.name) != f.default for f in dataclasses.fields(UNUSUAL))
    assert sd.nn.AttentionConfig.from_properties(UNUSUAL.properties()) == UNUSUAL
    q, k, v = (g.constant(rng.normal(size=(5, 2, 3, width))) for width in (4, 3, 5))
    y = sd.layers.multi_head_attention(q, k, v, config=UNUSUAL, kv_lengths=[5, 2, 3]).rename("y")
    sd.grad(sd.sum(y * y), q).rename("dq")
    sd.save(g, tmp_path / "model.sdg")
    loaded = sd.load(tmp_path / "model.sdg")
    assert loaded["y"].node.op.config == UNUSUAL
    ours, theirs = (sd.run([x["y"], x["dq"]], device="numpy", training=True) for x in (g, loaded))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("num_heads", 0),
        ("v_size", 0),
        ("q_size", 2.5),
        ("o_proj_size", -1),
        ("k_proj_size", 7),
        ("scale", -1.0),
        ("scale", np.nan),
        ("query_map", "many"),
        ("attention_dropout", 1.5),
        ("post_dropout", -0.1),
        ("layout", "BVT"),
        ("max_beam_size", 0),
        ("head_count", 2),
    ],
)
def test_a_bad_field_is_named_with_its_value(field, value):
    with pytest.raises(sd.ConfigError, match=f"{field}.*{value}"):
        CONFIG.replace(**{field: value})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.ones((2, 4, 5))}, sd.ShapeError, "q_size=4"),
        ({"k": np.ones((1, 6, 3))}, sd.ShapeError, "k must have the batch size of q"),
        ({"weights": np.ones(115)}, sd.ShapeError, r"flat weights must have shape \(116,\)"),
        ({"weights": {"wq": np.ones((2, 4, 4))}}, sd.ConfigError, "needs the weights"),
        ({"residuals": np.ones((2, 1, 4))}, sd.ShapeError, "residuals"),
        ({"window_lo": [0, 0]}, sd.ShapeError, "window_lo"),
        ({"window_hi": [1.0] * 4}, sd.DTypeError, "window_hi"),
        ({"kv_lengths": [1, 2, 3]}, sd.ShapeError, "kv_lengths"),
        ({"step": [0]}, sd.ShapeError, "step"),
        ({"layout": "BMTV"}, sd.ShapeError, "layout 'BMTV', q must have 4 axes"),
        ({"max_q_length": 3}, sd.ShapeError, "max_q_length=3"),
        ({"max_kv_length": 5}, sd.ShapeError, "max_kv_length=5"),
        ({"max_batch_size": 1}, sd.ShapeError, "max_batch_size=1"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(g, rng, changes, error, message):
    with pytest.raises(error, match=message):
        sd.nn.multi_head_attention(**declare(g, arrays_for(rng)) | changes, config=CONFIG)
    assert not g.nodes
    assert g.leaves == g.placeholders


def test_beams_and_limits_are_checked_against_the_feeds(g):
    q, k = g.placeholder("q", (1, "beams", 2, 3)), g.placeholder("k", (1, "shared", 2, 3))
    config = sd.nn.AttentionConfig(1, 3, 3, 3, max_beam_size=2)
    y = sd.nn.multi_head_attention(q, k, k, config=config)

    def run(beams, shared):
        feeds = {q: np.ones((1, beams, 2, 3)), k: np.ones((1, shared, 2, 3))}
        return sd.run(y, feeds, device="numpy")

    np.testing.assert_array_equal(run(2, 1), np.ones((1, 2, 2, 3)))
    with pytest.raises(sd.FeedError, match="max_beam_size=2"):
        run(3, 1)
    with pytest.raises(sd.FeedError, match="all_to_one"):
        run(2, 2)
