"""Every op survives a file, with its gradients."""

import pytest

import sdgraph as sd
from tests.ops.record import Built, all_records
from tests.serialization.graphs import account, reloaded

RECORDS = [
    pytest.param(record, id=f"{family}-{record.name}")
    for family, records in all_records().items()
    for record in records
]


@pytest.mark.parametrize("record", RECORDS)
def test_a_record_survives_save_and_load(record, tmp_path):
    for number, case in enumerate(record.cases):
        built = Built(record, case, symbolic=number % 2 == 0)
        built.graph.outputs = built.with_gradients()
        loaded = reloaded(built.graph, tmp_path)
        assert account(loaded) == account(built.graph)
        if number == 0:
            before, after = (
                sd.run(graph.outputs, built.feeds, device="numpy")
                for graph in (built.graph, loaded)
            )
            assert [array.tobytes() for array in after] == [array.tobytes() for array in before]
