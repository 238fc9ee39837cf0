"""Every op leaves as valid ONNX, with its gradients, and ONNX Runtime gives our numbers."""

import os

import pytest

from sdgraph.graph.op import OPS
from sdgraph.serialization.onnx.exporter_table import EXPORTERS, REWRITES
from tests.ops.record import Built, all_records
from tests.serialization.onnx.exports import assert_runtime_agrees

RECORDS = [
    pytest.param(record, id=f"{family}-{record.name}")
    for family, records in all_records().items()
    for record in records
]


@pytest.mark.peers
@pytest.mark.parametrize("record", RECORDS)
def test_the_runtime_gives_our_numbers(record, tmp_path):
    for number, case in enumerate(record.cases):
        for symbolic in (False, True) if os.environ.get("SDGRAPH_TEST_ALL") else [number % 2 == 0]:
            built = Built(record, case, symbolic)
            assert_runtime_agrees(built.with_gradients(), tmp_path, built.feeds)


def test_every_built_in_op_has_a_way_out():
    folded = {"training", "stop_gradient", "total", "loop"}
    ours = [OPS[name] for name in OPS.names() if OPS[name].__module__.startswith("sdgraph.")]
    stuck = {op.name for op in ours if not (op in EXPORTERS | REWRITES or op.defines("expand"))}
    assert stuck == folded
