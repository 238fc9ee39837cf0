"""Resizing to symbolic sizes and at the limits of its arithmetic."""

import numpy as np
import pytest

import sdgraph as sd


@pytest.mark.kernels
@pytest.mark.parametrize("device", ["numpy", "wgpu"])
def test_resizing_to_the_size_of_another_input(g, device):
    x, like = g.placeholder("x", (1, "n", 1)), g.placeholder("like", ("m",))
    y = sd.nn.interpolate(x, like.shape, mode="linear", align_corners=True)
    for old, new in ((3, 5), (4, 1), (1, 3), (48000, 44101)):  # the last overflows an int32
        feeds = {x: np.arange(old).reshape(1, -1, 1), like: np.zeros(new)}
        result = sd.run(y, feeds, device=device)
        np.testing.assert_allclose(result.ravel(), np.linspace(0, old - 1, new), rtol=1e-6)


def test_a_pixel_with_no_weight_has_no_effect(g):
    y = sd.nn.interpolate(g.placeholder("x", (1, 2, 1)), 3, mode="linear", align_corners=True)
    result = sd.run(y, {"x": [[[1], [np.inf]]]}, device="numpy")
    assert result.ravel().tolist() == [1, np.inf, np.inf]


def test_whole_upsampling_is_a_view(g):
    y = sd.nn.interpolate(g.placeholder("x", ("batch", "h", "w", 3)), scale_factor=2) + 1
    assert len(sd.Executor(y).plan({"x": (2, 4, 5, 3)}).steps) == 1


def test_a_symbolic_size_that_the_block_does_not_divide_fails_the_feed(g):
    y = sd.nn.space_to_depth(g.placeholder("x", (1, "h", "w", 1)), 2)
    with pytest.raises(sd.FeedError):
        sd.run(y, {"x": np.zeros((1, 3, 4, 1))}, device="numpy")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sd.nn.interpolate(x), sd.ConfigError, "scale_factor"),
        (lambda x: sd.nn.interpolate(x, 2, 2), sd.ConfigError, "scale_factor"),
        (lambda x: sd.nn.interpolate(x, (2, 2, 2)), sd.ConfigError, "one number, or 2"),
        (lambda x: sd.nn.interpolate(x, 2, mode="bicubic"), sd.ConfigError, "bilinear"),
        (lambda x: sd.nn.interpolate(x, 2, mode="linear"), sd.ShapeError, "3 axes"),
        (lambda x: sd.nn.interpolate(x, 2, align_corners=True), sd.ConfigError, "nearest"),
        (lambda x: sd.nn.interpolate(x, scale_factor=0.1), sd.ShapeError, "must have pixels"),
        (lambda x: sd.nn.depth_to_space(x, 2), sd.ShapeError, "divide the channels"),
        (lambda x: sd.nn.space_to_depth(x, 2), sd.ShapeError, "divide the height"),
        (lambda x: sd.nn.depth_to_space(x, 1, "RCD"), sd.ConfigError, "order"),
    ],
)
def test_a_mistake_raises(g, call, error, message):
    with pytest.raises(error, match=message):
        call(g.placeholder("x", (1, 3, 4, 6)))
