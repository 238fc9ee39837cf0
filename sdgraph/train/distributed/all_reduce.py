"""Averages gradients over ranks. They travel in a few flat buckets, one all-reduce for each."""

import itertools
from collections.abc import Mapping, Sequence

from sdgraph import ops
from sdgraph.base.dtypes import Array, accumulator, promote
from sdgraph.base.shapes import static
from sdgraph.graph.operands import cast
from sdgraph.graph.variable import Variable
from sdgraph.train.distributed.ranks import Ranks
from sdgraph.train.step.updates import weighted

#: Large enough that latency is no matter, and small enough for any device to bind.
_BUCKET_ELEMENTS = 1 << 22


class GradientAllReduce:
    """Averages gradients over ranks, between the run that computes them and the run that updates.

    Attributes:
        outgoing: the buckets of this rank's weighted gradients and its weight, for the first run.
        incoming: the states that hand the second run the buckets' sums.
        gradients: the weighted averages, which are NaN if the weight is 0.
        weight: what all ranks' shares count for together.
    """

    def __init__(
        self, gradients: Mapping[Variable, Variable], weight: Variable, ranks: Ranks
    ) -> None:
        self._ranks = ranks
        self.outgoing: list[Variable] = []
        self.incoming: list[Variable] = []
        dtype = accumulator(promote(*(parameter.dtype for parameter in gradients)))
        weight = cast(weight, dtype)
        terms = [weighted(cast(x, dtype), weight) for x in gradients.values()]
        *sums, self.weight = (
            total for bucket in _buckets([*terms, weight]) for total in self._add_bucket(bucket)
        )
        share = 1 / self.weight
        self.gradients = {x: total * share for x, total in zip(gradients, sums, strict=True)}

    def _add_bucket(self, terms: Sequence[Variable]) -> list[Variable]:
        """Add a bucket of the terms, and return their sums as views of its state."""
        bucket = ops.concat([ops.reshape(term, (term.size,)) for term in terms])
        state = bucket.graph.state(f"exchange/{len(self.incoming)}", bucket.shape, bucket.dtype)
        self.outgoing.append(bucket)
        self.incoming.append(state)
        sums = ops.split(state, list(itertools.accumulate(term.size for term in terms[:-1])))
        return [ops.reshape(total, term.shape) for total, term in zip(sums, terms, strict=True)]

    def reduce_buckets(self, buckets: Sequence[Array]) -> None:
        """All-reduce the values of the `outgoing` buckets into the `incoming` states."""
        for state, bucket in zip(self.incoming, buckets, strict=True):
            state.value = self._ranks.sum(bucket)


def _buckets(terms: Sequence[Variable]) -> list[list[Variable]]:
    buckets: list[list[Variable]] = []
    room = -1
    for term in terms:
        (size,) = static((term.size,))
        if size > room:
            buckets.append([])
            room = _BUCKET_ELEMENTS
        buckets[-1].append(term)
        room -= size
    return buckets
