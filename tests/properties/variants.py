"""The ways of compiling and running a graph, none of which may change its results."""

from contextlib import ExitStack
from random import Random
from typing import NamedTuple
from unittest import mock

from hypothesis import strategies as st

import sdgraph as sd
from sdgraph.compiler.fusion import grouping, inlining
from sdgraph.compiler.planning import write_recipe
from sdgraph.testing.harness import run_poisoned

#: The most nodes in a piece and in a kernel. None keeps the compiler's own bounds.
_FUSION = {"full": None, "little": (3, 5), "none": (1, 0)}


class Variant(NamedTuple):
    schedule: str = "cpu"
    limits: str | None = None
    workgroup_size: int | None = None
    fusion: str = "full"

    def executor(self, sample):
        device = sd.Device(
            "wgpu", schedule=self.schedule, limits=self.limits, workgroup_size=self.workgroup_size
        )
        return sd.Executor(sample.outputs, updates=sample.updates, device=device)

    def check(self, sample):
        """Run with each stage shuffled, and with every temporary full of NaN."""
        with ExitStack() as patches:
            shuffled = _shuffling(write_recipe.place_barriers)
            patches.enter_context(mock.patch.object(write_recipe, "place_barriers", shuffled))
            if bounds := _FUSION[self.fusion]:
                patches.enter_context(mock.patch.object(inlining, "MAX_COST", bounds[0]))
                patches.enter_context(mock.patch.object(grouping, "_MAX_GROUP_COST", bounds[1]))
            executor = self.executor(sample)
            sample.check(lambda feeds: run_poisoned(executor, feeds, 255))


CHOICES = Variant(
    ["cpu", "gpu"], [None, "portable"], [None] * 4 + [1, 24], ["full"] * 4 + [*_FUSION]
)
variants = st.builds(Variant, *map(st.sampled_from, CHOICES))


def _shuffling(place_barriers):
    def place(dispatches, status):
        random, steps, stage = Random(len(dispatches)), [], []
        for step in [*place_barriers(dispatches, status), None]:
            if not isinstance(step, int):
                steps += [*random.sample(stage, len(stage)), step]
                stage = []
            else:
                stage.append(step)
        return steps[:-1]

    return place
