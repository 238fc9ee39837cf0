"""`layout="torch"`. The sizes are square wherever they can be, so that no shape gives it away."""

import numpy as np
import pytest

import sdgraph as sd

SQUARE = np.arange(9, dtype=np.float32).reshape(3, 3)


def load_square(g, folder, name="fc.weight"):
    np.savez(folder / "w.npz", **{name: SQUARE})
    sd.load_weights(g, folder / "w.npz", layout="torch", strict=False)


USES = {
    "dense": (lambda x, i, w: x @ w, SQUARE.T),
    "cast": (lambda x, i, w: x.astype("float16") @ w.astype("float16"), SQUARE.T),
    "normalised": (lambda x, i, w: x @ (w / sd.sqrt(sd.sum(w * w))), SQUARE.T),
    "regularised": (lambda x, i, w: sd.grad(sd.sum(x @ w) + sd.sum(w * w), w), SQUARE.T),
    "in a loop": (lambda x, i, w: sd.scan(lambda c, r: (c @ w + r, r), x[0], x), SQUARE.T),
    "in a branch": (lambda x, i, w: sd.cond(i[0] > 0, lambda: x @ w, lambda: x), SQUARE.T),
    "already transposed": (lambda x, i, w: x @ w.T, SQUARE),
    "embedding": (lambda x, i, w: sd.nn.embedding(i, w), SQUARE),
    "tied embedding": (lambda x, i, w: sd.take(w, i, axis=0) @ w.T, SQUARE),
    "added to the data": (lambda x, i, w: x + w[:1], SQUARE),
    "unused": (lambda x, i, w: x, None),
    "only summed": (lambda x, i, w: x * sd.sum(w), None),
    "both ways": (lambda x, i, w: sd.nn.embedding(i, w) @ w, None),
}


@pytest.mark.parametrize("use", USES)
def test_the_use_decides_or_it_is_refused(g, tmp_path, use):
    build, expected = USES[use]
    w = g.parameter("fc/weight", value=np.zeros((3, 3)))
    build(g.placeholder("x", ("n", 3)), g.placeholder("i", ("n",), "int32"), w)
    if expected is None:
        with pytest.raises(sd.UnsupportedError, match="fc/weight"):
            load_square(g, tmp_path)
        assert not w.value.any()
    else:
        load_square(g, tmp_path)
        np.testing.assert_array_equal(w.value, expected)


def test_a_square_matrix_that_is_no_layers_is_refused(g, tmp_path):
    g.placeholder("x", ("n", 3)) @ g.parameter("projection", (3, 3))
    with pytest.raises(sd.UnsupportedError, match="square"):
        load_square(g, tmp_path, "projection")


def flattened(g, groups=None):
    h = sd.layers.conv2d(g.placeholder("x", ("n", 2, 2, 1)), 4, 1, name="conv")
    return (sd.layers.group_norm(h, groups) if groups else h).reshape(-1, 16)


@pytest.mark.parametrize("groups", [None, 1, 2, 4])
def test_a_flattened_image_must_be_explained(g, tmp_path, groups):
    sd.layers.dense(sd.recompute(sd.nn.relu, flattened(g, groups)), 2, name="fc")
    with pytest.raises(sd.ConfigError, match="flattened='channels_first'"):
        sd.save_weights(g, tmp_path / "w.npz", layout="torch")


def test_a_norm_after_flattening_is_refused(g, tmp_path):
    sd.layers.dense(sd.layers.batch_norm(flattened(g)), 2, name="fc")
    with pytest.raises(sd.UnsupportedError, match="flattened image"):
        sd.save_weights(g, tmp_path / "w.npz", layout="torch", flattened="channels_first")


