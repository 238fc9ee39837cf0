"""Runs a graph over a data set outside training mode, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from sdgraph.base.errors import ShapeError
from sdgraph.base.shapes import static
from sdgraph.compiler.pipeline import lower
from sdgraph.compiler.program import select
from sdgraph.graph.variable import Variable
from sdgraph.graph.walk import Structure
from sdgraph.runtime.execution.feeds import Signature
from sdgraph.runtime.executor import Executor
from sdgraph.train.distributed.ranks import Ranks
from sdgraph.train.loop.data import ArraySource, Batch, DataSource, Rows
from sdgraph.train.loop.metric_sums import Measures, add_sums
from sdgraph.train.loop.step_log import Backlog, Pending


def _run_all(executor: Executor, batches: Iterable[Batch]) -> Iterator[Pending]:
    backlog = Backlog()
    for batch in batches:
        if batch.rows:
            backlog.add(batch, executor.run(batch.feeds, fetch=False))
        if backlog.full:
            yield from backlog.read()
    yield from backlog.read()


def check_first_batch(outputs: Sequence[Variable], source: ArraySource) -> None:
    """Raise now if the first batch has wrong keys, dtypes or shapes, and not after an epoch."""
    declared = select(outputs[0].graph, outputs, {})
    signature = Signature(declared, lower(declared, training=False))
    signature.sizes(signature.shapes(next(source.batches(0, 0)).feeds))


def evaluate(
    executor: Executor, measures: Measures, source: DataSource, ranks: Ranks
) -> dict[str, float]:
    """The loss and the metrics over the data of all ranks. `executor` gives their statistics."""
    ranks.require_same(source)
    sums = measures.sums([np.zeros(static(x.shape)) for x in measures.statistics], 0)
    for run in _run_all(executor, source.batches(0, 0, ranks.rank, ranks.size)):
        add_sums(sums, measures.sums(run.results, run.rows))
    return measures.values(ranks.combine(sums))


def require_rows(outputs: Sequence[Variable], rows: Rows) -> None:
    """Raise unless each output has the batch as its first axis. A static axis is no batch."""
    for output in outputs:
        if not output.ndim or (isinstance(output.shape[0], int) and not isinstance(rows.size, int)):
            raise ShapeError(
                f"predict joins rows, so it needs them on the first axis of {output}; for a "
                "scalar, use evaluate"
            )


def predict(executor: Executor, outputs: Structure, source: DataSource) -> Any:
    """The outputs, which `executor` computes as a list, with all batches' rows joined."""
    pieces: list[list[Any]] = [[] for _ in outputs.variables]
    for run in _run_all(executor, source.batches(0, 0)):
        for output, earlier, array in zip(outputs.variables, pieces, run.results, strict=True):
            row = (earlier[0] if earlier else array).shape[1:]
            if array.shape != (run.rows, *row):
                raise ShapeError(
                    f"predict joins rows, so for a batch of {run.rows} it needs {output} to have "
                    f"shape {(run.rows, *row)}, got {array.shape}"
                )
            earlier.append(array)
    return outputs.pack([np.concatenate(arrays) for arrays in pieces])
