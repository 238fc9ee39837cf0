"""The parameters that layers create: their names, shapes, first values and sharing."""

import numpy as np
import pytest

import sdgraph as sd

layers = sd.layers
ROWS, SEQUENCE, IMAGE, VOLUME = ("batch", 6), ("batch", 5, 6), (2, 5, 5, 6), (2, 5, 5, 5, 6)
AFFINE = {"weight": (6,), "bias": (6,)}


def recurrent(width):
    return {
        "weight_ih": (6, width),
        "weight_hh": (2, width),
        "bias_ih": (width,),
        "bias_hh": (width,),
    }


# The layer, its input, its arguments, its settings, and the leaves that it creates, in order.
LAYERS = [
    ("dense", SEQUENCE, [4], {}, {"weight": (6, 4), "bias": (4,)}),
    ("conv1d", SEQUENCE, [4, 3], {"stride": 2}, {"weight": (3, 6, 4), "bias": (4,)}),
    ("conv2d", IMAGE, [4, (3, 2)], {"groups": 2}, {"weight": (3, 2, 3, 4), "bias": (4,)}),
    ("conv2d", IMAGE, [4, 1], {"data_format": "NCHW"}, {"weight": (1, 1, 5, 4), "bias": (4,)}),
    ("conv3d", VOLUME, [4, 2], {}, {"weight": (2, 2, 2, 6, 4), "bias": (4,)}),
    ("conv_transpose1d", SEQUENCE, [4, 3], {}, {"weight": (3, 4, 6), "bias": (4,)}),
    ("conv_transpose2d", IMAGE, [4, 3], {"groups": 2}, {"weight": (3, 3, 2, 6), "bias": (4,)}),
    ("conv_transpose3d", VOLUME, [4, 1], {}, {"weight": (1, 1, 1, 4, 6), "bias": (4,)}),
    ("depthwise_conv2d", IMAGE, [3], {"stride": 2}, {"weight": (3, 3, 6, 1), "bias": (6,)}),
    (
        "separable_conv2d",
        IMAGE,
        [4, 3],
        {"padding": "same"},
        {"depthwise_weight": (3, 3, 6, 1), "pointwise_weight": (1, 1, 6, 4), "bias": (4,)},
    ),
    ("layer_norm", SEQUENCE, [], {"axis": (2, 1), "eps": 0.5}, {"weight": (5, 6), "bias": (5, 6)}),
    ("rms_norm", ROWS, [], {"eps": 0.5}, {"weight": (6,)}),
    ("instance_norm", IMAGE, [], {"eps": 0.5}, AFFINE),
    ("prelu", ROWS, [6], {}, {"weight": (6,)}),
    ("lstm", SEQUENCE, [2], {"reverse": True}, recurrent(8)),
    ("gru", SEQUENCE, [2], {"lengths": [5, 3]}, recurrent(6)),
    ("group_norm", IMAGE, [3], {"eps": 0.5}, AFFINE),
    ("batch_norm", ROWS, [], {"eps": 0.5}, {**AFFINE, "running_mean": (6,), "running_var": (6,)}),
]
every_layer = pytest.mark.parametrize(
    ("kind", "shape", "arguments", "settings", "leaves"), LAYERS, ids=[row[0] for row in LAYERS]
)


def stored(g):
    return [leaf for leaf in g.leaves if leaf.kind in ("parameter", "state")]


def output(result):
    return result[0] if isinstance(result, tuple) else result


@every_layer
def test_a_layer_is_its_function_of_named_parameters(
    g, rng, kind, shape, arguments, settings, leaves
):
    x = g.placeholder("x", shape)
    y = getattr(layers, kind)(x, *arguments, name="it", **settings)
    assert {v.name: v.shape for v in stored(g)} == {f"it/{k}": s for k, s in leaves.items()}
    again = getattr(layers, kind)(x, *arguments, name="it", reuse=True, **settings)
    with pytest.raises(sd.GraphError, match="reuse=True"):
        getattr(layers, kind)(x, *arguments, name="it", **settings)

    own = stored(g)
    assert len(own) == len(leaves)
    for leaf in own:
        leaf.value = rng.uniform(0.1, 1, leaf.shape)
    own = {"group_norm": [*arguments, *own], "batch_norm": own[2:] + own[:2]}.get(kind, own)
    plain = getattr(sd.nn, "linear" if kind == "dense" else kind)(x, *own, **settings)
    feeds = {x: rng.normal(size=(2, *shape[1:]))}
    *results, expected = sd.run([output(v) for v in (y, again, plain)], feeds, device="numpy")
    np.testing.assert_array_equal(results, [expected, expected])


