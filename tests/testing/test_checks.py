from dataclasses import dataclass

import numpy as np
import pytest

import sdgraph as sd
from sdgraph.testing import check_gradients, check_op


@dataclass(frozen=True)
class Faults(sd.Config):
    statement: str = "y[i] = max(x[i], 0.0) * x[i];"
    slope: float = 2.0


class BareRamp(sd.Op):
    """`max(x, 0) ** 2`, with no reference."""

    config: Faults

    def infer_dtypes(self, x):
        return [np.float32]

    def infer_shapes(self, x):
        return [x]

    def shader(self, inputs, outputs):
        source = f"""
            @group(0) @binding(0) var<storage, read> x: array<f32>;
            @group(0) @binding(1) var<storage, read_write> y: array<f32>;
            @compute @workgroup_size(64)
            fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
                let i = id.x;
                if (i < arrayLength(&y)) {{ {self.config.statement} }}
            }}
        """
        return sd.Shader(source, workgroups=(np.prod(inputs[0].shape) // 64 + 1, 1, 1))

    def gradient(self, inputs, outputs, cotangents):
        return [self.config.slope * sd.maximum(inputs[0], 0) * cotangents[0]]


class Ramp(BareRamp):
    def reference(self, x):
        return [np.maximum(x, 0) * x]


class RoundingRamp(BareRamp):
    def reference(self, x):
        return [(np.maximum(x, 0) * x).astype(np.float32)]


@pytest.fixture
def data(rng):
    return rng.normal(size=(9, 9)).astype(np.float32)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("y[i] = max(x[i], 0.0) * x[i] * 1.001;", "differs from the reference"),
        ("y[i] = max(x[i], 0.0) * x[i] + f32(i == 80u);", r"in 1 of 81 elements; at \(8, 8\)"),
        ("if (x[i] > 0.0) { y[i] = x[i] * x[i]; }", "unwritten"),
        ("y[i] += max(x[i], 0.0) * x[i];", "held before"),
        ("y[i] = nonsense;", "does not compile"),
    ],
)
def test_a_wrong_shader_is_caught(data, statement, message):
    with pytest.raises(AssertionError, match=message):
        check_op(Ramp(statement=statement), data)


@pytest.mark.parametrize(("dtype", "value"), [("bool", 1), ("int32", 0), ("int32", -1)])
def test_an_unwritten_integer_is_caught_whatever_it_should_be(dtype, value):
    class Forgetful(sd.Op):
        def infer_dtypes(self, x):
            return [dtype]

        def infer_shapes(self, x):
            return [x]

        def reference(self, x):
            return [np.full(x.shape, value, dtype)]

        def shader(self, inputs, outputs):
            source = f"""
                @group(0) @binding(1) var<storage, read_write> y: array<i32>;
                @compute @workgroup_size(1) fn main() {{ y[0] = {value}; }}
            """
            return sd.Shader(source, workgroups=1)

    check_op(Forgetful(), np.ones(1))
    with pytest.raises(AssertionError, match=r"unwritten.*at \(1,\)"):
        check_op(Forgetful(), np.ones(2))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: (x[0] * x[1],), r"are \[\(81,\)\], but its reference gives \[\(9, 9\)\]"),
        (lambda x: (x[0], x[1] if isinstance(x[1], int) else x[1] + 1), r"n9 \+ 1"),
    ],
)
def test_a_wrong_shape_rule_is_caught(data, rule, message):
    class Misshapen(Ramp):
        def infer_shapes(self, x):
            return [rule(x)]

    with pytest.raises(AssertionError, match=message):
        check_op(Misshapen(), data)


