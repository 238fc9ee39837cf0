"""The sort and bisection templates, at lengths that need no merge, one, and many."""

import numpy as np
import pytest

import sdgraph as sd

pytestmark = pytest.mark.kernels


def test_any_length_is_sorted_stably_by_three_shaders_or_four(g, rng, device):
    x = g.placeholder("x", ("rows", "length"))
    executor, before = sd.Executor(sd.argsort(x), device=device), device.stats.pipelines
    for shape in [(3, 1), (2, 16), (2, 17), (5, 33), (1, 64), (3, 65), (2, 1000), (1, 200_001)]:
        data = rng.integers(-50, 50, shape).astype("f")
        data[data > 44] = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0], (data > 44).sum())
        np.testing.assert_array_equal(executor.run({x: data}), np.argsort(data, kind="stable"))
    assert device.stats.pipelines - before <= 4


def test_rows_that_are_in_order_reversed_or_all_equal(g, device):
    ramp = np.arange(-500, 501) * (2**33 + 1)
    data = np.stack([ramp, -ramp, 0 * ramp, ramp % 7 << 31], axis=1)
    x = g.placeholder("x", data.shape, "int64")
    result = sd.run(sd.argsort(x, axis=0, descending=True), {x: data}, device=device)
    np.testing.assert_array_equal(result, np.argsort(-data, axis=0, kind="stable"))


def test_top_k_for_any_k(g, rng, device):
    x, sizer = g.placeholder("x", (3, "length"), "int32"), g.placeholder("sizer", ("k",))
    executor = sd.Executor(list(sd.top_k(x, sizer.size)), device=device)
    for length, k in [(5, 0), (9, 9), (20, 3), (777, 1), (777, 21), (777, 100), (777, 777)]:
        data = rng.integers(0, 200, (3, length))
        values, indices = executor.run({x: data, sizer: np.zeros(k)})
        np.testing.assert_array_equal(indices, np.argsort(-data, kind="stable")[:, :k])
        np.testing.assert_array_equal(values, -np.sort(-data)[:, :k])
    with pytest.raises(sd.FeedError, match="at least k"):
        executor.run({x: data, sizer: np.zeros(778)})


def test_sorting_then_searching_with_the_devices_workgroup_size(g, rng):
    x, data = g.placeholder("x", ("n",), "float16"), rng.normal(size=5000).astype("float16")
    device = sd.Device("wgpu", workgroup_size=3)
    executor = sd.Executor(sd.searchsorted(sd.sort(x), x), device=device)
    dispatches = [step for step in executor.plan({x: data}).steps if isinstance(step, sd.Dispatch)]
    assert {step.workgroup_size for step in dispatches} == {(3, 1, 1)}
    np.testing.assert_array_equal(executor.run({x: data}), np.searchsorted(np.sort(data), data))
