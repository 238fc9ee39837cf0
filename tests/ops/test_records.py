"""The generic tests, which every record gets."""

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.record import Built, all_records, assert_close

RECORDS = [
    pytest.param(record, id=f"{family}-{record.name}")
    for family, records in all_records().items()
    for record in records
]
every_record = pytest.mark.parametrize("record", RECORDS)


def widened(array):
    return array.astype(np.float64) if array.dtype.kind == "f" else array


@every_record
def test_inference_and_values_on_numpy(record):
    for case in record.cases:
        with np.errstate(all="ignore"):
            expected = case.call(record.oracle, widened)
        for symbolic in (False, True):
            built = Built(record, case, symbolic)
            results = sd.run(built.outputs, built.feeds, device="numpy")
            for output, result, wanted in zip(built.outputs, results, expected, strict=True):
                assert result.dtype == output.dtype
                assert symbolic or result.shape == output.shape
                assert_close(result, wanted)


@pytest.mark.kernels
@every_record
def test_wgsl_matches_numpy(record, device):
    # Between them, the two families run every case on both static and symbolic sizes.
    for number, case in enumerate(record.cases, device.info.schedule == "gpu"):
        built = Built(record, case, symbolic=number % 2 == 1)
        outputs = built.with_gradients()
        expected = sd.run(outputs, built.feeds, device="numpy")
        for result, wanted in zip(
            sd.run(outputs, built.feeds, device=device), expected, strict=True
        ):
            assert result.dtype == wanted.dtype
            assert_close(result, wanted)


@every_record
def test_two_orders_of_gradients_match_finite_differences(record):
    rng, step = np.random.default_rng(2), 1e-6
    for number, case in enumerate(record.cases):
        built = Built(record, case, symbolic=number % 2 == 0, wide=True)
        variables = built.outputs
        for _ in range(2 * built.differentiable):
            total = built.weighted_sum(variables)
            variables = sd.grad(total, built.inputs, allow_unused=True)
            gradients = sd.run(variables, built.feeds, device="numpy")
            for x, gradient in zip(built.inputs, gradients, strict=True):
                value, direction = built.feeds[x.name], rng.normal(size=gradient.shape)
                ahead, behind = (
                    sd.run(total, built.feeds | {x.name: value + h * direction}, device="numpy")
                    for h in (step, -step)
                )
                slope = (ahead - behind) / (2 * step)
                assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-5, abs=1e-6)


@every_record
def test_check_gradients_accuses_no_built_in_op(record):
    for built in (Built(record, case) for case in record.cases):
        if built.differentiable:
            outputs = [y for y in built.outputs if y.dtype.kind == "f"]
            sd.testing.check_gradients(outputs, built.inputs, built.feeds, device="numpy")
