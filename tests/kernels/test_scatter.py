"""The scatter template, where positions repeat, and where there are too many for one dispatch."""

import numpy as np
import pytest

import sdgraph as sd

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("dtype", "columns"), [("float32", 8), ("float16", 3), ("int64", 4), ("uint8", 1), ("bool", 4)]
)
def test_updates_apply_in_order(g, rng, device, dtype, columns):
    x, rows = g.placeholder("x", ("n", columns), dtype), g.placeholder("rows", ("m",), "int32")
    new = g.placeholder("new", ("m", columns), dtype)
    executor = sd.Executor([x.at[rows].set(new), x.at[rows].add(new)], device=device)
    for count in (0, 9, 70_000):
        base = rng.integers(0, 2, (37, columns)).astype(dtype)
        positions = rng.integers(0, 35, count)
        updates = rng.integers(0, 2, (count, columns)).astype(dtype)
        last, total = base.copy(), base.copy()
        for position in np.unique(positions):
            last[position] = updates[positions == position][-1]
        np.add.at(total, positions, updates)
        results = executor.run({x: base, rows: positions, new: updates})
        np.testing.assert_array_equal(results, [last, total])
