"""Custom ops as users write them. The annotations here are strings, as in many users' modules."""

from __future__ import annotations

import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import sdgraph as sd

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_ops.py"))
RowDistance = EXAMPLE["RowDistance"]


class Average(sd.ElementwiseOp):
    def expression(self, a, b):
        return f"({a} + {b}) / 2"

    def reference(self, a, b):
        return [(a + b) / 2 if a.dtype.kind == "f" else (a.astype(int) + b) // 2]


class Reverse(sd.Op):
    """Moves whole words, so it takes any dtype that has one element to a word."""

    def infer_dtypes(self, x):
        return [x]

    def infer_shapes(self, x):
        return [x]

    def shader(self, inputs, outputs):
        source = """
            @group(0) @binding(0) var<storage, read> x: array<u32>;
            @group(0) @binding(1) var<storage, read_write> y: array<u32>;
            @compute @workgroup_size(1)
            fn main(@builtin(global_invocation_id) id: vec3<u32>) {
                y[id.x] = x[arrayLength(&x) - 1u - id.x];
            }
        """
        return sd.Shader(source, workgroups=(np.prod(inputs[0].shape, dtype=int), 1, 1))


def edited(old, new):
    class Edited(Reverse):
        def shader(self, inputs, outputs):
            shader = super().shader(inputs, outputs)
            return sd.Shader(shader.source.replace(old, new), shader.workgroups)

    return Edited()


def test_each_kind_is_applied_by_name_saved_and_loaded(g, rng, tmp_path):
    x, data = g.placeholder("x", ("batch", 3)), rng.normal(size=(5, 3))
    clipped = g.apply("example.soft_clip", x, limit=0.5)
    bent = g.apply("example.squareplus", x, bend=2)
    distances, _ = g.apply("example.row_distance", clipped, bent, epsilon=0.25)
    g.outputs = [distances, sd.grad(sd.sum(distances), x)]
    sd.save(g, tmp_path / "custom.sdg")
    loaded = sd.load(tmp_path / "custom.sdg")

    def expected(x):
        gap = 0.5 * np.tanh(x / 0.5) - (x + np.sqrt(x * x + 2)) / 2
        return np.sqrt(np.sum(gap**2, axis=1, keepdims=True) + 0.25)

    assert [n.op.properties() for n in loaded.nodes] == [n.op.properties() for n in g.nodes]
    found, gradient = sd.run(loaded.outputs, {"x": data})
    np.testing.assert_allclose(found, expected(data), rtol=1e-5)
    slopes = [(expected(data + h) - expected(data - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(gradient, np.hstack(slopes), atol=1e-5)

    script = "import sys, sdgraph; sdgraph.load(sys.argv[1])"
    command = [sys.executable, "-c", script, tmp_path / "custom.sdg"]
    elsewhere = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "example.soft_clip" in elsewhere.stderr.splitlines()[-1]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "uint8"])
def test_an_expression_broadcasts_and_fuses_in_any_dtype(g, dtype):
    a, b = g.placeholder("a", ("n", 1), dtype), g.placeholder("b", (3,), dtype)
    feeds = {a: np.array([[2], [8]], dtype), b: np.array([0, 4, 6], dtype)}
    executor = sd.Executor(sd.sum(Average()(a, b) * 2, axis=1))
    assert len(executor.plan(feeds).dispatches) == 1
    np.testing.assert_array_equal(executor.run(feeds), [16, 34])


@pytest.mark.kernels
def test_an_expression_may_mix_dtypes_and_take_scalars(g):
    class Within(sd.ElementwiseOp):
        def infer_dtypes(self, x, limit, enabled):
            return ["bool"]

        def expression(self, x, limit, enabled):
            return f"abs({x}) < f32({limit}) && {enabled}"

    x, limit = g.placeholder("x", (4,)), g.placeholder("limit", (), "int32")
    outputs = [Within()(x, limit, x != 0), Average()(x, 3), Average()(x, x), Average()(limit, x)]
    results = sd.run(outputs, {x: [0, -1, 5, 1], limit: 3})
    assert [y.tolist() for y in results] == [
        [0, 1, 0, 1],
        [1.5, 1, 4, 2],
        [0, -1, 5, 1],
        results[1].tolist(),
    ]


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
def test_a_shader_gets_row_major_inputs_of_any_size_and_compiles_once(g, rng, dtype):
    x = g.placeholder("x", ("rows", 3), dtype)
    executor, counts = sd.Executor([Reverse()(x.T), Reverse()(sd.reshape(x, -1))]), []
    for rows in (2, 0, 5):
        data = rng.integers(0, 3, (rows, 3)).astype(dtype)
        turned, flat = executor.run({x: data})
        np.testing.assert_array_equal(turned, data.T[::-1, ::-1], strict=True)
        np.testing.assert_array_equal(flat, data.ravel()[::-1], strict=True)
        counts.append(executor.device.stats.pipelines)
    assert len(set(counts)) == 1


@pytest.mark.kernels
def test_a_shader_takes_one_input_twice_literals_and_its_own_update(g):
    x, w = g.placeholder("x", (2, 2)), g.parameter("w", value=[1.0, 2.0, 3.0])
    outputs = [RowDistance(epsilon=4)(x, x)[0], RowDistance(epsilon=0)(x, sd.ones_like(x))[1]]
    distances, directions = sd.Executor(outputs, updates={w: Reverse()(w)}).run(
        {x: [[4, 5], [1, 2]]}
    )
    np.testing.assert_allclose(distances, [[2], [2]], rtol=1e-6)
    np.testing.assert_allclose(directions, [[0.6, 0.8], [0, 1]], rtol=1e-6)
    assert w.value.tolist() == [3, 2, 1]


@pytest.mark.kernels
def test_a_shader_runs_inside_a_loop_and_a_branch(g):
    x, steps = g.placeholder("x", (3,)), g.placeholder("steps", (), "int32")
    _, looped = sd.while_loop(
        lambda c: c[0] < steps, lambda c: (c[0] + 1, 2 * Reverse()(c[1])), (0, x), max_steps=5
    )
    outputs = [looped, sd.cond(steps > 2, Reverse(), lambda x: x, x)]
    for count, expected in [(3, [[24, 16, 8], [3, 2, 1]]), (2, [[4, 8, 12], [1, 2, 3]])]:
        np.testing.assert_array_equal(sd.run(outputs, {x: [1, 2, 3], steps: count}), expected)


def test_a_composite_has_several_outputs_and_uses_other_custom_ops(g):
    class Spread(sd.Op):
        def expand(self, x, y):
            return Average()(x, y), sd.argmax(x, axis=0), x

    x = g.placeholder("x", ("n", 2))
    outputs = Spread()(x, np.float32([2, 4]))
    assert [(y.shape, y.dtype) for y in outputs[:2]] == [(x.shape, "float32"), ((2,), "int32")]
    results = sd.run(outputs, {x: [[0, 2]]}, device="numpy")
    assert [y.tolist() for y in results] == [[[1, 3]], [0, 0], [[0, 2]]]


def test_sizes_that_a_rule_requires_are_checked_against_the_feeds(g):
    a, b = g.placeholder("a", (None, 2)), g.placeholder("b", (None, 2))
    with pytest.raises(sd.FeedError, match="the inputs' rows"):
        sd.run(RowDistance()(a, b), {a: np.ones((2, 2)), b: np.ones((3, 2))})


def define_scale(offset):
    @dataclass(frozen=True)
    class ScaleConfig(sd.Config):
        factor: float = 1.0
        axes: tuple[int, ...] = ()

        def __post_init__(self):
            if self.factor == 0:
                raise ValueError("factor must not be 0")

    @sd.register_op("test.scale")
    class Scale(sd.Op):
        config: ScaleConfig

        def expand(self, x):
            return [x * self.config.factor + offset]

    return Scale, ScaleConfig


def test_a_class_may_be_local_and_defined_again(g):
    (old, old_config), (new, config) = define_scale(0), define_scale(100)
    x = g.placeholder("x", ())
    outputs = [old(old_config(2, [0]))(x), new(factor=2)(x), g.apply("test.scale", x, factor=3)]
    assert sd.run(outputs, {x: 1}, device="numpy") == [2, 102, 103]
    assert config.from_properties(config(2, [0]).properties()).axes == (0,)
    with pytest.raises(sd.ConfigError, match=r"factor.*'two'"):
        g.apply("test.scale", x, factor="two")
    with pytest.raises(sd.GraphError, match="taken"):
        sd.register_op("test.scale")(Reverse)


@dataclass(frozen=True)
class CopiesConfig(sd.Config):
    count: int = 1


class Copies(sd.Op):
    config: CopiesConfig

    def expand(self, x):
        return [sd.concat([x] * self.config.count)]


class NamedCopies(Copies):
    def __init__(self, label, count):
        self.label = label
        sd.Op.__init__(self)
        self.helper = Copies()
        self.config = self.config.replace(count=count)


@pytest.mark.parametrize(
    "build", [lambda x: sd.tile(x, 2)[:4].reshape(2, 2), Copies(count=2), NamedCopies("two", 2)]
)
def test_a_config_cannot_change_once_its_op_is_constructed(g, build):
    x = g.placeholder("x", (2,))
    y = build(x)
    op, config = y.node.op, y.node.op.config
    with pytest.raises(sd.ConfigError, match="cannot be changed"):
        op.config = CopiesConfig(3)
    with pytest.raises(AttributeError, match="cannot be changed"):
        del op.config
    assert op.config is config
    assert sd.run(y, {x: [1, 2]}, device="numpy").ravel().tolist() == [1, 2, 1, 2]


def test_a_constructor_changes_no_config_but_its_own():
    class Meddler(NamedCopies):
        def __init__(self):
            super().__init__("one", 1)
            self.label = "other attributes are free"
            self.helper.config = CopiesConfig(2)

    with pytest.raises(AttributeError, match="config of Copies"):
        Meddler()


def test_a_subclass_of_a_registered_op_is_not_saved_as_its_parent(g, tmp_path):
    class Different(EXAMPLE["SoftClip"]):
        def expand(self, x):
            return [-x]

    Different()(g.placeholder("x", ()))
    with pytest.raises(sd.Error, match="register_op"):
        sd.save(g, tmp_path / "unregistered.sdg")


@pytest.mark.parametrize(
    ("base", "method", "replacement"),
    [
        (Reverse, "infer_dtypes", lambda self, x: x),
        (Reverse, "infer_shapes", lambda self, x: x),
        (Reverse, "infer_shapes", lambda self, x: [x, x]),
        (Reverse, "shader", lambda self, inputs, outputs: "fn main() {}"),
        (Reverse, "gradient", lambda self, inputs, outputs, cotangents: cotangents[0]),
        (sd.Op, "expand", lambda self, x: x + 1),
        (sd.ElementwiseOp, "expression", lambda self, x: [x]),
        (sd.ElementwiseOp, "expression", lambda self, x: None),
        (sd.ElementwiseOp, "reference", lambda self, x: x),
    ],
)
def test_a_wrong_form_of_result_names_the_op_and_the_method(g, base, method, replacement):
    op, x = type("Careless", (base,), {method: replacement})(), g.placeholder("x", (1, 2))
    with pytest.raises(sd.Error) as caught:
        y = sd.grad(sd.sum(op(x)), x) if method == "gradient" else op(x)
        sd.run(y, {x: [[1, 2]]}, device="numpy" if method == "reference" else "wgpu")
    assert "Careless" in str(caught.value)
    assert method in str(caught.value).split("\n  at ")[0]


def test_a_missing_method_is_named_where_it_is_needed(g):
    class OnlyReference(sd.ElementwiseOp):
        def reference(self, x):
            return [x]

    x = g.placeholder("x", (2,))
    with pytest.raises(sd.UnsupportedError, match="Reverse has no reference"):
        sd.run(Reverse()(x), {x: [1, 2]}, device="numpy")
    with pytest.raises(sd.GradientError, match="Reverse has no gradient"):
        sd.grad(sd.sum(Reverse()(x)), x)
    with pytest.raises(sd.UnsupportedError, match=r"OnlyReference.*expression"):
        sd.run(OnlyReference()(x), {x: [1, 2]})


@pytest.mark.kernels
def test_bad_wgsl_names_the_op_and_the_line_and_the_device_still_works(g):
    class Misspelt(sd.ElementwiseOp):
        def expression(self, x):
            return f"sine({x})"

    x = g.placeholder("x", (2,), "int32")
    for op, error, message in [
        (Misspelt(), sd.DeviceError, r"Misspelt.*wgsl:\d+:.*sine"),
        (edited("- 1u", "- one"), sd.DeviceError, r"Edited.*wgsl:6:.*one"),
        (edited("- 1u", "- 1.5"), sd.DeviceError, r"Edited.*:6:\d+"),
        (edited("fn main", "fn start"), sd.DeviceError, r"Edited.*main"),
        (edited("size(1)", "size(4096)"), sd.DeviceError, r"Edited.*4096"),
        (edited("read>", "read_write>"), sd.ConfigError, r"Edited.*binding 0 \('x'\)"),
        (edited("binding(1)", "binding(2)"), sd.ConfigError, r"Edited.*binding 2"),
        (edited("array<u32>", "array<f32>"), sd.DTypeError, r"Edited.*array<f32>.*int32"),
    ]:
        with pytest.raises(error, match="(?s)" + message):
            sd.run(op(x), {x: [1, 2]})
    assert sd.run(Reverse()(x), {x: [1, 2]}).tolist() == [2, 1]