@pytest.mark.parametrize("like_torch", [False, True])
def test_a_vector_that_becomes_an_image_must_be_explained(g, tmp_path, like_torch):
    h = sd.layers.dense(g.placeholder("x", ("n", 3)), 8).reshape(-1, 2, 2, 2)
    sd.layers.conv2d(sd.nn.relu(sd.moveaxis(h, 1, 3) if like_torch else h), 1, 1)
    if not like_torch:
        with pytest.raises(sd.ConfigError, match="reshaped to an image"):
            sd.save_weights(g, tmp_path / "w.npz", layout="torch")
    order = None if like_torch else "channels_last"
    sd.save_weights(g, tmp_path / "w.npz", layout="torch", flattened=order)
    np.testing.assert_array_equal(
        np.load(tmp_path / "w.npz")["dense.weight"], g["dense/weight"].value.T
    )


def test_pooling_and_norms_flatten_nothing(g, tmp_path):
    h = sd.layers.conv2d(g.placeholder("x", ("n", 2, 2, 1)), 4, 1)
    h = sd.layers.conv2d(sd.layers.group_norm(sd.layers.dense(h, 4), 2), 4, 1)
    sd.layers.dense(sd.mean(h, axis=(1, 2), keepdims=True).reshape(-1, 4), 4, name="fc")
    sd.save_weights(g, tmp_path / "w.npz", layout="torch")
    np.testing.assert_array_equal(np.load(tmp_path / "w.npz")["fc.weight"], g["fc/weight"].value.T)


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def check_against(torch, module, forward, y, feed, folder, dtype="float32", **options):
    """Load the module's weights, compare the results, and save the same weights back."""
    from safetensors.torch import load_file, save_file

    state = module.eval().state_dict()
    for tensor in state.values():
        if tensor.is_floating_point():
            tensor.copy_((tensor + torch.rand_like(tensor) / 2).to(getattr(torch, dtype)))
    stored = {k: v.to(getattr(torch, dtype)) if v.ndim else v for k, v in state.items()}
    save_file(stored, folder / "in.safetensors")
    sd.load_weights(y.graph, folder / "in.safetensors", layout="torch", **options)
    expected = forward(torch.from_numpy(feed)).detach().numpy()
    np.testing.assert_allclose(sd.run(y, {"x": feed}, device="numpy"), expected, 1e-4, 1e-4)

    sd.save_weights(y.graph, folder / "out.safetensors", layout="torch", **options)
    saved = load_file(folder / "out.safetensors")
    assert set(saved) == {name for name in state if "num_batches_tracked" not in name}
    assert all(torch.equal(tensor, state[name]) for name, tensor in saved.items())


@pytest.mark.peers
@pytest.mark.parametrize("how", ["channels_first", "channels_last", "permuted", "NCHW"])
def test_a_convolutional_network(torch, g, rng, tmp_path, how):
    nn, layers = torch.nn, sd.layers
    features = nn.Sequential(
        *(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 6, 2, groups=3)),
        *(nn.Conv2d(6, 4, 2, groups=2), nn.Conv2d(4, 4, 1)),
    )
    module = nn.ModuleDict({"features": features, "fc": nn.Linear(16, 16), "out": nn.Linear(16, 1)})

    def forward(x):
        h = features(x.permute(0, 3, 1, 2))
        h = h.permute(0, 2, 3, 1) if how == "channels_last" else h
        return module.out(module.fc(h.flatten(1)))

    h, first = g.placeholder("x", ("n", 6, 6, 3)), how == "NCHW"
    form = {"data_format": "NCHW" if first else "NHWC"}
    with g.scope("features"):
        h = layers.conv2d(sd.moveaxis(h, 3, 1) if first else h, 3, 3, name="0", **form)
        h = sd.nn.relu(layers.batch_norm(h, name="1", axis=1 if first else -1))
        h = layers.depthwise_conv2d(h, 2, multiplier=2, name="3", **form)
        h = layers.conv2d(
            layers.conv2d(h, 4, 2, groups=2, name="4", **form), 4, 1, name="5", **form
        )
    h = sd.nn.dropout((sd.moveaxis(h, 3, 1) if how == "permuted" else h).reshape(-1, 16), 0.5)
    y = layers.dense(layers.dense(h, 16, name="fc"), 1, name="out")
    options = {"flattened": how} if how.startswith("channels") else {}
    images = rng.normal(size=(2, 6, 6, 3)).astype(np.float32)
    check_against(torch, module, forward, y, images, tmp_path, **options)


