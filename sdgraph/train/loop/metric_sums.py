"""Turns the values of batches into the loss and the metrics of a whole data set.

Each batch gives sums that can simply be added to other batches', and to other processes'. A metric
that is a formula of `sd.metrics.total`s is worked out from their sums. Any other is a mean, in
which a batch counts for what it divides by (see `weighting`), or else for its rows.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from sdgraph.base.dtypes import Array
from sdgraph.base.errors import ConfigError, GraphError, ShapeError
from sdgraph.base.shapes import static
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.graph.walk import needed_nodes
from sdgraph.metrics import Total
from sdgraph.runtime.executor import run
from sdgraph.train.weighting import divisor_of

#: A float64 vector for each name.
Sums = dict[str, Array]
Metrics = Mapping[str, Variable]


def add_sums(total: Sums, more: Sums) -> None:
    """Add `more` to `total`. A name that now has another kind of metric starts again."""
    for name, vector in more.items():
        known = name in total and total[name].shape == vector.shape
        total[name] = total[name] + vector if known else vector


class _Mean:
    def __init__(self, metric: Variable) -> None:
        divisor = divisor_of(metric)
        self.statistics = [metric] if divisor is None else [metric, divisor]

    def sums(self, arrays: Sequence[Array], rows: int) -> Array:
        mean, weight = float(arrays[0]), float(arrays[1] if len(arrays) > 1 else rows)
        of_nothing = not weight and math.isnan(mean)
        return np.array([0 if of_nothing else mean * weight, weight])

    def value(self, sums: Array) -> float:
        return float(sums[0] / sums[1]) if sums[1] else math.nan


class _Formula:
    """The nodes between some totals and a metric, copied to a graph in which the totals are fed."""

    def __init__(self, metric: Variable, totals: list[Variable]) -> None:
        self.statistics, graph = totals, Graph()
        self._fed = [graph.placeholder(x.name, x.shape, x.dtype) for x in totals]
        copies = dict(zip(totals, self._fed, strict=True))
        for node in needed_nodes([metric], set(totals)):
            inputs = [copies[x] if x in copies else graph.constant(x.value) for x in node.inputs]
            copies.update(zip(node.outputs, graph.add_node(node.op, inputs).outputs, strict=True))
        self._result = copies[metric]

    def sums(self, arrays: Sequence[Array], rows: int) -> Array:
        return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)

    def value(self, sums: Array) -> float:
        pieces = np.split(sums, np.cumsum(static(tuple(x.size for x in self._fed))))
        feeds = {
            x: sums.reshape(static(x.shape)) for x, sums in zip(self._fed, pieces, strict=False)
        }
        return float(run(self._result, feeds, device="numpy"))


def _measure(metric: Variable) -> _Mean | _Formula:
    nodes = needed_nodes([metric])
    totals = [node.outputs[0] for node in nodes if isinstance(node.op, Total)]
    between = needed_nodes([metric], set(totals))
    reads_batch = any(
        node.op.config.dims() or any(x.node is None and x.kind != "constant" for x in node.inputs)
        for node in between
    )
    return _Formula(metric, totals) if totals and not reads_batch else _Mean(metric)


class Measures:
    """The loss and some metrics. Making them can add nodes to the graph.

    Attributes:
        statistics: the variables to compute for each batch. The first is the loss.
    """

    def __init__(self, loss: Variable, metrics: Metrics) -> None:
        self.metrics = dict(metrics)
        self._parts: dict[str, _Mean | _Formula] = {"loss": _Mean(loss)}
        for name, metric in metrics.items():
            _check_metric(name, metric, loss)
            self._parts[name] = _measure(metric)
        self.names = list(self._parts)
        self.statistics = [x for part in self._parts.values() for x in part.statistics]

    def sums(self, arrays: Sequence[Array], rows: int) -> Sums:
        """What a batch adds, given the values of `statistics`. One with no rows adds zeros."""
        remaining = iter(arrays)
        sums = {
            name: part.sums([next(remaining) for _ in part.statistics], rows)
            for name, part in self._parts.items()
        }
        return sums if rows else {name: np.zeros_like(vector) for name, vector in sums.items()}

    def loss(self, sums: Sums) -> float | None:
        """The loss alone, if anything has been added to `sums`."""
        return self._parts["loss"].value(sums["loss"]) if sums else None

    def values(self, sums: Sums) -> dict[str, float]:
        """The loss and the metrics, over all that was added to `sums`."""
        return {name: part.value(sums[name]) for name, part in self._parts.items() if name in sums}


def _check_metric(name: object, metric: object, loss: Variable) -> None:
    if not isinstance(name, str) or (name == "loss" and metric is not loss):
        raise ConfigError(f"a metric's name must be a string other than 'loss', got {name!r}")
    if not isinstance(metric, Variable):
        raise ConfigError(
            f"the metric {name!r} must be a variable, like sd.metrics.accuracy(logits, labels), "
            f"got {metric!r:.80}"
        )
    if metric.graph is not loss.graph:
        raise GraphError(f"the metric {name!r} belongs to another graph than the loss")
    if metric.shape:
        raise ShapeError(f"the metric {name!r} must be a scalar, got {metric}; reduce it")
