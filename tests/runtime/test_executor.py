"""Running: feeds, updates, transfers, and values that move between devices."""

import contextlib
import gc

import numpy as np
import pytest

import sdgraph as sd
from sdgraph.runtime.execution import runners
from sdgraph.runtime.execution.bound_plan import BoundPlan
from tests.ops.record import assert_close


def spent(device, action):
    before = device.stats
    action()
    after = device.stats
    return {name: getattr(after, name) - value for name, value in vars(before).items()}


@pytest.fixture
def model(g):
    x, y = g.placeholder("x", ("batch", 3)), g.placeholder("y", ("batch",), "int32")
    w = g.parameter("w", (3, 4))
    loss = sd.losses.cross_entropy(x @ w, y)
    return loss, {w: w - 0.1 * sd.grad(loss, w)}, {"x": np.ones((5, 3)), "y": [0, 1, 2, 3, 0]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": None}, "no data was fed for .*'x'"),
        ({"xx": 1}, "'xx' is not a placeholder .*did you mean 'x'"),
        ({"w": np.ones((3, 4))}, "not a placeholder"),
        ({"x": np.ones(3)}, r"2 axes, but its feed has shape \(3,\)"),
        ({"x": np.ones((5, 4))}, "4 must be 3"),
        ({"y": [0, 1]}, "'batch' is 5 in the feed for 'x', but 2 in the feed for 'y'"),
        ({"y": np.zeros(5)}, "float64 data cannot become int32"),
        ({"y": [2**31] * 5}, "without loss"),
        ({"x": np.ones((5, 3), complex)}, "real numbers"),
        ({"x": np.full((5, 3), 1e300)}, "without loss"),
        ({"x": [[1, 2, 3], [4]]}, "rectangular"),
        ({"x": np.ma.masked_equal(np.eye(5, 3), 0)}, "masked elements"),
        ({sd.Graph().placeholder("x", ()): 1}, "another graph"),
    ],
)
def test_a_wrong_feed_changes_nothing(any_device, g, model, change, message):
    loss, updates, feeds = model
    feeds, before = {k: v for k, v in (feeds | change).items() if v is not None}, g["w"].value
    with pytest.raises(sd.FeedError, match=message):
        sd.Executor(loss, updates=updates, device=any_device).run(feeds)
    np.testing.assert_array_equal(g["w"].value, before)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda a: a.astype(">f8"),
        lambda a: a.astype("uint16"),
        lambda a: np.repeat(a, 2, 1)[:, ::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: sd.Device("numpy").array(a),
        lambda a: sd.Device("wgpu").array(a, "float16"),
        lambda a: sd.Device("wgpu").array(a),
    ],
)
def test_any_layout_is_a_valid_feed(g, arrange):
    x, data = g.placeholder("x", (2, 3)), np.arange(6, dtype="f").reshape(2, 3)
    np.testing.assert_array_equal(sd.run(x + 1, {x: arrange(data)}), data + 1)


def test_an_undecided_requirement_is_checked_against_the_feeds(any_device, g):
    a, b = g.placeholder("a", (None,)), g.placeholder("b", (None,))
    total = a + b
    assert sd.run(total, {a: [1, 2], b: [3, 4]}, device=any_device).tolist() == [4, 6]
    with pytest.raises(sd.FeedError, match=r"add: .*broadcast(.|\n)*total = a \+ b"):
        sd.run(total, {a: [1, 2], b: [3]}, device=any_device)


def test_a_placeholder_may_give_only_a_size(any_device, g):
    x = g.placeholder("x", ("n",))
    ones = sd.ones(x.shape) * x.shape[0]
    assert sd.run(ones, {x: [7, 7]}, device=any_device).tolist() == [2, 2]
    with pytest.raises(sd.FeedError, match=r"'n' is needed.*'x'"):
        sd.run(ones, device=any_device)


