import numpy as np
import pytest

import sdgraph as sd

ONES = np.ones((50, 40), np.float32)


@pytest.mark.kernels
def test_the_gradient_sees_the_mask_which_only_training_changes(g, any_device):
    x = g.placeholder("x", ONES.shape)
    y = sd.nn.dropout(x, 0.75)
    outputs = [y, sd.grad(sd.sum(y), x)]
    train = sd.Executor(outputs, device=any_device, training=True)
    first, gradient = train.run({x: ONES})
    np.testing.assert_array_equal(gradient, first)
    assert set(first.ravel()) == {0, 4}
    assert np.mean(first == 0) == pytest.approx(0.75, abs=0.04)
    assert not np.array_equal(train.run({x: ONES})[0], first)
    np.testing.assert_array_equal(sd.run(outputs, {x: ONES}, device=any_device), [ONES, ONES])
    assert g["random/counter"].value == 2


def test_two_dropouts_of_one_input_differ_but_share_a_shader(g):
    x = g.placeholder("x", ONES.shape)
    outputs = [sd.nn.dropout(x), sd.nn.dropout(x)]
    assert not np.array_equal(*sd.run(outputs, {x: ONES}, device="numpy", training=True))
    plans = [sd.Executor(y, training=True).plan({x: ONES}, target=sd.DeviceInfo()) for y in outputs]
    first, second = ([getattr(step, "wgsl", "") for step in plan.steps] for plan in plans)
    assert first == second


def test_the_mode_may_be_forced_or_fed(g):
    x, active = g.constant(ONES, "float16"), g.placeholder("active", (), "bool")
    outputs = [sd.nn.dropout(x, 0.5, training) for training in (True, False, active)]
    assert {y.dtype for y in outputs} == {x.dtype}
    for fed in (True, False):
        results = sd.run(outputs, {active: fed}, device="numpy", training=not fed)
        assert [not y.all() for y in results] == [True, False, fed]


def test_shared_axes_and_the_extreme_rates(g):
    x = g.constant(ONES)
    outputs = [sd.nn.dropout(x, shared_axes=0), sd.nn.dropout(x, 0), sd.nn.dropout(x, 1)]
    columns, everything, nothing = sd.run(outputs, device="numpy", training=True)
    assert (columns == columns[0]).all()
    assert set(columns[0]) == {0, 2}
    np.testing.assert_array_equal([everything, nothing], [ONES, 0 * ONES])


@pytest.mark.parametrize("p", [-0.1, 1.5, np.nan, "half"])
def test_a_bad_rate_is_named(g, p):
    with pytest.raises(sd.ConfigError, match=f"p must be .*{p}"):
        sd.nn.dropout(g.constant(ONES), p)
