"""Records for attention, dropout and random arrays.

A record's runs must all give the same values, so the distributions here have no spread and dropout
is off. Their randomness has tests of its own.
"""

import numpy as np

import sdgraph as sd
from tests.ops.nn.attention_oracles import plain_attention, plain_multi_head
from tests.ops.record import Case, Record, bools, floats, ints

PROJECTED = sd.nn.AttentionConfig(2, 3, 5, 2, 4, 4, 3, 6, biases=True)
RAW = sd.nn.AttentionConfig(2, 4, 4, 3, scale=0.7, query_map="one_to_one", layout="TBMV")


def constant(function, oracle, build, *cases):
    return Record(function, oracle, list(cases), build=build)


RECORDS = [
    Record(
        sd.nn.attention,
        plain_attention,
        [
            Case(floats(2, 2, 5, 4), floats(2, 2, 7, 4), floats(2, 2, 7, 3), causal=True),
            Case(floats(2, 4, 3, 5), floats(1, 2, 6, 5), floats(1, 2, 6, 5), floats(4, 1, 6)),
            Case(floats(5, 3), floats(2, 3), floats(2, 4), bools(5, 2), scale=-0.5, dropout=0.5),
        ],
    ),
    Record(
        sd.nn.multi_head_attention,
        plain_multi_head,
        [
            Case(
                floats(2, 4, 3),
                floats(2, 5, 5),
                floats(2, 5, 2),
                floats(PROJECTED.weight_count, low=-0.7, high=0.8),
                config=PROJECTED,
                residuals=floats(2, 4, 6),
                window_lo=np.int32([0, 3, 1, -1]),
                window_hi=np.int32([2, 3, 9, 4]),
                q_lengths=np.int32([4, 3]),
                kv_lengths=np.int32([3, 5]),
            ),
            Case(
                floats(3, 1, 2, 4),
                floats(5, 1, 2, 4),
                floats(5, 1, 2, 3),
                {},
                config=RAW,
                kv_lengths=np.int64([[4, 2**40]]),
                step=np.array(-2, np.int32),
            ),
        ],
    ),
    Record(sd.nn.dropout, lambda x, p: x, [Case(floats(3, 4), 0.3)]),
    constant(
        sd.random.uniform,
        lambda x: np.broadcast_to(x, (2, 3)),
        lambda x: sd.random.uniform((2, *x.shape), x, x),
        Case(floats(3)),
    ),
    constant(
        sd.random.normal,
        lambda x: x,
        lambda x: sd.random.normal(x.shape, x, 0),
        Case(floats(2, 3)),
    ),
    constant(
        sd.random.exponential,
        np.zeros_like,
        lambda x: sd.random.exponential(x.shape, x * 0),
        Case(floats(3)),
    ),
    constant(
        sd.random.gumbel,
        np.isfinite,
        lambda x: sd.isfinite(x + sd.random.gumbel(x.shape, graph=x.graph)),
        Case(floats(3)),
    ),
    constant(
        sd.random.bernoulli,
        lambda p: p,
        lambda p: sd.random.bernoulli(p.shape, p),
        Case(bools(9)),
    ),
    constant(
        sd.random.randint,
        lambda low: low,
        lambda low: sd.random.randint(low.shape, low, low + 1),
        Case(ints(2, 3)),
    ),
    constant(
        sd.random.permutation,
        lambda x: x,
        lambda x: (
            x
            + sd.sort(sd.random.permutation(x.size, graph=x.graph))
            - sd.arange(x.size, graph=x.graph)
        ),
        Case(ints(6)),
    ),
    Record(
        sd.random.categorical,
        np.argmax,
        [Case(np.float32([[0, -np.inf, 90], [-np.inf, -50, -np.inf]]), axis=1)],
    ),
]