@pytest.mark.peers
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_a_language_model(torch, g, rng, tmp_path, dtype):
    nn = torch.nn
    module = nn.Sequential(nn.Embedding(5, 5), nn.LayerNorm((5, 5)), nn.Linear(5, 5))
    h = sd.layers.embedding(g.placeholder("x", ("n", 5), "int32"), 5, 5, name="0")
    y = sd.layers.dense(sd.layers.layer_norm(h, axis=(1, 2), name="1"), 5, name="2")
    check_against(torch, module, module, y, rng.integers(0, 5, (2, 5)), tmp_path, dtype)


@pytest.mark.peers
def test_one_dimensional_and_transposed_convolutions(torch, g, rng, tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv1d(2, 2, 2), torch.nn.ConvTranspose1d(2, 2, 2, 2))
    y = g.placeholder("x", ("n", 2, 5))
    for number, (function, stride) in enumerate([(sd.nn.conv1d, 1), (sd.nn.conv_transpose1d, 2)]):
        weights = g.parameter(f"{number}/weight", (2, 2, 2)), g.parameter(f"{number}/bias", (2,))
        y = function(y, *weights, stride=stride, data_format="NCW")
    check_against(torch, module, module, y, rng.random((2, 2, 5), np.float32), tmp_path)


@pytest.mark.peers
@pytest.mark.parametrize("key_width", [4, 3])
def test_multi_head_attention(torch, g, rng, tmp_path, key_width):
    attention = torch.nn.MultiheadAttention(4, 2, kdim=key_width, batch_first=True)
    x = g.placeholder("x", ("n", 3, 4))
    y = sd.layers.multi_head_attention(x, x[..., :key_width], x, num_heads=2, name="0")

    def forward(x):
        return attention(x, x[..., :key_width], x)[0]

    feed = rng.normal(size=(2, 3, 4)).astype(np.float32)
    check_against(torch, torch.nn.Sequential(attention), forward, y, feed, tmp_path)


@pytest.mark.peers
def test_recurrent_layers(torch, g, rng, tmp_path):
    gru = torch.nn.GRU(6, 2, batch_first=True)
    lstm = torch.nn.LSTM(2, 2, num_layers=2, bidirectional=True, batch_first=True)
    y = sd.layers.gru(g.placeholder("x", ("n", 3, 6)), 2, name="0")[0]
    for number in range(2):
        ahead = sd.layers.lstm(y, 2, name=f"1/l{number}")[0]
        back = sd.layers.lstm(y, 2, name=f"1/l{number}_reverse", reverse=True)[0]
        y = sd.concat([ahead, back], axis=-1)
    module, feed = torch.nn.Sequential(gru, lstm), rng.normal(size=(2, 3, 6)).astype(np.float32)
    check_against(torch, module, lambda x: lstm(gru(x)[0])[0], y, feed, tmp_path)


def test_the_dotted_layout_changes_names_and_no_axis(g, tmp_path):
    sd.layers.dense(g.placeholder("x", ("n", 3)), 3, name="block/fc", bias=False)
    np.savez(tmp_path / "w.npz", **{"block.fc.weight": SQUARE})
    sd.load_weights(g, tmp_path / "w.npz", layout="dotted")
    np.testing.assert_array_equal(g["block/fc/weight"].value, SQUARE)
    sd.save_weights(g, tmp_path / "again.npz", layout="dotted")
    np.testing.assert_array_equal(np.load(tmp_path / "again.npz")["block.fc.weight"], SQUARE)

    g.parameter("block.fc/weight", (3, 3))
    with pytest.raises(sd.GraphError, match="same name"):
        sd.load_weights(g, tmp_path / "w.npz", layout="dotted")
