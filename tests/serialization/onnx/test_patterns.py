"""What exporters spell out: arithmetic on shapes, and the layers of a transformer."""

import numpy as np
import pytest

import sdgraph as sd
from tests.serialization.onnx.models import assert_matches_reference, dispatches, floats, parse

INTS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "first": [0],
    "second": [1],
    "rest": [-1],
    "end": [2**63 - 1],
}


def test_a_backward_slice_from_far_before_a_symbolic_axis_takes_its_first_element():
    text = "(float[n] x) => (float[] y) { y = Slice(x, far, far, first, rest) }"
    graph, x = sd.onnx.load(parse(text, far=[1 - 2**63], **INTS)), floats(4)
    assert sd.run(graph["y"], {"x": x}, device="numpy").tolist() == [x[0]]


def test_a_number_among_symbolic_dims_wraps_when_it_is_narrowed():
    text = """(float[n] x) => (int32[] y) {
        shape = Shape(x)
        both = Concat <axis = 0> (shape, end)
        narrow = Cast <to = 6> (both)
        y = Min(narrow, nine)
    }"""
    assert_matches_reference(parse(text, nine=np.int32([9]), **INTS), {"x": floats(4)})


def test_arithmetic_on_shapes_becomes_symbolic_dims_and_costs_no_dispatch():
    text = """(float[batch, time, 6] x) => (float[] y) {
        shape = Shape(x)
        batch = Gather(shape, zero)
        time = Gather(shape, one)
        rows = Mul(batch, time)
        row_list = Unsqueeze(rows, first)
        width = Shape <start = -1> (x)
        half = Div(width, two)
        target = Concat <axis = 0> (row_list, half, rest)
        split = Reshape(x, target)

        rank = Shape(target)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)
        open = Equal(target, rest)
        wanted = Where(open, ones, target)
        steps = Range(zero, rows, one)
        numbers = Cast <to = 1> (steps)
        column_shape = Constant <value_ints = [-1, 1, 1]> ()
        column = Reshape(numbers, column_shape)
        spread = Expand(column, wanted)
        total = Add(split, spread)
        y = Slice(total, second, end, first)
    }"""
    feeds = [{"x": floats(batch, time, 6)} for batch, time in ((1, 1), (3, 4))]
    g = assert_matches_reference(parse(text, **INTS), *feeds)
    assert str(g["total"].shape) == "(batch * time, 3, 2)"
    assert len(dispatches(g, feeds[1])) == 1


def test_a_size_may_pass_through_floats_and_be_used_as_data():
    text = """(float[n] x) => (float[] y, float[] z, int64[] back, bool[] small) {
        size = Shape(x)
        real = Cast <to = 1> (size)
        twice = Constant <value_float = 2.0> ()
        doubled = Mul(real, twice)
        floored = Floor(doubled)
        whole = Cast <to = 7> (floored)
        y = ConstantOfShape(whole)
        z = Div(x, real)
        less = Sub(second, whole)
        back = Div(less, two)
        small = Less(size, two)
    }"""
    assert_matches_reference(parse(text, **INTS), {"x": floats(1)}, {"x": floats(4)})


def test_a_large_constant_is_left_to_the_device():
    text = """(float x) => (float[] y) { zeros = ConstantOfShape(shape) y = Add(zeros, x) }"""
    assert sd.onnx.load(parse(text, shape=[1 << 20, 1 << 20]))["y"].shape == (1 << 20, 1 << 20)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_are_clipped_by_onnxs_rule_at_every_size(step):
    for start, end in [(-9, 9), (-2, 2**63 - 1), (2**63 - 1, -(2**63)), (1, -1), (-9, -20), (3, 0)]:
        bounds = {"start": [start], "end": [end], "axes": [0], "step": [step]}
        g = sd.onnx.load(
            parse("(int32[n] x) => (int32[] y) { y = Slice(x, start, end, axes, step) }", **bounds)
        )
        for size in (1, 2, 5):
            first, last = (bound + size * (bound < 0) for bound in (start, end))
            first = min(max(first, 0), size - (step < 0))
            last = min(max(last, -(step < 0)), size - (step < 0))
            found = sd.run(g["y"], {"x": np.arange(size)}, device="numpy")
            assert found.tolist() == list(range(first, last, step))