def test_an_expansion_is_held_to_the_reference(data):
    class Halve(sd.Op):
        def expand(self, x):
            return [x / 2]

        def reference(self, x):
            return [x // 2]

    with pytest.raises(AssertionError, match="differs"):
        check_op(Halve(), data, device="numpy")


@pytest.mark.parametrize("kind", [Ramp, RoundingRamp, BareRamp])
def test_gradients_are_told_apart_at_every_precision(g, rng, kind):
    x = g.placeholder("x", ("n",))
    for size, scale in [(1, 1), (7, 1e-3), (500, 1e3), (3000, 1)]:
        feeds = {x: scale * np.append(1.0, rng.normal(size=size - 1))}
        for y in (lambda op: op(x), lambda op: sd.mean(op(x))):
            check_gradients(y(kind()), x, feeds)
            with pytest.raises(AssertionError, match=r"gradient of .* is wrong"):
                check_gradients(y(kind(slope=2.04)), x, feeds)


def test_one_wrong_element_of_many_is_found(g, rng):
    x, mask = g.placeholder("x", (100, 100)), np.ones((100, 100))
    mask[37, 61] = 0
    y = sd.custom_gradient(sd.tanh, lambda _, y, dy: [dy[0] * (1 - y[0] ** 2) * mask], x)
    with pytest.raises(AssertionError, match=r"element \(37, 61\) is -?0, but"):
        check_gradients(y, x, {x: rng.uniform(-1, 1, x.shape)}, device="numpy")


def test_a_missing_or_misshapen_gradient_is_caught(data):
    for result in (lambda dy: [None], lambda dy: [dy[1:]], lambda dy: [dy / 0]):

        class Careless(Ramp):
            def gradient(self, inputs, outputs, cotangents, result=result):
                return result(cotangents[0])

        with pytest.raises(AssertionError, match="gradient"):
            check_op(Careless(), data, device="numpy")
        check_op(Careless(), data, order=0, device="numpy")


def test_a_wrong_second_derivative_needs_order_two(data):
    class FirstOrderOnly(Ramp):
        def gradient(self, inputs, outputs, cotangents):
            return [2 * sd.stop_gradient(sd.maximum(inputs[0], 0)) * cotangents[0]]

    check_op(Ramp(), data, order=2)
    check_op(FirstOrderOnly(), data, device="numpy")
    with pytest.raises(AssertionError, match="second derivative"):
        check_op(FirstOrderOnly(), data, order=2, device="numpy")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sd.sum(sd.exp(x) / sd.sum(sd.exp(x))),
        lambda x: sd.sum((x - sd.mean(x)) / sd.std(x)),
        lambda x: sd.maximum(x, 0),
        lambda x: sd.where(x > 0.3, x * x, -np.inf),
        lambda x: 1e4 + sd.sum(x * x),
        lambda x: sd.tanh(sd.astype(x, "float16")),
        lambda x: sd.astype(x, "float64") ** 3,
        lambda x: sd.scan(lambda carry, row: (sd.tanh(carry * row), carry), x[0], x)[1],
        lambda x: sd.sort(x, axis=0),
        lambda x: sd.top_k(x, 3).values,
        lambda x: sd.median(x, axis=1),
        lambda x: x * sd.searchsorted(np.float32([-0.7, 0.1, 0.9]), x),
        lambda x: sd.scan(lambda carry, row: (sd.sort(carry) + row, carry), x[0], x)[1],
    ],
)
def test_right_gradients_pass_where_differences_are_awkward(g, data, function):
    x = g.placeholder("x", ("rows", 9))
    data[0, 0] = 0
    check_gradients(function(x), x, {x: data}, device="numpy")


def test_a_jump_is_reported(g):
    x = g.placeholder("x", (3,))
    with pytest.raises(AssertionError, match="cannot be checked"):
        check_gradients(sd.floor(x), x, {x: [0.5, 1.0, 1.5]}, device="numpy")


def test_cancellation_is_not_taken_for_a_fault(rng):
    class Total(sd.Op):
        def expand(self, x):
            return [sd.sum(x)]

        def reference(self, x):
            return [np.cumsum(x)[-1]]

    for _ in range(5):
        x = rng.normal(size=2000)
        check_op(Total(), x - x.mean(), order=0)


def test_the_graph_and_its_values_stay_as_they_were(g, data):
    x, w = g.placeholder("x", ("batch", 9)), g.parameter("w", (9, 3))
    hidden = sd.layers.batch_norm(x @ w, name="norm")
    y = sd.nn.dropout(sd.tanh(hidden), 0.5)

    def snapshot():
        return g.summary(), [leaf.cell.version for leaf in g.leaves if leaf.cell], g.stream_count

    before = snapshot()
    check_gradients(y, {"w": w, "hidden": hidden}, {x: data}, 2, device="numpy", training=True)
    assert snapshot() == before


def test_misuse_is_not_a_failed_check(g, data):
    x = g.placeholder("x", (3,))
    with pytest.raises(sd.UnsupportedError, match="reference"):
        check_op(BareRamp(), data)
    with pytest.raises(sd.ConfigError, match="instance"):
        check_op(Ramp, data)
    with pytest.raises(sd.FeedError):
        check_gradients(x * x, x, {})
    with pytest.raises(sd.GradientError, match="float"):
        check_gradients(x > 0, x, {x: np.ones(3)})
