"""Random graphs give NumPy's results however they are compiled, run, saved or differentiated.

To keep a failure as a test, add the recipe that hypothesis prints as an `@example`.
"""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdgraph as sd
from tests.properties.graphs import Sample, examples, recipes
from tests.properties.variants import variants

any_recipe = st.one_of(recipes(exact=True), recipes(exact=False))


@examples(quick=25, long=2000)
@given(any_recipe, st.sampled_from(["cpu", "gpu"]))
def test_the_numpy_device_is_right_and_a_plan_fits_the_default_limits(recipe, schedule):
    sample = Sample(recipe)
    executor = sd.Executor(sample.outputs, updates=sample.updates, device="numpy")
    sample.check(executor.run)
    plan = executor.plan(sample.feeds[0], target=sd.DeviceInfo(schedule=schedule))
    for dispatch in plan.dispatches:
        assert len(dispatch.reads + dispatch.writes) <= 8
        assert set(dispatch.reads).isdisjoint(dispatch.writes)


@pytest.mark.kernels
@examples(quick=14, long=5000)
@given(any_recipe, variants)
def test_shaders_are_right_in_every_variant(recipe, variant):
    variant.check(Sample(recipe))


@examples(quick=12, long=500)
@given(any_recipe)
def test_a_saved_graph_loads_with_the_same_results(recipe):
    sample = Sample(recipe)
    with tempfile.TemporaryDirectory() as folder:
        sd.save(sample.graph, Path(folder) / "graph.sdg")
        loaded = sd.load(Path(folder) / "graph.sdg")
    outputs = [loaded[y.name] for y in sample.outputs]
    updates = {loaded[x.name]: loaded[y.name] for x, y in sample.updates.items()}
    sample.check(sd.Executor(outputs, updates=updates, device="numpy").run, loaded)


@examples(quick=8, long=400)
@given(recipes(exact=False))
def test_gradients_match_finite_differences(recipe):
    sample = Sample(recipe)
    sd.testing.check_gradients(sample.outputs, sample.leaves, sample.feeds[0], device="numpy")


@pytest.mark.kernels
@examples(quick=3, long=200)
@given(recipes(exact=False))
def test_gradients_in_shaders_match_finite_differences(recipe):
    sample = Sample(recipe)
    sd.testing.check_gradients(sample.outputs, sample.leaves, sample.feeds[1])
