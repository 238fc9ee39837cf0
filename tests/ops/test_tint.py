"""Tint, Chrome's compiler, is stricter than wgpu's. It takes every shader for WebGPU's defaults."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sdgraph as sd
from sdgraph.cli.check_cases import FAMILIES, Inputs
from tests.compiler.test_platforms import large_work
from tests.ops.record import Built
from tests.ops.test_records import every_record
from tests.properties.graphs import Sample, examples, recipes

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def tint():
    """Gives a plan's shaders to Tint, which raises if it refuses one."""
    from pydawn import utils

    device, seen = utils.request_device_sync(utils.request_adapter_sync(0), []), set()

    def compile_shaders(executor, feeds):
        for dispatch in executor.plan(feeds, target=sd.DeviceInfo()).dispatches:
            if dispatch.wgsl not in seen:
                seen.add(dispatch.wgsl)
                utils.create_shader_module(device, dispatch.wgsl)

    return compile_shaders


def test_it_does_refuse_what_wgpu_lets_through(g, tint, monkeypatch):
    monkeypatch.setattr(
        "sdgraph.kernels.codegen.scalars._float_text", lambda number: f"{number:.9g}f"
    )
    with pytest.raises(RuntimeError, match="cannot be represented"):
        tint(sd.Executor(g.parameter("x", (4,)) * sd.finfo("float32").max), {})


@every_record
def test_every_record(record, tint):
    for case in record.cases:
        for symbolic in (False, True):
            built = Built(record, case, symbolic)
            tint(sd.Executor(built.with_gradients(), training=True), built.feeds)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_schedules_that_large_arrays_get(family, tint):
    inputs = Inputs()
    tint(sd.Executor([case[1] for case in FAMILIES[family](inputs)]), inputs.feeds)


def test_dispatches_that_are_cut(g, tint):
    tint(sd.Executor(large_work(g)), {x: x.shape for x in g.placeholders})


@examples(quick=50, long=2000)
@given(recipe=st.one_of(recipes(exact=True), recipes(exact=False)))
def test_random_graphs(tint, recipe):
    sample = Sample(recipe)
    tint(sd.Executor(sample.outputs, updates=sample.updates), sample.feeds[0])