@every_layer
def test_initialisers_and_leaving_out_the_bias(g, kind, shape, arguments, settings, leaves):
    if any("bias" in name for name in leaves):
        settings = settings | {"bias": False}
    getattr(layers, kind)(
        g.placeholder("x", shape), *arguments, init=sd.init.constant(3), **settings
    )
    assert [v.name for v in g.parameters] == [f"{kind}/{k}" for k in leaves if "weight" in k]
    assert all((v.value == 3).all() for v in g.parameters)


def test_generated_names_count_up_within_a_scope(g):
    x = g.placeholder("x", ROWS)
    layers.dense(layers.dense(x, 2, bias=False), 2, bias=False)
    with g.scope("block"):
        layers.dense(x, 2, bias=False)
    assert [v.name for v in g.parameters] == [
        "dense/weight",
        "dense_1/weight",
        "block/dense/weight",
    ]


def test_a_depthwise_layer_starts_at_a_scale_that_ignores_the_channel_count(g):
    layers.depthwise_conv2d(g.placeholder("x", (1, 4, 4, 256)), 3, multiplier=2, name="it")
    assert g["it/weight"].shape == (3, 3, 256, 2)
    assert g["it/weight"].value.var() == pytest.approx(2 / (9 + 18), rel=0.1)


def test_a_config_may_give_the_kernel(g):
    config = sd.nn.Conv2DConfig(kernel=3, padding="same")
    assert layers.conv2d(g.placeholder("x", IMAGE), 4, config=config, stride=2).shape == (
        2,
        3,
        3,
        4,
    )


def test_the_padding_row_starts_as_zeros_and_gets_no_gradient(g, tmp_path):
    y = layers.embedding(g.placeholder("i", (4,), "int32"), 3, 2, name="it", padding_idx=-1)
    gradient = sd.run(sd.grad(sd.sum(y), g["it/weight"]), {"i": [0, 2, 0, -1]}, device="numpy")
    assert gradient.tolist() == [[2, 2], [0, 0], [0, 0]]
    sd.save(g, tmp_path / "model.sdg")
    loaded = sd.load(tmp_path / "model.sdg")
    loaded.reset_parameters(1)
    for graph in (g, loaded):
        assert graph["it/weight"].value.any(1).tolist() == [True, True, False]
    with pytest.raises(sd.Error, match="embedding: an index is out of range"):
        sd.run(y, {"i": [0, 1, 2, 3]}, device="numpy")


def test_a_layer_inside_a_loop_has_one_set_of_parameters(g, rng):
    x = g.placeholder("x", (2, 3))
    y, _ = sd.scan(lambda h, _: (layers.dense(h, 3, bias=False), None), x, None, length=2)
    (weight,), value = g.parameters, rng.normal(size=(2, 3))
    expected = value @ weight.value @ weight.value
    np.testing.assert_allclose(sd.run(y, {x: value}, device="numpy"), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: layers.gru(x, 2, name="first"), sd.GraphError, "reuse=True"),
        (lambda x: layers.dense(x, 5, name="first", reuse=True), sd.ShapeError, "first/weight"),
        (lambda x: layers.dense(x, 4, name="other", reuse=True), sd.GraphError, "no earlier call"),
        (lambda x: layers.dense(x, 4, reuse=True), sd.ConfigError, "needs the name"),
        (lambda x: layers.dense(x, 0), sd.ConfigError, "units must be a positive int"),
        (lambda x: layers.dense(x, 2, bias_init=0.5), sd.ConfigError, "initialiser"),
        (lambda x: layers.layer_norm(x, axis=0), sd.ShapeError, "must be static"),
        (lambda x: layers.conv1d(x, 4), sd.ConfigError, "kernel size"),
        (lambda x: layers.conv1d(x, 4, 3, strides=2), sd.ConfigError, "stride"),
        (lambda x: layers.conv1d(x, 4, 3, groups=4), sd.ShapeError, "groups=4"),
        (lambda x: layers.conv1d(x, 4, 9), sd.ShapeError, "conv1d"),
        (lambda x: layers.conv2d(x, 4, 3), sd.ShapeError, "4 axes"),
        (lambda x: layers.embedding(x, 4, 3), sd.DTypeError, "indices"),
        (lambda x: layers.embedding(x, 4, 3, padding_idx=4), sd.ConfigError, "padding_idx"),
        (lambda x: layers.lstm(x, 2, state=x), sd.ConfigError, "a pair"),
        (lambda x: layers.gru(x, 2, state=x), sd.ShapeError, "initial state"),
    ],
)
def test_a_mistake_raises_and_leaves_no_parameter(g, call, error, message):
    x = g.placeholder("x", SEQUENCE)
    layers.dense(x, 4, name="first")
    before = g.nodes, list(g.leaves)
    with pytest.raises(error, match=message):
        call(x)
    assert (g.nodes, g.leaves) == before
