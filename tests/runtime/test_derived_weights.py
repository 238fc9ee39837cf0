"""What depends only on weights is computed once, and again when one of them changes."""

import numpy as np
import pytest

import sdgraph as sd
from sdgraph.compiler.planning import derived_weights
from tests.ops.record import assert_close


class Model:
    """A product with a matrix whose columns are normalised."""

    def __init__(self, g, rng):
        self.x, self.w = g.placeholder("x", ("batch", 6)), g.parameter("w", (6, 6))
        self.y = self.x @ sd.nn.softmax(self.w @ self.w, axis=0)
        self.device, self.data = sd.Device("wgpu"), rng.normal(size=(70, 6))
        self.executor = sd.Executor(self.y, device=self.device)

    def expected(self, rows=3):
        e = np.exp(self.w.value @ self.w.value)
        return self.data[:rows] @ (e / e.sum(axis=0))

    def dispatches(self, rows=3, **options):
        """How many one run takes, whose result must be right."""
        before = self.device.stats.dispatches
        assert_close(self.executor.run({self.x: self.data[:rows]}, **options), self.expected(rows))
        return self.device.stats.dispatches - before


@pytest.fixture
def model(g, rng):
    return Model(g, rng)


def test_it_is_computed_once_for_all_sizes(model):
    plan = model.executor.plan({model.x: (3, 6)})
    *derived, product = plan.dispatches
    assert all(step.once for step in derived) and not product.once
    assert "[once," in str(plan)
    assert model.dispatches(repeat=3) == len(derived) + 3
    assert [model.dispatches(rows) for rows in (3, 70, 1, 3)] == [1] * 4


def test_assigning_or_updating_a_weight_computes_it_again(model):
    everything = model.dispatches()
    step = sd.Executor([], updates={model.w: model.w * 2}, device=model.device)
    on_numpy = sd.Executor([], updates={model.w: -model.w}, device="numpy")
    for change in (lambda: setattr(model.w, "value", np.eye(6)), step.run, on_numpy.run):
        change()
        assert [model.dispatches(), model.dispatches()] == [everything, 1]


def test_a_context_sees_an_update_that_is_not_yet_submitted(model):
    model.dispatches()
    step = sd.Executor([], updates={model.w: model.w * 2}, device=model.device)
    with model.device.context(auto_barriers=True) as context:
        context.run(step)
        found = context.run(model.executor, {model.x: model.data[:3]})
    assert_close(found.numpy(), model.expected())
    model.dispatches()


def test_a_failed_check_or_a_profile_leaves_it_right(g, model):
    rows = g.placeholder("rows", (2,), "int32")
    executor = sd.Executor(model.y[rows], device=model.device)
    feeds = {model.x: model.data[:3], rows: [2, 0]}
    for disturb in (executor.profile, executor.run):
        model.w.value = model.w.value + 0.1 * np.eye(6)
        with pytest.raises(IndexError):
            executor.run(feeds | {rows: [9, 0]})
        disturb(feeds)
        assert_close(executor.run(feeds), model.expected()[[2, 0]])


def test_what_can_change_is_not_kept(g, model):
    x, w = model.x, model.w
    drawn = x @ sd.nn.softmax(sd.nn.dropout(w, 0.5) @ w)
    sized = x @ sd.nn.softmax(w * x.shape[0])
    for executor in (
        sd.Executor(model.y, updates={w: w * 2}),
        sd.Executor(drawn, training=True),
        sd.Executor(sized),
        sd.Executor(sd.nn.softmax(w @ w, axis=0)),
    ):
        assert not any(step.once for step in executor.plan({x: (3, 6)}).dispatches)


def test_a_loop_starts_afresh_from_what_is_derived(g, model):
    last, _ = sd.scan(lambda h, row: (h + row, None), sd.sum(model.w @ model.w, axis=0), model.x)
    executor, w = sd.Executor(last, device=model.device), model.w.value
    for _ in range(2):
        assert_close(executor.run({model.x: model.data}), (w @ w).sum(0) + model.data.sum(0))


def test_it_keeps_no_more_than_its_limit(model, monkeypatch):
    monkeypatch.setattr(derived_weights, "MAX_BYTES", 6 * 6 * 4)
    assert [step.once for step in model.executor.plan({model.x: (3, 6)}).dispatches][:2] == [1, 0]
    assert model.dispatches() == model.dispatches() + 1
