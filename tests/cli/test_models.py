"""The subcommands that take a model."""

import ast
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import sdgraph as sd
from sdgraph.cli import main
from sdgraph.runtime.device import adapters
from tests.test_layering import ROOT

X = np.arange(6.0).reshape(3, 2) - 2
W = np.array([[1.0, -2, 3], [4, 5, -6]])
Y = np.maximum(X @ W, 0)
either_model = pytest.mark.parametrize("model", ["model.sdg", "model.onnx"])


def write_onnx(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}'), path)


@pytest.fixture(autouse=True)
def _files(sdgraph, g):
    """One model in both formats, and inputs for it."""
    y = sd.nn.relu(g.placeholder("x", ("batch", 2)) @ g.parameter("w", value=W)).rename("y")
    sd.losses.cross_entropy(y, g.placeholder("labels", ("rows",), "int32")).rename("loss")
    g.outputs = [y]
    sd.save(g, "model.sdg")
    write_onnx(
        "model.onnx",
        """model (float[batch, 2] x) => (float[batch, 3] y) <float[2, 3] w = {1, -2, 3, 4, 5, -6}>
        { h = MatMul(x, w) y = Relu(h) }""",
    )
    np.savez("in.npz", x=X)


def values(sdgraph, *arguments):
    return {x["name"]: x["values"] for x in sdgraph.json("run", *arguments)["outputs"]}


@either_model
def test_show(sdgraph, model):
    text, data = sdgraph("show", model), sdgraph.json("show", model)
    assert "1 parameters of 6 values" in text and "output y: float32 (batch, 3)" in text
    assert data["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", 2]}
    assert data["ops"]["matmul"] == 1


@pytest.mark.peers
def test_pictures(sdgraph):
    sdgraph("show", "model.sdg", "--picture", "model.svg")
    assert "<svg" in Path("model.svg").read_text()
    sdgraph("plan", "model.sdg", "--size", "batch=2", "--picture", "plan.png")
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")


