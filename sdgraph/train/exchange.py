"""Averages gradients over ranks. They travel in a few flat buckets, one all-reduce for each."""

from collections.abc import Mapping, Sequence

import numpy as np

from sdgraph import ops
from sdgraph.base.dtypes import Array, accumulator, int32, promote
from sdgraph.base.shapes import static
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Variable
from sdgraph.train.annex import Annex
from sdgraph.train.ranks import Ranks

#: Large enough that latency is no matter, and small enough for any device to bind.
_BUCKET_ELEMENTS = 1 << 22


class Exchange:
    """Stands between the run that computes a rank's gradients and the run that uses the average.

    Attributes:
        outgoing: the buckets of this rank's gradients, for the first run to fetch.
        incoming: the states that hand the second run the averaged buckets, and then `rows`.
        gradients: the averages, as views of those states.
        rows: the number of rows on all ranks.
    """

    def __init__(self, annex: Annex, gradients: Mapping[Variable, Variable], ranks: Ranks) -> None:
        self._ranks = ranks
        self.outgoing: list[Variable] = []
        self.incoming: list[Variable] = []
        self.gradients: dict[Variable, Variable] = {}
        dtype = accumulator(promote(*(parameter.dtype for parameter in gradients)))
        for number, parameters in enumerate(_buckets(list(gradients))):
            flat = [ops.reshape(cast(gradients[x], dtype), (x.size,)) for x in parameters]
            self.outgoing.append(ops.concat(flat))
            bucket = annex.scratch(f"exchange/{number}", self.outgoing[-1].shape, dtype)
            self.incoming.append(bucket)
            start = 0
            for parameter in parameters:
                (end,) = static((start + parameter.size,))
                self.gradients[parameter] = ops.reshape(bucket[start:end], parameter.shape)
                start = end
        self.rows = annex.scratch("exchange/rows", (), int32)
        self.incoming.append(self.rows)

    def average(self, buckets: Sequence[Array], rows: int) -> None:
        """Fill the incoming states, weighting each rank's buckets by its rows."""
        total = self._ranks.count(rows)
        for state, bucket in zip(self.incoming, buckets, strict=False):
            with np.errstate(all="ignore"):  # the loss scale deals with overflowed gradients
                state.value = self._ranks.sum(bucket * (rows / total))
        self.rows.value = np.asarray(total)


def _buckets(parameters: Sequence[Variable]) -> list[list[Variable]]:
    buckets: list[list[Variable]] = []
    room = -1
    for parameter in parameters:
        (size,) = static((parameter.size,))
        if size > room:
            buckets.append([])
            room = _BUCKET_ELEMENTS
        buckets[-1].append(parameter)
        room -= size
    return buckets
