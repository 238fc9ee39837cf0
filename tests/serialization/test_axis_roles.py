"""The roles of a weight's axes decide its order in PyTorch, and are saved with the graph."""

import hashlib
import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import sdgraph as sd


def as_pytorch_has_it(g, folder, name):
    sd.save_weights(g, folder / "w.npz", only=name, layout="torch")
    with np.load(folder / "w.npz") as file:
        (array,) = file.values()
    return array


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["sdgraph"]


def save_with_roles(g, path, roles):
    """Save a graph with other roles than its own, or with none, as the format's page says."""
    sd.save(g, path)
    text = json.dumps(json.loads(metadata_of(path))["content"])
    text += "" if roles is None else f',"axis_roles":{json.dumps(roles)}'
    digest = hashlib.sha256(text.encode()).hexdigest()
    sealed = f'{{"version":1,"sha256":"{digest}","content":{text}}}'
    save_file(load_file(path), path, {"sdgraph": sealed})
    return path


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_layer_decides_whatever_the_name_and_the_other_uses(g, tmp_path, reloaded):
    h = sd.layers.embedding(g.placeholder("i", ("n",), "int32"), 3, 3, name="words")
    h = sd.layers.dense(h, 3, name="fc")
    table, matrix = g["words/weight"], g["fc/weight"].rename("kernel")
    h @ table @ matrix.T
    if reloaded:
        sd.save(g, tmp_path / "g.sdg")
        g = sd.load(tmp_path / "g.sdg")
    np.testing.assert_array_equal(as_pytorch_has_it(g, tmp_path, "kernel"), matrix.value.T)
    np.testing.assert_array_equal(as_pytorch_has_it(g, tmp_path, "words/weight"), table.value)


def test_use_gives_the_same_orders_for_a_graph_saved_without_roles(g, tmp_path):
    h = sd.layers.embedding(g.placeholder("i", ("n", 2, 2), "int32"), 2, 2)
    h = sd.layers.conv_transpose2d(sd.layers.conv2d(h, 2, 2), 2, 2)
    h = sd.layers.depthwise_conv2d(h, 2, multiplier=2, padding="same")
    h = sd.layers.separable_conv2d(h, 2, 2, padding="same")
    sd.layers.gru(sd.layers.dense(h.reshape(-1, 8), 8)[None], 2)
    bare = sd.load(save_with_roles(g, tmp_path / "g.sdg", None))
    assert all(x._axis_roles for x in g.parameters if x.ndim > 1)
    assert not any(x._axis_roles for x in bare.parameters)
    for number, graph in enumerate([g, bare]):
        path = tmp_path / f"{number}.safetensors"
        sd.save_weights(graph, path, layout="torch", flattened="channels_first")
    assert (tmp_path / "0.safetensors").read_bytes() == (tmp_path / "1.safetensors").read_bytes()


def test_roles_are_outside_the_content_and_under_the_checksum(g, tmp_path):
    sd.layers.dense(g.placeholder("x", (1, 2)), 2, name="fc")
    sd.save(g, path := tmp_path / "g.sdg")
    text = metadata_of(path)
    assert text.startswith('{"version":1,')
    assert text.endswith('},"axis_roles":{"fc/weight":["in","out"]}}')
    path.write_bytes(path.read_bytes().replace(rb"in\",\"out", rb"out\",\"in"))
    with pytest.raises(sd.FormatError, match="checksum"):
        sd.load(path)


def test_bad_roles_are_refused_and_unknown_ones_left_out(g, tmp_path):
    g.parameter("w", (2, 2))
    for roles in ([], {"v": ["in", "out"]}, {"w": ["in"]}, {"w": "io"}):
        with pytest.raises(sd.FormatError, match=r"axis.roles"):
            sd.load(save_with_roles(g, tmp_path / "g.sdg", roles))
    loaded = sd.load(save_with_roles(g, tmp_path / "g.sdg", {"w": ["expert", "in"]}))
    assert loaded["w"]._axis_roles is None


def test_the_importer_records_no_roles_for_a_matrix_that_is_used_both_ways(g, tmp_path):
    y = sd.layers.dense(g.placeholder("x", ("n", 3)), 3, name="fc") @ g["fc/weight"].T
    sd.onnx.save(y, tmp_path / "m.onnx")
    with pytest.raises(sd.UnsupportedError, match="different ones"):
        as_pytorch_has_it(sd.onnx.load(tmp_path / "m.onnx", trainable=True), tmp_path, "fc/weight")


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_imported_model_gives_its_weights_back_to_pytorch(tmp_path):
    import torch
    from safetensors.torch import save_file

    nn = torch.nn
    module = nn.Sequential(
        *(nn.Embedding(2, 2), nn.Conv2d(2, 2, 2), nn.ConvTranspose2d(2, 2, 2)),
        *(nn.Conv2d(2, 2, 1, groups=2), nn.Flatten(), nn.Linear(8, 8)),
    )
    feed = torch.randint(2, (3, 2, 2))
    torch.onnx.export(module, (feed,), tmp_path / "m.onnx", input_names=["x"], dynamo=False)
    g = sd.onnx.load(tmp_path / "m.onnx", trainable=True)
    state = {name: torch.randn_like(x) for name, x in module.state_dict().items()}
    module.load_state_dict(state)
    save_file(state, tmp_path / "w.safetensors")
    sd.load_weights(g, tmp_path / "w.safetensors", layout="torch")
    found = sd.run(g.outputs[0], {"x": feed.numpy()}, device="numpy")
    np.testing.assert_allclose(found, module(feed).detach(), 1e-4, 1e-4)
