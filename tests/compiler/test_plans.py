"""The structure of plans: what fuses, where barriers go, and how much memory is used."""

import numpy as np
import pytest

import sdgraph as sd

FAMILIES = [sd.DeviceInfo(schedule="gpu"), sd.DeviceInfo(schedule="cpu", subgroup_size=8)]
pytestmark = pytest.mark.parametrize("target", FAMILIES, ids=["gpu", "cpu"])


def plan_of(outputs, target, **options):
    executor = sd.Executor(outputs, **options)
    shapes = {
        x: tuple(8 if isinstance(n, sd.Dim) else n for n in x.shape)
        for x in executor.graph.placeholders
    }
    return executor.plan(shapes, target=target)


def training_plan(g, target):
    x, y = g.placeholder("x", ("batch", 8, 8, 3)), g.placeholder("y", ("batch",), "int32")
    h = sd.nn.max_pool2d(sd.nn.relu(sd.layers.conv2d(x, 8, 3, padding="same")))
    loss = sd.losses.cross_entropy(sd.layers.dense(sd.nn.global_avg_pool(h), 4), y)
    updates = {
        p: p - 0.1 * dp for p, dp in zip(g.parameters, sd.grad(loss, g.parameters), strict=True)
    }
    return plan_of(loss, target, updates=updates)


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda x: sd.nn.relu(sd.layers.dense(x, 16)), 1),
        (lambda x: sd.nn.gelu(sd.layers.dense(x, 12).reshape(-1, 3, 4)) * 2, 1),
        (lambda x: sd.exp(x).mT[::2] + sd.tanh(x).mT[1::2], 1),
        (lambda x: sd.nn.softmax(x), 1),
        (lambda x: sd.layers.layer_norm(x + sd.tanh(x)), 1),
        (lambda x: (x - x.mean(-1, keepdims=True)) / sd.std(x, axis=-1, keepdims=True), 1),
        (lambda x: sd.argmax(x, axis=-1), 1),
        (lambda x: sd.nn.relu(sd.layers.conv2d(x[None], 4, 3, padding="same")), 1),
        (lambda x: x.mT @ x, 1),
        (lambda x: sd.exp(x) @ sd.exp(x).mT, 2),
        (lambda x: x.reshape(-1), 0),
        (lambda x: sd.nn.dropout(x, 0.5), 0),
    ],
)
def test_what_fuses(g, target, build, count):
    assert len(plan_of(build(g.placeholder("x", ("batch", 6, 8))), target).dispatches) == count


def test_an_unused_output_costs_no_dispatch(g, target):
    x, w = g.placeholder("x", (2, 6, 6, 3)), g.parameter("w", (3, 3, 3, 4))
    _, dw = sd.nn.Conv2DBp(sd.nn.Conv2DConfig())(x, w, g.placeholder("dy", (2, 4, 4, 4)))
    assert len(plan_of(dw, target).dispatches) == 1


def test_independent_dispatches_share_a_stage(g, target):
    x = g.placeholder("x", (8, 8))
    steps = plan_of([sd.layers.dense(x, 8) for _ in range(3)], target).steps
    assert [type(step) for step in steps] == [sd.Dispatch] * 3


def test_every_barrier_is_needed(g, target):
    steps = training_plan(g, target).steps
    sd.verify_plan(steps)
    barriers = [step for step in steps if isinstance(step, sd.Barrier)]
    assert len(barriers) > 4
    for barrier in barriers:
        assert barrier.buffers
        assert barrier.hazards
        with pytest.raises(sd.HazardError):
            sd.verify_plan([step for step in steps if step is not barrier])


def test_a_plan_prints_its_steps_and_memory(g, target):
    plan = training_plan(g, target)
    assert {step.phase for step in plan.dispatches} == {"forward", "backward", "update"}
    for part in ("dispatch conv2d+relu", "barrier", "read-after-write", "reserve"):
        assert part in str(plan)
    assert plan.memory.weights == 4 * sum(p.size for p in g.parameters)
    assert plan.memory.reserve >= 4 * 8 * 8 * 8 * 8


def test_updates_are_fused_and_in_place(g, target):
    x, y = g.placeholder("x", (16, 16)), g.placeholder("y", (16,), "int32")
    logits = sd.layers.dense(sd.nn.relu(sd.layers.dense(x, 32)), 4)
    trainer = sd.Trainer(sd.losses.cross_entropy(logits, y), sd.optim.Adam())
    roomy = sd.DeviceInfo(schedule=target.schedule, max_storage_buffers=16)
    names = [step.name for step in trainer.plan({x: (16, 16), y: (16,)}, target=roomy).dispatches]
    assert len(names) <= 12
    assert "copy" not in names


def test_a_state_that_a_whole_team_reads_is_not_updated_in_place(g, target):
    peak, x = g.state("peak", (4,), "float16"), g.placeholder("x", (4, 40), "float16")
    shift = peak * 2
    plan = plan_of([], target, updates={peak: sd.max(x - shift[:, None], axis=-1) + shift})
    assert plan.dispatches[-1].name == "copy"


def test_buffers_are_reused(g, target):
    h = g.placeholder("x", (64, 64))
    for _ in range(20):
        h = sd.layers.dense(h, 64)
    assert plan_of(h, target).memory.workspace == 3 * 64 * 64 * 4


def test_recomputation_halves_the_memory_of_a_deep_step(target):
    def memory(wrap):
        g = sd.Graph()
        h = g.placeholder("x", (1024, 32))

        def block(h):
            for _ in range(4):
                h = sd.nn.gelu(sd.layers.dense(h, 32))
            return h

        for _ in range(4):
            h = wrap(block, h)
        trainer = sd.Trainer(sd.mean(h * h), sd.optim.SGD(0.1))
        return trainer.plan({"x": (1024, 32)}, target=target).memory.total

    assert memory(sd.recompute) <= memory(lambda block, h: block(h)) / 2


def test_planning_leaves_the_graph_alone(g, target):
    y = sd.nn.dropout(sd.nn.softmax(g.placeholder("x", (4, 4)) @ np.eye(4)), 0.5)
    before = g.summary()
    plan_of(y, target, training=True)
    assert g.summary() == before


def test_a_fixed_workgroup_size_is_used_throughout(g, target):
    fixed = sd.DeviceInfo(schedule=target.schedule, workgroup_size=24)
    assert {step.workgroup_size for step in training_plan(g, fixed).dispatches} == {(24, 1, 1)}


def test_a_picture_has_every_step_and_keeps_names_as_text(g, target):
    x = g.placeholder('x" -> y', ("batch", 4))
    plan = plan_of(sd.sum(x @ x.mT) * x, target)
    picture = plan.to_dot()
    assert picture.count("[label=") == len(plan.steps) > 1
    assert picture.count("barrier on") == len(plan.steps) - len(plan.dispatches)
    assert r"x\" -> y" in picture


def test_many_short_rows_get_an_invocation_each(g, target):
    x = g.placeholder("x", ("rows", "length"))
    (step,) = sd.Executor(sd.sum(x, axis=1)).plan({x: (1 << 20, 3)}, target=target).dispatches
    assert np.prod(step.workgroups + step.workgroup_size) < 1.1 * (1 << 20)


def test_a_product_too_long_for_a_shader_to_add_up_is_refused(g, target):
    x = g.placeholder("x", (1, 1))
    long = sd.broadcast_to(x, (1, 2_000_000_000))
    with pytest.raises(sd.LimitError, match="products"):
        plan_of(long @ long.mT, target)