def test_outputs_and_updates_all_see_the_old_values(any_device, g):
    a, b = g.state("a", value=[1.0, 2.0]), g.state("b", value=[3.0, 4.0])
    swap = sd.Executor({"a": a, "sum": a + b}, updates={a: b, b: a[::-1]}, device=any_device)
    results = swap.run()
    assert (results["a"].tolist(), results["sum"].tolist()) == ([1, 2], [4, 6])
    assert (a.value.tolist(), b.value.tolist()) == ([3, 4], [2, 1])
    assert swap.run(repeat=3)["a"].tolist() == [4, 3]


@pytest.mark.parametrize(
    ("updates", "error"),
    [
        (lambda w, x: {x: w}, sd.GraphError),
        (lambda w, x: {w: w[:1]}, sd.ShapeError),
        (lambda w, x: {w: w > 0}, sd.DTypeError),
        (lambda w, x: {w: sd.Graph().parameter("w", (2,))}, sd.GraphError),
    ],
)
def test_a_bad_update_is_refused(g, updates, error):
    w, x = g.parameter("w", (2,)), g.placeholder("x", (2,))
    with pytest.raises(error):
        sd.Executor(w, updates=updates(w, x))


def test_a_warm_step_is_one_submission_that_moves_only_the_batch_and_the_loss(device, model):
    loss, updates, feeds = model
    step = sd.Executor(loss, updates=updates, device=device)
    step.run(feeds)
    cost = spent(device, lambda: step.run(feeds, repeat=3))
    assert cost == {
        "submits": 1,
        "dispatches": 3 * len(step.plan(feeds).dispatches),
        "pipelines": 0,
        "bytes_uploaded": 4 * (15 + 5),
        "bytes_downloaded": 4 + 4,  # the loss, and the word that says that the labels were valid
        "live_bytes": 0,
    }
    assert spent(device, lambda: step.run(feeds, fetch=False))["bytes_downloaded"] == 0


def test_results_are_the_callers(any_device, g):
    x = g.placeholder("x", (2,))
    double = sd.Executor([x * 2, x], device=any_device)
    data = np.float32([1, 2])
    kept, held = double.run({x: data}), double.run({x: data}, fetch=False)
    data[:] = 0
    assert double.run({x: held[0]})[0].tolist() == [4, 8]
    for results in (kept, [array.numpy() for array in held]):
        assert [array.tolist() for array in results] == [[2, 4], [1, 2]]
        assert all(array.flags.writeable for array in results)


def test_executors_on_any_device_see_the_latest_values(g):
    w = g.parameter("w", value=0.0)
    devices = ["numpy", sd.Device("wgpu", schedule="cpu"), sd.Device("wgpu", schedule="gpu")]
    counters = [sd.Executor(w, updates={w: w + 1}, device=device) for device in devices]
    assert [counters[n].run() for n in (1, 2, 0, 1, 1, 0, 2)] == list(range(7))
    w.value = 100
    assert [counter.run() for counter in counters] == [100, 101, 102]


def test_a_value_assigned_during_a_run_is_not_lost(any_device, g, monkeypatch):
    w = g.parameter("w", value=10.0)
    step = sd.Executor(w, updates={w: w + 1}, device=any_device)
    owner, name = (runners, "evaluate") if any_device.is_numpy else (BoundPlan, "encode")
    original = getattr(owner, name)

    def then_assign(*arguments, **options):
        result = original(*arguments, **options)
        w.value = 100
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, then_assign)
        assert step.run() == 10
    assert (w.value, step.run(), w.value) == (100, 100, 101)


def test_a_failed_check_holds_back_updates_until_it_is_read(device, g, model):
    loss, updates, feeds = model
    step, before = sd.Executor(loss, updates=updates, device=device), g["w"].value
    step.run(feeds | {"y": [0, 1, 2, 4, 0]}, fetch=False)
    later = step.run(feeds, fetch=False)
    assert sd.run(sd.Graph().constant(1.0) + 1, device=device) == 2  # another graph is not told
    with pytest.raises(IndexError, match="cross_entropy"):
        later.numpy()
    np.testing.assert_array_equal(g["w"].value, before)
    expected = sd.run(updates[g["w"]], feeds, device="numpy")
    step.run(feeds)
    assert_close(g["w"].value, expected)