def test_without_graphviz_only_dot_files_can_be_drawn(sdgraph, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "Graphviz" in sdgraph.error("show", "model.sdg", "--picture", "model.png")
    sdgraph("show", "model.sdg", "--picture", "model.dot")
    assert Path("model.dot").read_text() == sd.load("model.sdg").to_dot()


@either_model
def test_plan_opens_no_adapter(sdgraph, model, monkeypatch):
    monkeypatch.setattr(adapters, "_adapters", lambda: pytest.fail("it looked for an adapter"))
    assert "1 dispatches" in sdgraph("plan", model, "--inputs", "in.npz")
    data = sdgraph.json("plan", model, "--size", "batch=1000", "--wgsl", "new/shaders")
    assert 1000 * (2 + 3) * 4 <= data["memory"]["workspace"] < 1100 * (2 + 3) * 4
    (step,) = data["steps"]
    assert "@compute" in Path("new/shaders", step["wgsl_file"]).read_text()


def test_plan_for_an_adapter_with_loops_and_barriers(sdgraph):
    g = sd.Graph()
    sd.while_loop(lambda x: x < 9, lambda x: 2 * x, g.placeholder("x", ()))
    sd.save(g, "loop.sdg")
    data = sdgraph.json("plan", "loop.sdg", "--device", "wgpu", "--schedule", "gpu")
    assert data["target"]["name"] == sd.Device("wgpu").name and data["target"]["schedule"] == "gpu"
    assert {step["kind"] for step in data["steps"]} == {"dispatch", "barrier", "loop"}


@either_model
def test_run(sdgraph, model):
    assert values(sdgraph, model, "--inputs", "in.npz") == {"y": Y.tolist()}
    assert str(Y) in sdgraph("run", model, "--inputs", "in.npz", "--device", "numpy")
    sdgraph("run", model, "--inputs", "in.npz", "--save", "résultat 1.npz", "--output", "w")
    np.testing.assert_array_equal(np.load("résultat 1.npz")["w"], W)


def test_inputs_as_numpy_may_save_them(sdgraph):
    np.savez_compressed("other.npz", x=np.asfortranarray(X).astype(">i8"))
    assert values(sdgraph, "model.sdg", "--inputs", "other.npz") == {"y": Y.tolist()}


def test_with_no_marked_outputs_the_named_results_are_taken_or_else_the_last(sdgraph):
    g = sd.Graph()
    doubled = 2 * g.constant([1.0, np.inf])
    doubled - np.inf
    sd.save(g, "unnamed.sdg")
    assert list(values(sdgraph, "unnamed.sdg").values()) == [["-inf", "nan"]]
    doubled.rename("doubled")
    sd.argmin(doubled).rename("least")
    sd.save(g, "named.sdg")
    assert values(sdgraph, "named.sdg") == {"doubled": [2, "inf"], "least": 0}


def test_an_onnx_model_that_needs_a_shape_and_a_value(sdgraph):
    write_onnx("open.onnx", "m (float[] x, int64[1] to) => (float[] y) { y = Reshape(x, to) }")
    np.savez("to.npz", to=[6])
    assert "--shape" in sdgraph.error("show", "open.onnx")
    arguments = ("open.onnx", "--shape", "x=n,2", "--inputs", "in.npz")
    assert "--values" in sdgraph.error("run", *arguments)
    assert values(sdgraph, *arguments, "--values", "to.npz") == {"y": X.ravel().tolist()}


@pytest.mark.parametrize(
    ("arguments", "name", "message"),
    [
        ("run small.onnx --inputs", "x", "must be 4"),
        ("run small.onnx --device numpy --inputs", "x", "must be 4"),
        ("plan small.onnx --inputs", "x", "must be 4"),
        ("profile small.onnx --inputs", "x", "must be 4"),
        ("run small.onnx --inputs", "absent", "not a placeholder"),
        ("run small.onnx --inputs", "b", "the size 'n' is 4"),
        ("show small.onnx --values", "x", "has the shape (4,)"),
        ("show small.onnx --values", "w", "has the shape (4,)"),
        ("show small.onnx --values", "absent", "not among the inputs"),
        ("run small.onnx --inputs", "unused", None),
        ("profile small.onnx --inputs", "unused", None),
        ("run small.onnx --values", "unused", None),
        ("run small.onnx --output length --inputs", "measured", None),
        ("plan model.sdg --output loss --inputs", "labels", "rows = 16777216"),
    ],
)
def test_an_array_is_unpacked_only_if_it_fits_and_is_used(sdgraph, arguments, name, message):
    write_onnx(
        "small.onnx",
        """m (float[4] x, float[4] w, float[n] a, float[n] b, float[k] unused, float[m] measured)
        => (float[4] y, float[n] z, int64[1] length) <float[4] w = {1, 2, 3, 4}>
        { y = Add(x, w) z = Add(a, b) length = Shape(measured) }""",
    )
    small = (
        dict.fromkeys(["x", "a", "b", "measured"], np.ones(4)) if "small" in arguments else {"x": X}
    )
    np.savez_compressed("packed.npz", **small | {name: np.zeros(1 << 24, "int32")})
    tracemalloc.start()
    try:
        if message:
            assert message in sdgraph.error(*arguments.split(), "packed.npz")
        else:
            printed = sdgraph(*arguments.split(), "packed.npz")
            assert "16777216" in printed or name != "measured"
        assert tracemalloc.get_traced_memory()[1] < 32 << 20  # the array has 64 MiB
    finally:
        tracemalloc.stop()


def test_a_value_may_have_another_size_than_the_model_declares(sdgraph):
    write_onnx("sum.onnx", "m (float[1] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }")
    np.savez_compressed("few.npz", x=np.ones(5000))
    np.savez_compressed("many.npz", x=np.ones(1 << 21))
    assert values(sdgraph, "sum.onnx", "--values", "few.npz") == {"y": 5000}
    assert values(sdgraph, "sum.onnx", "--values", "many.npz", "--shape", "x=n") == {"y": 1 << 21}


def test_numpy_runs_inputs_for_which_there_is_no_plan(sdgraph):
    g = sd.Graph()
    (g.placeholder("x", (3, 2), "float64") + 1e-12).rename("y")
    sd.save(g, "wide.sdg")
    found = values(sdgraph, "wide.sdg", "--inputs", "in.npz", "--device", "numpy")
    assert found == {"y": (X + 1e-12).tolist()}


def test_profile(sdgraph):
    arguments = ("model.sdg", "--output", "loss", "--size", "batch=9", "--size", "rows=9")
    data = sdgraph.json("profile", *arguments, "--trace", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [x["name"] for x in events] == [x["name"] for x in data["dispatches"]]
    assert data["seconds"] > 0 and len(events) > 1
    times = [float(line.split()[0]) for line in sdgraph("profile", *arguments).splitlines()[2:-2]]
    assert times == sorted(times, reverse=True) and len(times) == len(events)
    assert "matmul" in sdgraph("profile", "model.onnx", "--inputs", "in.npz")


def test_convert_from_onnx(sdgraph):
    sdgraph("convert", "model.onnx", "new.sdg", "--trainable")
    assert [p.name for p in sd.load("new.sdg").parameters] == ["w"]
    assert values(sdgraph, "new.sdg", "--inputs", "in.npz") == {"y": Y.tolist()}
    assert sdgraph.json("convert", "model.onnx", "w.npz")["bytes"] == os.path.getsize("w.npz")
    np.testing.assert_array_equal(np.load("w.npz")["w"], W)


def test_convert_to_onnx(sdgraph):
    sdgraph("convert", "model.sdg", "new.onnx")
    onnx.checker.check_model("new.onnx", full_check=True)
    (y,) = ReferenceEvaluator("new.onnx").run(["y"], {"x": X.astype(np.float32)})
    np.testing.assert_array_equal(y, Y)


def test_names_from_a_model_stay_text(sdgraph):
    g, name = sd.Graph(), "../\x1b[2Jfile"
    sd.exp(g.constant(0.0) + g.placeholder(name + "x", (None,))).rename(name)
    sd.save(g, "odd.sdg")
    assert "\x1b" not in sdgraph("show", "odd.sdg") + sdgraph.error("plan", "odd.sdg")
    assert "\x1b" not in sdgraph("plan", "odd.sdg", "--size", f"{name}x[0]=3", "--wgsl", "out")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show absent.sdg", "absent.sdg: No such file"),
        ("show absent.onnx", "absent.onnx: No such file"),
        ("show in.npz", "must end in .sdg or .onnx"),
        ("show text.sdg", "text.sdg"),
        ("show text.onnx", "not an ONNX model"),
        ("show model.sdg --picture model.bmp", ".svg"),
        ("show model.sdg --shape x=1,2", "for .onnx files"),
        ("show model.sdg --import absent", "cannot import absent"),
        ("show model.sdg --import absent.py", "cannot import absent.py"),
        ("plan model.sdg", "--size batch=N\n"),
        ("plan model.sdg", "x is (batch, "),
        ("plan model.sdg --size bacth=2", "its sizes are ['batch', 'rows']"),
        ("plan model.sdg --output los", "'loss'"),
        ("plan model.sdg --output loss --size batch=2 --size rows=3", "batch = 2, rows = 3"),
        ("plan model.sdg --size batch=2 --wgsl .", "empty folder"),
        ("run model.sdg", "give --inputs"),
        ("run model.sdg --inputs text.npz", "text.npz"),
        ("run model.sdg --inputs x.npy", "np.savez"),
        ("run model.sdg --inputs objects.npz", "nothing is unpickled"),
        ("run model.sdg --inputs unnamed.npz", "'arr_0' is not a placeholder"),
        ("run model.sdg --inputs in.npz --save in.npz", "would replace the inputs"),
        ("run model.sdg --inputs in.npz --save model.sdg", "must end in .npz"),
        ("run model.sdg --inputs in.npz --save absent/y.npz", f"absent{os.sep}y.npz: No such"),
        ("run model.sdg --inputs in.npz --device abacus", "'abacus' is not"),
        ("profile model.sdg --size batch=2 --device numpy", "--device wgpu"),
        ("profile model.sdg --size batch=2 --rounds 0", "at least 1"),
        ("profile model.sdg --size batch=2 --trace model.sdg", "must end in .json"),
        (f"profile model.sdg --size batch={10**20}", "smaller batch"),
        ("convert model.sdg model.pt", ".safetensors"),
        ("convert model.onnx model.onnx", "would replace the model"),
    ],
)
def test_a_failure_is_one_line_and_changes_no_file(sdgraph, arguments, message):
    for suffix in ("sdg", "onnx", "npz"):
        Path(f"text.{suffix}").write_text("not a model")
    np.savez("objects.npz", x=np.array([{}]))
    np.savez("unnamed.npz", X)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in sdgraph.error(*arguments.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("--version", 0, f"sdgraph {sd.__version__}\n"),
        *((f"{name} --help", 0, "--json") for name in ("check", "plan", "profile", "convert")),
        ("", 2, "COMMAND"),
        ("plan model.sdg --size batch=-1", 2, "like batch=32"),
        ("show model.onnx --shape x=1x2", 2, "like x=batch"),
    ],
)
def test_usage(capsys, arguments, status, message):
    with pytest.raises(SystemExit, match=str(status)):
        main(arguments.split())
    assert message in "".join(capsys.readouterr())


