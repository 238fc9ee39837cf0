"""What an exported file holds, and what is refused. Our own importer reads it back."""

import errno
import os
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import sdgraph as sd
from sdgraph.serialization.onnx import file_writer
from tests.serialization.onnx.exports import exported, image_model, op_types
from tests.serialization.onnx.models import assert_same, floats


def names(entries):
    return [entry.name for entry in entries]


def sizes(declared):
    return [size.dim_param or size.dim_value for size in declared.type.tensor_type.shape.dim]


def test_a_model_keeps_names_values_and_dims_and_only_what_it_needs(g, tmp_path):
    x, labels = g.placeholder("x", ("batch", 3)), g.placeholder("labels", ("batch",), "int32")
    hidden = sd.tanh(sd.layers.dense(x, 4, name="fc")).rename("скрытый слой")
    y = sd.concat([hidden, hidden]).rename("y")
    sd.losses.cross_entropy(sd.layers.dense(hidden, 2, name="unused"), labels)
    g["fc/bias"].value = floats(4)
    before = len(g.nodes)
    model = exported(y, tmp_path)
    assert len(g.nodes) == before
    assert (names(model.graph.input), sizes(model.graph.input[0])) == (["x"], ["batch", 3])
    assert (names(model.graph.output), sizes(model.graph.output[0])) == (["y"], ["2 * batch", 4])
    assert names(model.graph.initializer) == ["fc/weight", "fc/bias"]
    loaded = sd.onnx.load(tmp_path / "model.onnx")
    np.testing.assert_array_equal(loaded["fc/bias"].value, floats(4))
    found, expected = (
        sd.run([each["y"], each[hidden.name]], {"x": floats(5, 3)}, device="numpy")
        for each in (loaded, g)
    )
    assert_same(found, expected)


def test_the_weights_are_those_that_the_device_last_wrote(g, tmp_path):
    w = g.parameter("w", value=[1.0, 2.0])
    sd.Executor(sd.sum(w), updates={w: 3 * w}).run()
    (weight,) = exported(-w, tmp_path).graph.initializer
    assert onnx.numpy_helper.to_array(weight).tolist() == [3, 6]


def test_inputs_keep_their_order_and_one_may_give_only_a_size(g, tmp_path):
    a, _, b = g.placeholder("a", ("n",)), g.placeholder("no", (2,)), g.placeholder("b", ("m",))
    assert names(exported(b / a.shape[0], tmp_path).graph.input) == ["a", "b"]
    twin = g.placeholder("twin", ("n",))
    assert names(exported(twin / a.shape[0], tmp_path).graph.input) == ["twin"]


def test_outputs_may_be_leaves_repeats_or_a_dict(g, tmp_path):
    x, w = g.placeholder("x", (2,)), g.parameter("w", value=[1.0, 2.0])
    y = (x * w).rename("y")
    assert names(exported([y, x, w, y], tmp_path).graph.output) == ["y", "x", "w", "y:1"]
    assert names(exported({"a": y, "b": x, "y": -y}, tmp_path).graph.output) == ["a", "b", "y"]
    with pytest.raises(sd.GraphError, match="'w' needs another key"):
        exported(sd.grad(sd.sum(y * y), {"w": w}), tmp_path)


def test_a_name_may_be_one_that_the_exporter_would_make(g, tmp_path):
    x = g.placeholder("x", (2,))
    for number in range(12):
        x = sd.exp(x + g.parameter(f"add_{number}", value=0.0))
    exported(x, tmp_path)


def test_what_is_not_an_output_is_refused(g, tmp_path):
    x, inner = g.placeholder("x", ()), []
    sd.cond(x > 0, lambda: inner.append(-x) or inner[0], lambda: x)
    other = sd.Graph().placeholder("z", ())
    for outputs in ([], g, "x", {1: x}, [x, other], inner, x.rename("\ud800")):
        with pytest.raises(sd.GraphError):
            sd.onnx.save(outputs, tmp_path / "model.onnx")
    assert not [*tmp_path.iterdir()]