def test_the_arrays_of_a_failed_run_never_read_as_numbers(device, g):
    index = g.placeholder("index", (), "int32")
    following = sd.take(g.constant([1, 2, 0]), index)
    step, plain = sd.Executor(following, device=device), sd.Executor(index + 1, device=device)
    before = step.run({index: 0}, fetch=False)
    bad = step.run({index: 3}, fetch=False)
    with pytest.raises(IndexError, match="take"):
        step.run({index: 0})  # as another thread might
    after = step.run({index: 1}, fetch=False)
    made_from_bad = step.run({index: plain.run({index: bad}, fetch=False)}, fetch=False)
    for read in (bad.numpy, bad.numpy, made_from_bad.numpy, lambda: plain.run({index: bad})):
        with pytest.raises(IndexError, match="take"):
            read()
    assert (int(before), int(after)) == (1, 2)


@pytest.mark.parametrize("way", ["another graph", "the same graph, once read", "one context"])
def test_the_arrays_of_a_failed_run_update_nothing(device, g, way):
    index = g.placeholder("index", (), "int32")
    lookup = sd.Executor(sd.take(g.constant([1.0, 2.0]), index), device=device)
    other = g if "same" in way else sd.Graph()
    x, total = other.placeholder("x", ()), other.state("total", ())
    adding = sd.Executor(x, updates={total: total + x}, device=device)

    def add(position):
        if way == "one context":
            with device.context(auto_barriers=True) as ctx:
                ctx.run(adding, {x: ctx.run(lookup, {index: position})})
        else:
            found = lookup.run({index: position}, fetch=False)
            with contextlib.suppress(IndexError):
                if other is g:
                    found.numpy()
            adding.run({x: found}, fetch=False)

    add(1)
    add(2)
    with pytest.raises(IndexError, match="take"):
        total.value  # noqa: B018
    assert total.value == 2


def test_checks_follow_the_order_in_which_a_context_runs(device, g):
    index, a, b = (g.placeholder(name, (), "int32") for name in ("index", "a", "b"))
    lookup = sd.Executor(sd.take(g.constant([1, 2]), index), device=device)
    adding = sd.Executor(a + b, device=device)
    with device.context() as ctx:
        bad = ctx.run(lookup, {index: 2})
        good = lookup.run({index: 0}, fetch=False)  # written later, and run first
    total = adding.run({a: bad, b: good}, fetch=False)
    for read in (total.numpy, total.numpy, lambda: g.constant(total)):
        with pytest.raises(IndexError, match="take"):
            read()
    with device.context(auto_barriers=True) as ctx:
        ctx.fill(bad, 7)
        total = ctx.run(adding, {a: bad, b: good})
    assert int(total) == 8


def test_a_long_chain_of_unread_runs_keeps_no_more_than_a_short_one(device, g):
    index = g.placeholder("index", (), "int32")
    step, found = sd.Executor(sd.take(g.constant([1, 2, 0]), index), device=device), 0
    for _ in range(100):
        found = step.run({index: found}, fetch=False)
    assert spent(device, found.numpy)["bytes_downloaded"] == 12
    assert int(found) == 100 % 3


def test_float64_runs_only_on_numpy(g):
    x = g.placeholder("x", (), "float64")
    assert sd.run(x + 1e-12, {x: 1}, device="numpy") == 1 + 1e-12
    with pytest.raises(sd.UnsupportedError, match="float64"):
        sd.run(x + 1, {x: 1}, device="wgpu")


@pytest.mark.parametrize("enabled", [True, False])
def test_planning_leaves_the_garbage_collector_as_it_was(g, enabled):
    x = g.placeholder("x", ("n",))
    executor = sd.Executor(x + 1)
    (gc.enable if enabled else gc.disable)()
    try:
        executor.plan({x: (4,)}, target=sd.DeviceInfo())
        with pytest.raises(sd.LimitError):
            executor.plan({x: (1 << 40,)}, target=sd.DeviceInfo())
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
