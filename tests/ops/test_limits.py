"""Arrays and argument lists that are too much for one loop, one dispatch or one shader."""

import numpy as np
import pytest

import sdgraph as sd

pytestmark = pytest.mark.kernels


@pytest.fixture(params=["cpu", "gpu"])
def portable(request):
    return sd.Device("wgpu", schedule=request.param, limits="portable")


def test_more_inputs_than_a_shader_can_bind(g, rng, portable):
    feeds = {
        g.placeholder(f"x{n}", ("rows", 2), "int32"): rng.integers(0, 99, (3, 2)) for n in range(40)
    }
    (*inputs,), (*arrays,) = feeds, feeds.values()
    joined, total = sd.run([sd.concat(inputs, 1), sum(inputs[:20])], feeds, device=portable)
    np.testing.assert_array_equal(joined, np.concatenate(arrays, 1))
    np.testing.assert_array_equal(total, sum(arrays[:20]))


def test_reductions_of_more_elements_than_a_loop_may_visit(g, portable):
    x, ones = g.placeholder("x", ("n",)), np.ones(200_000, "f")
    ramp = x * sd.arange(x.size)
    outputs = [
        sd.sum(x),
        x @ x,
        sd.vecdot(x, x),
        sd.argmax(ramp) + 1,
        sd.count_nonzero(ramp % 7 >= 0),
    ]
    assert [int(y) for y in sd.run(outputs, {x: ones}, device=portable)] == [200_000] * 5


def test_extremes_reach_the_ends_of_the_floats(g, portable):
    x = g.placeholder("x", (2, 2))
    data = np.float32([[-3e38, -np.inf], [-np.inf, -np.inf]])
    top, bottom = sd.run([sd.max(x, 1), sd.min(-x, 1)], {x: data}, device=portable)
    assert top.tolist() == (-bottom).tolist() == data[:, 0].tolist()


def test_a_variance_far_from_zero_keeps_its_digits(g, portable):
    x = g.placeholder("x", (3,))
    assert sd.run(sd.var(x, correction=1), {x: [10_000, 10_001, 10_002]}, device=portable) == 1


@pytest.mark.parametrize(
    "greatest", [sd.max, lambda x: sd.segment_max(x, sd.zeros_like(x, dtype="int32"), 1)[0]]
)
def test_more_ties_than_float16_can_count_share_the_gradient(g, greatest):
    x = g.parameter("x", value=np.zeros(70_000, np.float16))
    shares = sd.run(sd.grad(700 * greatest(x), x), device="numpy")
    np.testing.assert_allclose(shares, 0.01, rtol=1e-3)
