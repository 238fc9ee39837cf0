"""The reverse-mode driver. Each op's own rule is tested through its record."""

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.record import assert_close


def test_the_result_has_the_form_of_wrt(g):
    a, b = g.parameter("a", value=2.0), g.placeholder("b", ())
    product = a * b
    y = product * product
    assert sd.run(sd.grad(y, {"a": a, "product": product}), {b: 3}) == {"a": 36, "product": 12}
    assert sd.run(sd.grad(y, [b]), {b: 3}) == [24]


def test_asking_again_adds_nothing(g):
    x, w, v = g.placeholder("x", ("batch", 4)), g.parameter("w", (4, 4)), g.parameter("v", (4, 2))
    last, _ = sd.scan(lambda h, row: (sd.tanh(h @ w + row), None), sd.zeros(4, graph=g), x)
    loss = sd.mean(sd.nn.layer_norm(last) @ v)
    first, count = sd.grad(loss, [w, v]), len(g.nodes)
    assert sd.grad(loss, v) is first[1]
    assert sd.grad(loss, w) is first[0]
    assert len(g.nodes) == count


def test_only_what_is_asked_for_is_added(g):
    x, w = g.placeholder("x", (3, 4)), g.parameter("w", (4, 2))
    sd.grad(sd.sum(x @ w), w)
    assert [node.phase for node in g.nodes if node.op.name == "matmul"] == ["forward", "backward"]


def test_unused_inputs_are_all_named(g):
    a, b, c = (g.parameter(name, value=1.0) for name in "abc")
    y = a * sd.stop_gradient(b)
    with pytest.raises(sd.GradientError, match="'b', 'c'"):
        sd.grad(y, [a, b, c])
    assert sd.run(sd.grad(y, [a, b, c], allow_unused=True)) == [1, 0, 0]


def test_a_cotangent_weighs_the_elements(g):
    x = g.parameter("x", value=[1.0, 2.0])
    assert sd.run(sd.grad(x * x, x, cotangent=np.array([10, 100]))).tolist() == [20, 400]
    with pytest.raises(sd.ShapeError, match="cotangent"):
        sd.grad(x * x, x, cotangent=np.ones(3))


def test_integers_have_no_gradient(g):
    n = g.placeholder("n", (), "int32")
    with pytest.raises(sd.GradientError, match="only floats"):
        sd.grad(n * 0.5, n)


def test_a_gradient_has_its_inputs_dtype(g):
    x = g.parameter("x", value=np.float16([1, 2]))
    dx = sd.grad(sd.sum(x * np.float32([3, 4])), x)
    assert_close(sd.run(dx), [3, 4])
    assert dx.dtype == "float16"


@pytest.mark.parametrize(
    "triple",
    [
        lambda x: sd.recompute(lambda x: 3 * x, x),
        lambda x: sd.cond(x[0] > 0, lambda: 3 * x, lambda: x),
        lambda x: sd.scan(lambda _, row: (None, 3 * row), None, x)[1],
    ],
)
def test_a_cotangent_of_zeros_can_itself_be_differentiated_for(g, triple):
    x = g.parameter("x", value=[1.0, 2.0])
    zeros = sd.zeros_like(x)
    pulled = sd.grad(x + triple(x), x, cotangent=zeros)
    assert sd.run(sd.grad(sd.sum(pulled), zeros), device="numpy").tolist() == [4, 4]


def test_a_literal_that_fills_a_pad_has_a_gradient(g):
    fill = sd.zeros((), graph=g)
    total = sd.sum(sd.pad(g.constant([1.0, 2.0]), 1, constant_values=fill)) + fill
    assert sd.run(sd.grad(total, fill), device="numpy") == 3


def test_gradients_that_share_their_work_are_separate_variables(g, tmp_path):
    x, b, seed = (g.placeholder(name, ()) for name in ("x", "b", "seed"))
    h = (3 * x + b).rename("h")
    y = sd.square(h).rename("y")
    dx, db, dh = sd.grad(y, [x, b, h])  # the second is the third, and the first is 3 times that
    penalty = (dx + 10 * db + 100 * dh).rename("penalty")
    assert sd.run(sd.grad(penalty, [dx, db, dh]), {x: 1, b: 1}) == [1, 10, 100]
    assert sd.run(sd.substitute(penalty, {dh: seed}), {x: 1, b: 1, seed: 0}) == 24 + 80
    sd.grad(h, b, cotangent=seed).rename("passed on")
    assert seed.name == "seed"

    sd.save(g, tmp_path / "g.sdg")
    loaded = sd.load(tmp_path / "g.sdg")
    again = sd.grad(loaded["y"], [loaded[name] for name in "xbh"])
    assert sd.run(sd.grad(loaded["penalty"], again), {"x": 1, "b": 1}) == [1, 10, 100]


def test_a_backprop_output_that_feeds_another_gradient_is_refused_as_wrt(g):
    x, w = g.constant(np.ones((1, 1, 1, 1))), g.parameter("w", value=np.ones((1, 1, 1, 1)))
    loss = sd.sum(sd.nn.conv2d(x, w))
    plain, decayed = sd.grad(loss, w), sd.grad(loss + sd.sum(w * w), w)
    with pytest.raises(sd.GradientError, match="both would count"):
        sd.grad(sd.sum(plain + 10 * decayed), plain)
    with pytest.raises(sd.GradientError, match="both would count"):
        sd.substitute(plain + 10 * decayed, {plain: w})
    own = +plain
    assert sd.run(sd.grad(sd.sum(own + 10 * decayed), own)) == 1
    assert sd.run(sd.grad(sd.sum(plain * 5), plain)) == 5


def test_the_gradients_of_two_losses_through_one_loop_are_separate(g):
    w, other = g.parameter("w", value=3.0), g.parameter("other", value=1.0)
    loss, _ = sd.scan(lambda total, x: (total + x * w, None), 0.0, g.constant([1.0, 2.0]))
    first, second = sd.grad(loss, w), sd.grad(loss + other, w)
    assert sd.run(sd.grad(first + 10 * second, first)) == 1


class ProductByGrad(sd.ElementwiseOp):
    def expression(self, a, b):
        return f"{a} * {b}"

    def gradient(self, inputs, outputs, cotangents):
        return sd.grad(cotangents[0] * inputs[0] * inputs[1], inputs)


class SecondFactor(sd.Op):
    def expand(self, a, b):
        return [sd.grad(a * b, a)]


def test_an_ops_methods_see_their_arguments_as_unrelated(g):
    w, product = g.parameter("w", value=3.0), ProductByGrad()
    factors = [SecondFactor()(*pair) for pair in [(w, w), (w, 2 * w), (2 * w, w)]]
    assert sd.run(factors) == [3, 6, 3]
    assert sd.run(sd.grad(factors[1], w)) == 2
    powers = [product(w, w), product(w, 2 * w), product(w, product(w, w)), product(w, w) ** 2]
    slopes = [sd.grad(y, w) for y in powers]
    assert sd.run(slopes) == [6, 12, 27, 108]
    assert sd.run([sd.grad(slope, w) for slope in slopes]) == [2, 4, 18, 108]


@pytest.mark.parametrize(
    "marked", [sd.recompute, lambda f, x: sd.custom_gradient(f, lambda i, o, c: [c[0] * o[0]], x)]
)
def test_asking_again_through_a_marked_function_adds_nothing(g, marked):
    x = g.placeholder("x", ())
    y = marked(lambda x: sd.exp(2 * x), x)
    first, count = sd.grad(y, x), len(g.nodes)
    assert sd.grad(y, x) is first
    assert len(g.nodes) == count
