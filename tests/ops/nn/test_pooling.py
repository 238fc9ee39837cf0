"""Pooling: known values, ties, padding, NaN, plans, and what is refused."""

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.nn import loops
from tests.ops.record import assert_close

NAN, INF = np.nan, np.inf


def pooled(function, rows, device, **settings):
    """The pool of one image of one channel, and the gradient of its sum, as matrices."""
    image = np.float32(rows)[None, :, :, None]
    x = sd.Graph().placeholder("x", image.shape)
    y = function(x, **settings)
    results = sd.run([y, sd.grad(y, x, cotangent=1)], {"x": image}, device=device)
    return [result[0, :, :, 0] for result in results]


@pytest.mark.kernels
def test_an_overhanging_window_averages_what_it_covers(any_device):
    y, _ = pooled(sd.nn.avg_pool2d, np.arange(1, 10).reshape(3, 3), any_device, ceil_mode=True)
    assert y.tolist() == [[3, 4.5], [7.5, 9]]


@pytest.mark.kernels
@pytest.mark.parametrize(("function", "sign"), [(sd.nn.max_pool2d, 1), (sd.nn.min_pool2d, -1)])
def test_padding_never_wins_and_the_first_of_a_tie_gets_the_gradient(any_device, function, sign):
    rows = [[-INF, -INF, -INF, -5, 1], [-INF, -3, -2, 7, NAN], [-9, -2, -2, NAN, INF]]
    y, dx = pooled(function, sign * np.array(rows), any_device, padding=1)
    np.testing.assert_array_equal(sign * y, [[-INF, -INF, 1], [-9, -2, NAN]])
    assert dx.tolist() == [[1, 1, 0, 0, 1], [0, 0, 1, 0, 1], [1, 0, 0, 0, 0]]


@pytest.mark.kernels
def test_nan_spoils_only_the_means_of_its_own_windows(any_device):
    y, _ = pooled(sd.nn.adaptive_avg_pool2d, [[1, 2, 3, NAN, 5]], any_device, output_size=(1, 2))
    np.testing.assert_array_equal(y, [[2, NAN]])


def test_a_dilated_window_that_misses_the_image_passes_no_gradient():
    settings = {"kernel": (1, 2), "dilation": 2, "padding": (0, 1)}
    assert_close(pooled(sd.nn.max_pool2d, [[3]], "numpy", **settings), [[[-INF]], [[0]]])
    assert_close(pooled(sd.nn.avg_pool2d, [[3]], "numpy", **settings), [[[0]], [[0]]])


@pytest.mark.parametrize("kind", ["max", "min", "avg"])
@pytest.mark.parametrize("rank", [2, 3, 4])
def test_global_pools_remove_the_spatial_axes_and_share_ties(g, kind, rank):
    function, shape = getattr(sd.nn, f"global_{kind}_pool"), (2, 5, 4, 3)[-rank:]
    kept, axis = ((2, 3), 1) if rank == 4 else ((3,), 0)
    x = g.parameter("x", value=np.full(shape, [1, 2, NAN], np.float32))
    for y in (function(x), function(sd.moveaxis(x, -1, axis), "NCHW")):
        result, dx = sd.run([y, sd.grad(y, x, cotangent=1)], device="numpy")
        assert_close(result, np.full(kept, [1, 2, NAN]))
        assert_close(dx, np.full(shape, result.size / dx.size))


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (sd.nn.max_pool2d, {"kernel": 3, "stride": 1, "padding": "same"}),
        (sd.nn.avg_pool2d, {"kernel": 5, "stride": 2, "padding": 1, "ceil_mode": True}),
        (sd.nn.adaptive_avg_pool2d, {"output_size": 7}),
    ],
)
def test_a_pool_is_one_dispatch_and_stores_no_patches(g, function, settings, data_format):
    x, feeds = g.placeholder("x", ("batch", 16, 16, 16)), {"x": np.zeros((2, 16, 16, 16), "f")}
    y = function(x, data_format=data_format, **settings)
    assert len(sd.Executor(y).plan(feeds).dispatches) == 1
    dispatches = sd.Executor(sd.grad(y, x, cotangent=y)).plan(feeds).dispatches
    assert len(dispatches) <= 3
    assert max(b.nbytes for d in dispatches for b in d.writes) <= feeds["x"].nbytes


def test_one_graph_takes_any_image_size(g, rng):
    settings = {"kernel": 3, "stride": 2, "padding": ((1, 0), (2, 2)), "ceil_mode": True}
    x = g.placeholder("x", ("batch", "height", "width", 2))
    outputs = [sd.nn.avg_pool2d(x, **settings), sd.nn.adaptive_max_pool2d(x, (4, None))]
    executor = sd.Executor(outputs, device="numpy")
    for size in range(1, 10):
        image = rng.normal(size=(2, size, 10 - size, 2)).astype("f")
        mean, greatest = executor.run({"x": image})
        assert_close(mean, loops.pool("avg", loops.sliding_windows)(image, **settings))
        assert_close(greatest, loops.pool("max", loops.adaptive_windows)(image, (4, None)))


@pytest.mark.parametrize(
    ("function", "shape", "settings", "message"),
    [
        (sd.nn.max_pool2d, (1, 2, 5, 1), {"kernel": 3}, r"kernel=\(3, 3\).*must fit"),
        (sd.nn.max_pool2d, (1, 0, 5, 1), {"padding": 1}, "must not be empty"),
        (sd.nn.avg_pool2d, (4, 4, 1), {}, "must have 4 axes"),
        (sd.nn.adaptive_avg_pool2d, (1, 0, 5, 1), {"output_size": 2}, "must not be empty"),
        (sd.nn.adaptive_avg_pool2d, (1, 4, 4, 1), {"output_size": 0}, "output_size.*got 0"),
        (sd.nn.adaptive_avg_pool1d, (1, 99991, 1), {"output_size": 50000}, "too large"),
        (sd.nn.global_avg_pool, (4,), {}, "2, 3 or 4 axes"),
        (sd.nn.global_max_pool, (1, 4, 4, 1), {"data_format": "CHW"}, "data_format.*'CHW'"),
    ],
)
def test_what_does_not_fit_is_refused(g, function, shape, settings, message):
    x = g.placeholder("x", shape)
    with pytest.raises((sd.ShapeError, sd.ConfigError), match=message):
        function(x, **settings)
    assert not g.nodes


@pytest.mark.parametrize("shape", [(61, 70), (3, 1022), (3, 1023), (3, 2048)])
def test_half_precision_sends_gradients_to_the_same_pixels(g, rng, shape):
    image = rng.integers(0, 9, (1, *shape, 2))
    gradients = []
    for dtype in ("float16", "float32"):
        x = g.placeholder(dtype, image.shape, dtype)
        y = sd.nn.max_pool2d(x, kernel=3, stride=1, padding="same")
        gradients.append(sd.run(sd.grad(y, x, cotangent=1), {x: image}))
    assert np.array_equal(*gradients)