def test_a_spelled_out_layer_norm_is_one_dispatch_and_gelu_joins_its_product():
    text = """(float[n, 64] x) => (float[n, 64] y) {
        mean = ReduceMean <axes = [-1]> (x)
        centred = Sub(x, mean)
        squares = Pow(centred, two)
        variance = ReduceMean <axes = [-1]> (squares)
        shifted = Add(variance, epsilon)
        deviation = Sqrt(shifted)
        normal = Div(centred, deviation)
        scaled = Mul(normal, gain)
        h = MatMul(scaled, w)
        inner = Div(h, root)
        erf = Erf(inner)
        lifted = Add(erf, one)
        product = Mul(h, lifted)
        y = Div(product, two)
    }"""
    numbers = {"two": 2, "one": 1, "epsilon": 1e-5, "root": 2**0.5}
    scalars = {name: np.float32(number) for name, number in numbers.items()}
    model, feed = (
        parse(text, 11, gain=floats(64), w=floats(64, 64) / 8, **scalars),
        {"x": floats(9, 64)},
    )
    assert len(dispatches(assert_matches_reference(model, feed), feed)) == 2


def attention_model(middle, softmax="weights = Softmax(scores)"):
    text = f"""(float[b, 2, t, 4] q, float[b, 2, s, 4] k, float[b, 2, s, 3] v,
                float[b, 1, 1, s] bias, bool[t, s] keep) => (float[] y) {{
        four = Constant <value_float = 4.0> ()
        zero = Constant <value_float = 0.0> ()
        lowest = Constant <value_float = -inf> ()
        keys = Transpose <perm = [0, 1, 3, 2]> (k)
        raw = MatMul(q, keys)
        {middle}
        {softmax}
        y = MatMul(weights, v)
    }}"""
    return parse(text, learned=np.float32([0.3]))


def attention_feeds():
    bias = floats(2, 1, 1, 5)
    bias[1] = np.finfo(np.float32).min  # a padded sample, whose softmax is even
    keep = np.tril(np.ones((3, 5), bool), 1)
    return {
        "q": floats(2, 2, 3, 4),
        "k": floats(2, 2, 5, 4),
        "v": floats(2, 2, 5, 3),
        "bias": bias,
        "keep": keep,
    }


def uses_attention(graph):
    return any("attention" in node.op.name for node in graph.nodes)


@pytest.mark.parametrize(
    "middle",
    [
        "scores = Identity(raw)",
        "scaled = Div(raw, four) scores = Add(scaled, bias)",
        "scaled = Mul(learned, raw) scores = Add(bias, scaled)",
        "scaled = Mul(raw, four) scores = Where(keep, scaled, lowest)",
        "kept = Where(keep, raw, lowest) scores = Add(kept, bias)",
        "hide = Not(keep) biased = Add(raw, learned) scores = Where(hide, lowest, biased)",
    ],
)
def test_spelled_out_attention_becomes_the_attention_op(middle):
    assert uses_attention(assert_matches_reference(attention_model(middle), attention_feeds()))


@pytest.mark.kernels
def test_pytorchs_guarded_attention_on_the_device(device):
    guard = "soft = Softmax(scores) bad = IsNaN(soft) weights = Where(bad, zero, soft)"
    model = attention_model("scores = Add(raw, bias)", guard)
    assert uses_attention(assert_matches_reference(model, attention_feeds(), device=device))


@pytest.mark.parametrize(
    ("middle", "softmax"),
    [
        ("scores = Identity(raw)", "weights = Softmax <axis = 2> (scores)"),
        ("scores = Where(keep, raw, zero)", "weights = Softmax(scores)"),
        ("scores = Div(four, raw)", "weights = Softmax(scores)"),
        ("sign = Sign(bias) scores = Mul(raw, sign)", "weights = Softmax(scores)"),
        ("biased = Add(raw, learned) scores = Mul(biased, four)", "weights = Softmax(scores)"),
        ("scores = Identity(raw)", "soft = Softmax(scores) weights = Where(keep, zero, soft)"),
    ],
)
def test_what_only_looks_like_attention_keeps_its_meaning(middle, softmax):
    model = attention_model(middle, softmax)
    assert not uses_attention(assert_matches_reference(model, attention_feeds()))