def test_another_process_imports_a_custom_op_and_prints_to_an_ascii_terminal(sdgraph):
    Path("my ops.py").write_text("""
from __future__ import annotations
from dataclasses import dataclass
from typing import Literal
import sdgraph as sd

@dataclass(frozen=True)
class TimesConfig(sd.Config):
    factor: Literal[2, 3] = 3

@sd.register_op("command_line.times")
class Times(sd.Op):
    config: TimesConfig

    def expand(self, x):
        return [self.config.factor * x]
""")
    sdgraph("show", "model.sdg", "--import", "my ops.py")
    g = sd.Graph()
    g.apply("command_line.times", g.constant(14.0)).rename("é")
    sd.save(g, "custom.sdg")
    command = [sys.executable, "-m", "sdgraph", "run", "custom.sdg", "--import", "my ops.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout) == (0, "output \\xe9: float32 ()\n42.0\n")


def test_it_shares_only_helpers_for_text_and_files_with_the_library():
    helpers = {"base.dtypes", "base.text_tables"}
    helpers |= {f"serialization.{name}" for name in ("atomic_files", "npz")}
    for source in (ROOT / "sdgraph/cli").glob("*.py"):
        for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sdgraph."):
                module = node.module.removeprefix("sdgraph.")
                assert module.startswith("cli") or module in helpers
