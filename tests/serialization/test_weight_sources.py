"""Some of the weights, shards, a model's folder, tied names, and the weights of a saved graph."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sdgraph as sd

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
ONES = np.ones(2, np.float32)


def model(seed):
    g = sd.Graph(seed)
    h = sd.layers.dense(g.placeholder("x", ("n", 2)), 3, name="a", bias_init=sd.init.normal())
    h = sd.nn.dropout(sd.layers.batch_norm(h, name="norm"), 0.5)
    sd.mean(sd.layers.dense(h, 1, name="b", bias_init=sd.init.normal()) ** 2).rename("loss")
    return g


def equal_weights(g, other):
    names = ["a/weight", "a/bias", "b/weight", "b/bias"]
    return [name for name in names if (g[name].value == other[name].value).all()]


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
@pytest.mark.parametrize("layout", ["native", "torch", "dotted"])
def test_some_of_the_weights(tmp_path, name, layout):
    source, path = model(1), tmp_path / name
    sd.save_weights(source, path, only=["[ab]/bias", source["b/weight"]], layout=layout)
    with pytest.raises(sd.FormatError, match=r"missing: 'a.weight'(.|\n)*only="):
        sd.load_weights(model(2), path, layout=layout)
    with pytest.raises(sd.FormatError, match=r"missing: 'a.weight'\n"):
        sd.load_weights(model(2), path, only="a/*", layout=layout)
    assert sd.load_weights(target := model(2), path, only="b/*", layout=layout) == ([], [])
    assert equal_weights(source, target) == ["b/weight", "b/bias"]
    assert not sd.load_weights(target, path, strict=False, layout=layout).unexpected
    assert equal_weights(source, target) == ["a/bias", "b/weight", "b/bias"]


def test_a_bad_selection_leaves_the_earlier_file(tmp_path):
    g, path = model(1), tmp_path / "w.safetensors"
    sd.save_weights(g, path, "a/bias")
    sd.layers.multi_head_attention(g.placeholder("q", (1, 2, 4)), num_heads=2, name="heads")
    with pytest.raises(sd.GraphError, match="matches no weight"):
        sd.save_weights(g, path, only=["b/*", "x"])
    with pytest.raises(sd.ConfigError, match="all or none of heads/wq, heads/wk"):
        sd.save_weights(g, path, only="heads/wq", layout="torch")
    assert list(load_file(path)) == ["a/bias"]


@pytest.mark.parametrize("checkpoint", [False, True])
def test_the_weights_of_a_saved_graph(tmp_path, checkpoint):
    source, target, path = model(1), model(2), tmp_path / "g.sdg"
    trainer = sd.Trainer(source["loss"], sd.optim.Adam(0.1), device="numpy")
    trainer.step({"x": np.arange(8.0).reshape(4, 2)})
    trainer.save(path) if checkpoint else sd.save(source, path)
    assert sd.load_weights(target, path) == ([], [])
    assert len(equal_weights(source, target)) == 4
    assert target["norm/running_mean"].value.any()

    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(sd.FormatError, match=r"^cannot load \S+: leaf .* checksum"):
        sd.load_weights(target, path)


@pytest.fixture
def sharded(g, tmp_path):
    """A folder with two shards of ones, for a graph of zeros."""
    g.parameter("u", (2,)), g.parameter("v", (2,))
    (folder := tmp_path / "model").mkdir()
    save_file({"u": ONES}, folder / FIRST)
    save_file({"v": ONES}, folder / SECOND)
    point_at(folder, SECOND)
    return folder


def point_at(folder, shard):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"u": FIRST, "v": shard}}))


def refused(g, path, message):
    with pytest.raises(sd.FormatError, match=message):
        sd.load_weights(g, path, strict=False)
    assert not g["u"].value.any() and not g["v"].value.any()


@pytest.mark.parametrize("name", ["", INDEX])
def test_shards(g, sharded, name):
    save_file({"u": 2 * ONES}, sharded / "consolidated.safetensors")
    assert sd.load_weights(g, sharded / name) == ([], [])
    assert g["u"].value.tolist() == g["v"].value.tolist() == [1, 1]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_shards_may_be_links_as_in_the_hubs_cache(g, sharded):
    for name in (FIRST, SECOND, INDEX):
        blob = (sharded / name).rename(sharded.parent / f"blob{name[6:11]}")
        (sharded / name).symlink_to(blob)
    sd.load_weights(g, sharded)
    assert g["v"].value.all()


def test_a_bad_shard_is_named_and_nothing_changes(g, sharded):
    (sharded / SECOND).write_bytes((sharded / SECOND).read_bytes()[:-1])
    refused(g, sharded, f"{SECOND}: it is cut short")
    (sharded / SECOND).write_text("version https://git-lfs.github.com/spec/v1")
    refused(g, sharded, f"{SECOND} is only a Git LFS pointer")
    save_file({"w": ONES}, sharded / SECOND)
    refused(g, sharded, f"lists 'v' in {SECOND}")
    save_file({"v": ONES[:1]}, sharded / SECOND)
    refused(g, sharded, "misshapen: 'v'")
    (sharded / SECOND).unlink()
    refused(g, sharded, f"missing from its folder: {SECOND}$")


def test_a_shard_must_be_a_safetensors_file_in_the_folder(g, sharded):
    save_file({"v": ONES}, outside := sharded.parent / "v.safetensors")
    for shard in (str(outside), "../v.safetensors", r"..\v.safetensors", "C:v.safetensors"):
        point_at(sharded, shard)
        refused(g, sharded, "outside the folder")
    for shard in (None, "a\0.safetensors", "a" * 300 + ".safetensors"):
        point_at(sharded, shard)
        refused(g, sharded, "must be a file's name")
    point_at(sharded, "pytorch_model-00002-of-00002.bin")
    refused(g, sharded, "pickles are never read")


@pytest.mark.parametrize("text", ["", '{"weight_map": ', "[" * 10**5, "[]", "{}"], ids=len)
def test_what_is_no_index(g, sharded, text):
    (sharded / INDEX).write_text(text)
    refused(g, sharded, "not JSON|no 'weight_map'")


def test_a_folder_must_leave_no_choice(g, sharded):
    whole = {"u": ONES, "v": ONES}
    save_file(whole, sharded / "model.safetensors")
    refused(g, sharded, f"pass one of: {INDEX}, model.safetensors$")
    (sharded / INDEX).unlink()
    (sharded / "model.safetensors").unlink()
    refused(g, sharded, f"has shards, such as {FIRST}, but no {INDEX}")
    (sharded / FIRST).unlink()
    (sharded / SECOND).rename(sharded / "pytorch_model.bin")
    refused(g, sharded, "pickles are never read")
    save_file(whole, sharded / "unet.safetensors")
    save_file(whole, sharded / "unet.fp16.safetensors")
    refused(g, sharded, "pass one of: unet.fp16.safetensors, unet.safetensors")
    (sharded / "unet.fp16.safetensors").rename(sharded / "._unet.safetensors")  # as macOS leaves
    assert sd.load_weights(g, sharded) == ([], [])


@pytest.mark.peers
@pytest.mark.parametrize("writer", ["safetensors", "hub", "hub shards"])
@pytest.mark.parametrize("tied", [True, False])
def test_a_tied_model_as_pytorchs_tools_write_it(g, tmp_path, writer, tied):
    import huggingface_hub
    import safetensors.torch
    import torch

    nn = torch.nn
    parts = {"words": nn.Embedding(4, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 4, False)}
    module = nn.ModuleDict(parts)
    module.head.weight = module.words.weight
    if writer == "safetensors":
        safetensors.torch.save_model(module, tmp_path / "model.safetensors")
    else:
        huggingface_hub.save_torch_model(
            module, tmp_path, max_shard_size=70 if "sh" in writer else 999
        )
    files = list(tmp_path.glob("*.safetensors"))
    assert (len(files) > 1) == (writer == "hub shards")
    assert not any("words.weight" in load_file(file) for file in files)

    h = sd.layers.embedding(g.placeholder("x", (3,), "int32"), 4, 4, name="words")
    h = sd.layers.dense(h, 4, name="mix")
    y = h @ g["words/weight"].T if tied else sd.layers.dense(h, 4, name="head", bias=False)
    assert sd.load_weights(g, tmp_path, layout="torch") == ([], [])
    expected = nn.Sequential(*parts.values())(torch.tensor([3, 0, 2])).detach()
    np.testing.assert_allclose(sd.run(y, {"x": [3, 0, 2]}, device="numpy"), expected, 1e-5, 1e-5)
