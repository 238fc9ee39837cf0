"""Small updates share a dispatch, and are still all computed from the old values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sdgraph as sd

pytestmark = pytest.mark.kernels


def count(executor, bindings=16):
    return len(executor.plan(target=sd.DeviceInfo(max_storage_buffers=bindings)).dispatches)


def test_updates_of_any_sizes_and_dtypes_share_a_dispatch(g, rng, device):
    kinds = [((), "int32"), ((3,), "float16"), ((5, 7), "float32"), ((35,), "int64")]
    old = [rng.integers(0, 99, shape).astype(dtype) for shape, dtype in [*kinds, ((700,), "f4")]]
    states = [g.state(f"s{n}", dtype=x.dtype, value=x) for n, x in enumerate(old)]
    executor = sd.Executor([], updates={x: 2 * x + 1 for x in states}, device=device)
    assert (count(executor), count(executor, bindings=4)) == (1, 2)
    executor.run(repeat=2)
    for state, value in zip(states, old, strict=True):
        assert_allclose(state.value, 4 * value + 3)


@pytest.mark.parametrize(
    ("change", "dispatches"),
    [
        (lambda a, b, s: (a + 1, a + b, s + 1), 1),
        (lambda a, b, s: (a + s, b * s, s + 1), 2),
        (lambda a, b, s: (a + 1, a[::-1] + b, s + 1), 2),
        (lambda a, b, s: (a + 1, b + 1, s + a[599]), 2),
        (lambda a, b, s: (b + 1, a + 1, s + 1), 3),
    ],
    ids=["in step", "broadcast", "reversed", "one element", "swapped"],
)
def test_an_update_never_reads_what_another_has_written(g, rng, device, change, dispatches):
    old = [*rng.normal(size=(2, 600)), np.array(3.0)]
    states = [g.state(name, value=x) for name, x in zip("abs", old, strict=True)]
    executor = sd.Executor(
        [], updates=dict(zip(states, change(*states), strict=True)), device=device
    )
    executor.run()
    for state, value in zip(states, change(*old), strict=True):
        assert_allclose(state.value, value, atol=1e-6)
    assert count(executor) == dispatches


def test_a_value_in_between_is_kept_for_the_caller_and_for_later_kernels(g, device):
    a, b = g.state("a", value=[1.0, 2, 3]), g.state("b", value=[4.0, 5])
    double, triple = 2 * a, 3 * b
    updates = {a: double + 1, b: triple + 1}
    kept, later = sd.Executor([double, triple[::-1] - 1], updates=updates, device=device).run()
    assert [x.tolist() for x in (kept, later)] == [[2, 4, 6], [14, 11]]
    assert [x.value.tolist() for x in (a, b)] == [[3, 5, 7], [13, 16]]
