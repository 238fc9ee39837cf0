"""The property tests can fail: each fault that is planted in the compiler gives a wrong number."""

from dataclasses import replace

import pytest

import sdgraph as sd
from sdgraph.compiler import recipe as recipes
from sdgraph.compiler.fusion import kernel_order
from sdgraph.compiler.planning import barriers, write_recipe
from sdgraph.ops.layout.views import Permute
from tests.properties.graphs import Sample, numbered_recipe
from tests.properties.variants import Variant


def fuse_through_transposes(patch):
    patch.setattr(Permute, "repeat", lambda self, operand, output: 1)


def update_everything_in_place(patch):
    patch.setattr(kernel_order, "_reads_in_step", lambda group, state: True)


def reuse_buffers_that_hold_outputs(patch):
    assign = write_recipe.assign_buffers

    def faulty(fused, *rest):
        return assign(replace(fused, outputs=[]), *rest)

    patch.setattr(write_recipe, "assign_buffers", faulty)


def forget_writes_after_reads(patch, verify=False):
    find = barriers.hazard_graph

    def faulty(*arguments):
        graph = find(*arguments)
        for *edge, conflicts in list(graph.edges(data="conflicts")):
            if all(hazard == "write-after-read" for _, hazard in conflicts):
                graph.remove_edge(*edge)
        return graph

    patch.setattr(barriers, "hazard_graph", faulty)
    if not verify:
        patch.setattr(recipes, "verify_plan", lambda steps: None)


def plan_text(sample):
    plan = Variant().executor(sample).plan(sample.feeds[0])
    return str(plan), [dispatch.wgsl for dispatch in plan.dispatches]


@pytest.mark.parametrize(
    "plant",
    [
        fuse_through_transposes,
        update_everything_in_place,
        reuse_buffers_that_hold_outputs,
        forget_writes_after_reads,
    ],
)
def test_a_planted_fault_is_caught(plant):
    for number in range(100):
        recipe = numbered_recipe(number)
        sample = Sample(recipe._replace(steps=recipe.steps[:8]))
        sound = plan_text(sample)
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            if plan_text(sample) == sound:  # it saves compiling what the fault leaves alone
                continue
            try:
                Variant().check(sample)
                continue
            except AssertionError as error:
                assert "Arrays are not equal" in str(error)
        Variant().check(sample)
        return
    pytest.fail("no random graph noticed the fault")


def test_the_verifier_notices_a_missing_barrier_first(monkeypatch):
    forget_writes_after_reads(monkeypatch, verify=True)
    with pytest.raises(sd.HazardError, match="write-after-read"):
        for number in range(100):
            plan_text(Sample(numbered_recipe(number)))
