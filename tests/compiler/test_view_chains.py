"""Chains of views, whose indices could grow exponentially, or past 32 bits."""

import numpy as np
import pytest

import sdgraph as sd

ROUNDS = {
    "transposes": lambda xp, y: xp.reshape(
        xp.reshape(xp.reshape(y, (6, 35)).T, (10, 21)).T, (210,)
    ),
    "rolls": lambda xp, y: xp.flip(xp.roll(y, 11)),
    "tiles": lambda xp, y: xp.tile(y, (3,))[7:427:2],
    "pads": lambda xp, y: xp.reshape(xp.pad(xp.reshape(y, (14, 15)).T, 1)[:15, 2:], (210,)),
}


def chain(xp, y, name, rounds):
    for _ in range(rounds):
        y = ROUNDS[name](xp, y) * 2
    return y


@pytest.mark.kernels
@pytest.mark.parametrize("name", ROUNDS)
def test_a_long_chain_gives_numpys_result_and_gradient(g, name):
    x, data = g.placeholder("x", (210,)), np.arange(1, 211, dtype=np.float32)
    y = chain(sd, x, name, 9)
    found, gradient = sd.run([y, sd.grad(sd.sum(y), x)], {x: data}, device="wgpu")
    np.testing.assert_array_equal(found, chain(np, data, name, 9))
    np.testing.assert_array_equal(gradient, [chain(np, e, name, 9).sum() for e in np.eye(210)])


@pytest.mark.parametrize("name", ROUNDS)
def test_the_shaders_of_a_long_chain_grow_linearly(g, name):
    x = g.placeholder("x", (210,))
    plans = [sd.Executor(chain(sd, x, name, n)).plan(target=sd.DeviceInfo()) for n in (40, 160)]
    short, long = (sum(len(step.wgsl) for step in plan.dispatches) for plan in plans)
    assert long < 5 * short


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [1000, "rows"])
@pytest.mark.parametrize(
    "views",
    [
        lambda x: x.T.reshape(-1, 3).T.reshape(-1),
        lambda x: x.reshape(-1, 3).T.reshape(x.shape).T.reshape(-1),
        lambda x: x.reshape(-1, 3)[:, ::-1].reshape(x.shape).T,
    ],
)
def test_terms_of_an_index_may_overflow_where_the_index_does_not(g, rows, views):
    x = g.placeholder("x", (rows, 3000), "int32")
    data = np.arange(3_000_000, dtype=np.int32).reshape(1000, 3000)
    np.testing.assert_array_equal(sd.run(views(x) * 2, {x: data}, device="wgpu"), views(data) * 2)


def transposed(x, rows):
    return x.reshape(rows, -1).T.reshape(-1)


@pytest.mark.kernels
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "views"),
    [
        ((1000, 300), lambda xp, x: transposed(transposed(x, 100)[::-1], 3)[::-1]),
        ((1_000_001,), lambda xp, x: xp.repeat(xp.tile(x, 2)[999_999:1_000_004], 3001)),
        ((50_001, 2), lambda xp, x: xp.repeat(x.T.reshape(-1)[50_000:50_003], 70_001)),
    ],
)
def test_divisions_of_an_index_never_meet_a_number_that_wrapped(g, symbolic, shape, views):
    x = g.placeholder("x", ("n", *shape[1:]) if symbolic else shape, "int32")
    data = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    np.testing.assert_array_equal(sd.run(views(sd, x), {x: data}, device="wgpu"), views(np, data))