def test_layers_leave_as_the_standard_has_them_and_training_is_folded_away(g, tmp_path):
    found = op_types(exported(image_model(g, (8, 8)), tmp_path))
    layers = "Conv BatchNormalization Relu MaxPool Conv ConvTranspose AveragePool ReduceMean"
    layers += " LayerNormalization Mul Add MatMul Add Softmax"
    assert [op for op in found if op not in ("Constant", "Transpose", "Reshape", "Expand")] == (
        layers.split()
    )


def test_a_network_comes_back_with_its_parameters_and_its_numbers(g, tmp_path):
    y = image_model(g)
    exported(y, tmp_path)
    loaded, feeds = sd.onnx.load(tmp_path / "model.onnx", trainable=True), {"x": floats(2, 9, 8, 3)}
    assert set(names(loaded.parameters)) == set(names(g.parameters))
    assert_same(*(sd.run(each, feeds, device="numpy") for each in (loaded.outputs, [y])))


def test_a_branch_on_the_mode_is_decided_and_others_stay(g, tmp_path):
    x = g.placeholder("x", ())
    assert op_types(exported(sd.cond(g.training, sd.exp, sd.sin, x), tmp_path)) == ["Sin"]
    assert op_types(exported(sd.cond(x > 0, sd.exp, sd.sin, x), tmp_path)).count("If") == 1


@dataclass(frozen=True)
class LimitConfig(sd.Config):
    limit: float = 1.0


class SoftClip(sd.Op):
    config: LimitConfig

    def expand(self, x):
        return [self.config.limit * sd.tanh(x / self.config.limit)]


class Slide(sd.ElementwiseOp):
    """It has the name of one of our own classes."""

    def expression(self, x):
        return f"2.0 * {x}"


class Blur(sd.Op):
    def infer_dtypes(self, x):
        return [x]

    def infer_shapes(self, x):
        return [x]

    def shader(self, inputs, outputs):
        raise AssertionError("an export needs no shader")


class FastBlur(Blur):
    def expand(self, x):
        return [sd.sqrt(x)]


def test_a_custom_op_leaves_through_its_expansion(g, tmp_path):
    found = op_types(exported(FastBlur()(SoftClip(limit=2.0)(g.placeholder("x", (3,)))), tmp_path))
    assert found == ["Constant", "Div", "Tanh", "Mul", "Sqrt"]


def test_ops_that_are_only_wgsl_are_all_named_and_the_old_file_stays(g, tmp_path):
    x = g.placeholder("x", ())
    y = sd.cond(x > 0, lambda: Blur()(x), lambda: x) + Slide()(x)
    (tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(sd.UnsupportedError, match=r"(?s)Blur, Slide .* expand .*test_export\.py"):
        sd.onnx.save(y, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == b"old"


@pytest.fixture
def large(g, monkeypatch):
    """An output whose weights are above protobuf's limit, which is lowered for the purpose."""
    monkeypatch.setattr(file_writer, "MAX_PROTOBUF_BYTES", 10_000)
    return sd.layers.dense(sd.layers.dense(g.placeholder("x", ("n", 50)), 60), 9)


def test_weights_that_protobuf_cannot_hold_go_beside_the_model(g, large, tmp_path):
    path = tmp_path / "модель 1.onnx"
    sd.onnx.save(large, str(path))
    assert sorted(names(tmp_path.iterdir())) == ["модель 1.onnx", "модель 1.onnx.data"]
    assert path.stat().st_size < 10_000
    onnx.checker.check_model(path, full_check=True)
    for weight in onnx.load(path).graph.initializer:
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(weight), g[weight.name].value)
        np.testing.assert_array_equal(sd.onnx.load(path)[weight.name].value, g[weight.name].value)


def test_a_full_disk_leaves_both_old_files_whole(g, large, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    sd.onnx.save(large, tmp_path / "model.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    g.reset_parameters(1)
    monkeypatch.setattr(type(tmp_path), "write_bytes", full)
    with pytest.raises(OSError, match="No space left"):
        sd.onnx.save(-large, tmp_path / "model.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
