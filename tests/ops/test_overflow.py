"""A result that a float can hold is given, even where a step of the usual formula overflows."""

import numpy as np
import pytest

import sdgraph as sd

pytestmark = pytest.mark.kernels

losses, LEAST = sd.losses, float(np.finfo("float32").min)


@pytest.fixture(params=["numpy", "wgpu"])
def spec(request):
    return request.param


def test_the_middle_of_two(g, spec):
    x = g.placeholder("x", (4, "n"))
    executor = sd.Executor([sd.median(x, 1), sd.mean(x, 1)], device=spec)
    data = np.float32([[3e38, 3e38], [3e38, 2e38], [-3e38, 3e38], [1.5e-38, 2e-38]])
    median, mean = executor.run({x: data})
    np.testing.assert_allclose(median, data.mean(1, np.float64), rtol=1e-6)
    np.testing.assert_allclose(mean[:3], data.mean(1, np.float64)[:3], rtol=1e-6)
    assert executor.run({x: data[:, [0, 0, 1]]})[0].tolist() == data[:, 0].tolist()


def test_the_median_of_the_least_and_the_greatest_float16s(g, spec):
    data = np.float16([[6e-8, 6e-8], [6e-8, 1.8e-7], [65504, 65504]])
    x = g.placeholder("x", data.shape, "float16")
    assert sd.run(sd.median(x, 1), {x: data}, device=spec).tolist() == [2**-24, 2**-23, 65504]


def test_the_median_of_subnormals_where_they_are_kept(g):
    x = g.placeholder("x", (3,))
    assert sd.run(sd.median(x), {x: [0, 2.0**-149, 1]}, device="numpy") == np.float32(2.0**-149)


def test_ranges(g, spec):
    ends = g.placeholder("ends", (2, 3))
    data = np.float32([[-3e38, 3e38, 1e-37], [3e38, -1e38, 1e-36]])
    outputs = [sd.linspace(*ends, count) for count in (2, 1000)]
    outputs += [sd.arange(-3e38, 3.1e38, 1.2e38, graph=g), sd.random.uniform((1000, 3), *ends)]
    two, many, steps, draws = sd.run(outputs, {ends: data}, device=spec)
    np.testing.assert_array_equal(two, data)
    start, stop = data.astype(np.float64)
    np.testing.assert_allclose(
        (many - start) / (stop - start), np.c_[(np.linspace(0, 1, 1000),) * 3], atol=1e-6
    )
    np.testing.assert_allclose(steps, np.arange(-3e38, 3.1e38, 1.2e38), rtol=1e-6)
    quantiles = np.quantile((draws - start) / (stop - start), [0, 0.5, 1], axis=0)
    np.testing.assert_allclose(quantiles.T, [[0, 0.5, 1]] * 3, atol=0.05)


def test_directions_and_spreads_at_every_scale(g, spec):
    x, cotangent = g.placeholder("x", (3, 2)), np.float32([1e3, 1e3, 1e-6])
    sizes = np.array([1e25, 5e37, 1e-36])
    other = sd.broadcast_to(x[:, :1], x.shape) * np.float32([1, 0])
    sizes_of = [sd.vector_norm(x, 1), sd.std(x, 1)]
    slopes = [sd.grad(y, x, cotangent=cotangent) / cotangent[:, None] for y in sizes_of]
    apart = losses.cosine_embedding_loss(x, other, np.ones(3), reduction="none")
    outputs = [*sizes_of, sd.nn.cosine_similarity(x, other, eps=0), apart, *slopes]
    found = sd.run(outputs, {x: np.outer(sizes, [3, 4])}, device=spec)
    values, slopes = found[:4], found[4:]
    np.testing.assert_allclose(values, [5 * sizes, sizes / 2, [0.6] * 3, [0.4, 0.4, 1]], rtol=1e-5)
    np.testing.assert_allclose(slopes, [[[0.6, 0.8]] * 3, [[-0.5, 0.5]] * 3], rtol=1e-5)


def test_losses_and_activations(g, spec):
    x = g.placeholder("x", (4,))
    outputs = [
        losses.smooth_l1_loss(x[1], x[0], beta=10),
        losses.cross_entropy(x[:3], np.array(0), label_smoothing=0.3),
        sd.nn.softplus(-x[1], beta=2, threshold=np.inf),
        sd.grad(sd.square(x[1]), x, cotangent=0.125)[1],
        losses.smooth_l1_loss(x[3], x[0], beta=1e-20),
    ]
    found = sd.run(sd.stack(outputs), {x: [0, LEAST, LEAST, 1e-25]}, device=spec)
    np.testing.assert_allclose(found, [-LEAST, -0.2 * LEAST, -LEAST, LEAST / 4, 5e-31], rtol=1e-5)
