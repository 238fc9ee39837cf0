"""A file that is damaged, foreign or beyond a limit is refused, with the reason."""

import pickle
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import sdgraph as sd
from sdgraph.serialization import file_limits
from sdgraph.serialization.sdg.files import save_checkpoint
from tests.serialization.fuzz import Fuzzer
from tests.serialization.graphs import read_parts, write_parts


@pytest.fixture
def path(g, tmp_path):
    sd.tanh(g.placeholder("x", ("n", 2)) @ g.parameter("w", (2, 2)))
    sd.save(g, tmp_path / "g.sdg")
    return tmp_path / "g.sdg"


def test_every_truncation_and_a_flip_in_every_byte(path):
    data = path.read_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(sd.FormatError, match=r"g\.sdg"):
                sd.load(path)


@pytest.mark.parametrize("data", [b"text\n" * 9, pickle.dumps([1] * 9), b"PK\3\4" + bytes(40)])
def test_a_foreign_file(path, data):
    path.write_bytes(data)
    with pytest.raises(sd.FormatError, match="another format"):
        sd.load(path)


def test_weights_without_a_graph(path):
    save_file({"w": np.ones(2)}, path)
    with pytest.raises(sd.FormatError, match="load_weights"):
        sd.load(path)


def test_a_newer_version_is_named(path):
    write_parts(path, {"of another": "form"}, {}, version=7)
    with pytest.raises(sd.FormatError, match=r"version 7.*upgrade"):
        sd.load(path)


def test_a_missing_op_is_named_and_nothing_is_imported(path):
    content, tensors = read_parts(path)
    content["nodes"][1]["op"] = "colorsys.rgb_to_hsv"
    write_parts(path, content, tensors)
    modules = set(sys.modules)
    with pytest.raises(sd.UnsupportedError, match=r"'colorsys\.rgb_to_hsv'.*import the module"):
        sd.load(path)
    assert set(sys.modules) == modules


SUMS = [{"$dim": [[1, f"a{number}"], [1, f"b{number}"]]} for number in range(40)]
EDITS = {
    "must match the rows": ("leaves", 0, {"shape": [1, 3]}),
    "but its value is": ("leaves", 1, {"shape": [4]}),
    "value of 'v' is missing": ("leaves", 1, {"name": "v"}),
    "Initializer": ("leaves", 1, {"initializer": {"$float": "nan"}}),
    "not defined": ("nodes", 0, {"inputs": ["x", "later"]}),
    "is taken": ("nodes", 1, {"outputs": ["x"]}),
    "2 are named": ("nodes", 1, {"outputs": ["a", "b"]}),
    "'fast' is not a field": ("nodes", 1, {"fast": True}),
    "no property 'alpha'": ("nodes", 1, {"properties": {"alpha": 2}}),
    "the limit is 64": ("leaves", 0, {"shape": [1] * 65}),
    "too complex": ("leaves", 0, {"shape": [{"$dim": [[1, *SUMS]]}, 2]}),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_correct_checksum_is_not_trusted(path, message):
    content, tensors = read_parts(path)
    part, number, changes = EDITS[message]
    content[part][number] |= changes
    write_parts(path, content, tensors)
    with pytest.raises(sd.FormatError, match=message):
        sd.load(path)


@pytest.mark.parametrize("depth", [file_limits.MAX_DEPTH + 1, 1_000_000])
def test_deep_nesting(path, depth):
    write_parts(path, '{"nodes":' + "[" * depth + "]" * depth + "}", {})
    with pytest.raises(sd.FormatError, match="nested deeper"):
        sd.load(path)


def test_a_writer_keeps_to_the_limits_of_a_reader(g, path, monkeypatch):
    nested = {}
    for _ in range(file_limits.MAX_DEPTH):
        nested = {"in": nested}
    with pytest.raises(sd.LimitError, match="nested deeper"):
        save_checkpoint(g, path, lambda: nested, {})
    monkeypatch.setattr(file_limits, "MAX_NODES", 1)
    with pytest.raises(sd.LimitError, match="2 nodes"):
        sd.save(g, path)
    with pytest.raises(sd.FormatError, match="2 nodes"):
        sd.load(path)


@pytest.mark.parametrize("kind", Fuzzer.KINDS)
def test_a_sample_of_mutated_files(tmp_path, kind):
    fuzzer = Fuzzer(tmp_path)
    loaded = [fuzzer.run(kind, seed) for seed in range(80)]
    assert not all(loaded)
    assert any(loaded) or kind in ("damaged_graph", "edited_tensor_header")


def test_a_random_node_of_a_subgraph_needs_its_stream(g):
    x = g.placeholder("x", (3,))
    properties = sd.recompute(sd.nn.dropout, x).node.op.properties()
    properties["body"]["$subgraph"]["nodes"][0][-1] = None
    with pytest.raises(sd.ConfigError, match="has no stream"):
        g.apply("recompute", x, **properties)
