"""What the array functions refuse, and when."""

import numpy as np
import pytest

import sdgraph as sd

#: Each call is given a float matrix `x` of shape (2, 3), and an int32 vector `i` of length 3.
AT_ONCE = {
    sd.ShapeError: [
        (lambda x, i: sd.sum(x, axis=2), "axis 2"),
        (lambda x, i: sd.max(x[:0], axis=0), "empty"),
        (lambda x, i: sd.argmin(x[:0]), "empty"),
        (lambda x, i: x[2], "out of range"),
        (lambda x, i: x[:, [0, -4]], "-4 is out of range"),
        (lambda x, i: x[0, 0, 0], "2 axes at most"),
        (lambda x, i: x[..., 0, ...], "one ellipsis"),
        (lambda x, i: x[1.0], "an index must be"),
        (lambda x, i: x[True], "an index must be"),
        (lambda x, i: x[::0], "step"),
        (lambda x, i: x.at[0][1].set(9), "one key"),
        (lambda x, i: x[[True, False, True]], "mask"),
        (lambda x, i: x[[0, 1], i], "broadcast"),
        (lambda x, i: x.at[0].set(x), "broadcast"),
        (lambda x, i: sd.take(x, [6]), "6 is out of range"),
        (lambda x, i: sd.take_along_axis(x, i), "2 axes"),
        (lambda x, i: sd.scatter_add(x, i[None], x[:1]), "put_along_axis"),
        (lambda x, i: sd.segment_sum(x, i, 4), "segment ids"),
        (lambda x, i: sd.stack([x, x[:1]]), "like the first"),
        (lambda x, i: sd.concat([]), "not empty"),
        (lambda x, i: sd.split(x, 2, axis=1), "array_split"),
        (lambda x, i: sd.split(x, 0), "at least 1"),
        (lambda x, i: sd.roll(x, (1, 2, 3), (0, 1)), "one shift"),
        (lambda x, i: sd.repeat(x, [1, 2], axis=1), "counts"),
        (lambda x, i: sd.roll(x, i[None], 0), "a shift"),
        (lambda x, i: sd.diag(x[None]), "a vector or a matrix"),
        (lambda x, i: sd.cross(x, x, axis=0), "vectors"),
        (lambda x, i: sd.median(x[:0], 0), "median"),
        (lambda x, i: sd.repeat(x, -1), "count"),
        (lambda x, i: sd.tile(x, -1), "negative"),
        (lambda x, i: sd.diff(x, n=-1), "at least 0"),
        (lambda x, i: sd.pad(x, -1), "negative"),
        (lambda x, i: sd.pad(x, (1, 2, 3)), "2 pairs"),
        (lambda x, i: sd.pad(x[:0], 1, "wrap"), "empty axis"),
        (lambda x, i: sd.tril(i), "2 axes"),
        (lambda x, i: sd.arange(i[0]), "symbolic dims"),
        (lambda x, i: sd.arange(0, 1, 0, graph=x.graph), "step"),
        (lambda x, i: sd.einsum("ij,ij", x, x.T), "same letters"),
        (lambda x, i: sd.einsum("ii", x[:1]), "same letters"),
        (lambda x, i: sd.einsum("ii", x[:, :1]), "same letters"),
        (lambda x, i: sd.einsum("i", x), "2 axes"),
        (lambda x, i: sd.einsum("ij->k", x), "output"),
        (lambda x, i: sd.einsum("...j->j", x), "axes"),
        (lambda x, i: sd.einsum("ij,j", x), "a term for each"),
        (lambda x, i: sd.tensordot(x, x.T), "summed axes"),
        (lambda x, i: sd.vecdot(x, x[:, :1]), "x2 must have shape"),
        (lambda x, i: sd.cumulative_sum(x), "needs axis"),
        (lambda x, i: sd.top_k(x, 4), "at least k"),
        (lambda x, i: sd.top_k(x, -1), "negative"),
        (lambda x, i: sd.searchsorted(x, i), "sorted array"),
    ],
    sd.DTypeError: [
        (lambda x, i: x & x, "float32"),
        (lambda x, i: i << 1.0, "float32"),
        (lambda x, i: -(x > 0), "bool"),
        (lambda x, i: i**-1, "make one a float"),
        (lambda x, i: sd.where(i, x, x), "condition"),
        (lambda x, i: x[x[0]], "indices"),
        (lambda x, i: x[[0.5]], "indices"),
        (lambda x, i: sd.one_hot(x, 3), "indices"),
        (lambda x, i: i.at[0].set(0.5), "astype"),
        (lambda x, i: i.at[:].add(x[0]), "astype"),
        (lambda x, i: sd.pad(i, 1, constant_values=np.inf), "astype"),
        (lambda x, i: sd.arange(300, dtype="uint8", graph=x.graph), "loss"),
        (lambda x, i: i.astype("uint8") > 300, "the number 300 cannot become uint8"),
        (lambda x, i: sd.roll(x, x[0, 0]), "a shift"),
        (lambda x, i: sd.finfo(i), "int32"),
    ],
    sd.ConfigError: [
        (lambda x, i: sd.pad(x, 1, "mirror"), "reflect"),
        (lambda x, i: sd.pad(x, 1, "edge", constant_values=1), "constant mode"),
        (lambda x, i: sd.put_along_axis(i, i, i, mode="mean"), "'add'"),
        (lambda x, i: sd.searchsorted(i, i, "middle"), "'left'"),
        (lambda x, i: sd.einsum("i1", x), "letters"),
        (lambda x, i: sd.var(x, correction=1, ddof=1), "only one"),
        (lambda x, i: sd.vector_norm(x, ord="fro"), "number"),
        (lambda x, i: sd.meshgrid(i, indexing="yx"), "'ij'"),
    ],
    sd.UnsupportedError: [
        (lambda x, i: sd.nonzero(x), r"sd\.where"),
        (lambda x, i: sd.unique_values(x), r"sd\.sort"),
        (lambda x, i: sd.unique_all(x), r"sd\.sort"),
        (lambda x, i: sd.unique_counts(i), r"sd\.segment_sum"),
        (lambda x, i: sd.unique_inverse(i), r"sd\.searchsorted"),
        (lambda x, i: sd.repeat(i, i), r"sd\.take"),
        (lambda x, i: x[i[0] :], r"sd\.arange"),
    ],
}


@pytest.mark.parametrize(
    ("error", "call", "message"), [(kind, *row) for kind, rows in AT_ONCE.items() for row in rows]
)
def test_a_bad_call_raises_when_it_is_made(g, error, call, message):
    with pytest.raises(error, match=message):
        call(g.placeholder("x", (2, 3)), g.placeholder("i", (3,), "int32"))


def test_a_refused_call_adds_nothing(g):
    x = g.placeholder("x", (2, 3))
    for call in (lambda: x.at[[0], 1:].set(x), lambda: sd.einsum("ij,jk,kl", x, x, x)):
        with pytest.raises(sd.ShapeError):
            call()
    assert not g.nodes


TWO_WEIGHTS = sd.nn.AttentionConfig(1, 2, 1, 1, q_proj_size=1)


def transposed_by_mistake(x):
    return sd.custom_gradient(lambda x: x, lambda inputs, outputs, gs: [gs[0].T], x)


@pytest.mark.parametrize(
    ("call", "first", "second"),
    [
        (lambda x, y: sd.einsum("ij,ij", x, y), (2, 3), (3, 2)),
        (lambda x, y: sd.tensordot(x, y), (2, 3), (3, 2)),
        (lambda x, y: sd.vecdot(x, y), (2, 3), (2, 1)),
        (lambda x, y: sd.stack([x, y]), (2, 3), (1, 3)),
        (lambda x, y: sd.split(x, 2)[0], (3, 1), (1, 1)),
        (lambda x, y: sd.pad(x, 1, "edge"), (0, 1), (1, 1)),
        (lambda x, y: sd.segment_sum(x, y.astype("int32"), 1), (2, 3), (3, 2)),
        (lambda x, y: x.at[y > 0].set(1), (2, 3), (1, 3)),
        (lambda x, y: x[-3], (2, 3), (1, 1)),
        (lambda x, y: sd.cond(sd.sum(x) > 0, lambda: x, lambda: y), (2, 3), (3, 2)),
        (lambda x, y: sd.scan(lambda c, _: (y, None), x, None, length=1)[0], (2, 3), (3, 2)),
        (lambda x, y: sd.grad(2 * x, x, cotangent=y), (2, 3), (3, 2)),
        (lambda x, y: sd.jvp(2 * x, x, y), (2, 3), (3, 2)),
        (lambda x, y: sd.grad(sd.sum(transposed_by_mistake(x)), x), (2, 3), (1, 1)),
        (lambda x, y: sd.nn.layer_norm(x, y, axis=(0, 1)), (2, 3), (3, 2)),
        (lambda x, y: sd.nn.linear(x, y, [1.0]), (2, 3), (3, 2)),
        (lambda x, y: sd.layers.gru(x.reshape(-1, 1, 1), 3, state=y)[1], (2, 1), (3, 2)),
        (lambda x, y: TWO_WEIGHTS.split_weights(sd.ravel(x))["wq"], (1, 3), (1, 1)),
    ],
)
def test_symbolic_sizes_are_held_against_the_feeds(g, call, first, second):
    x, y = g.placeholder("x", (None, None)), g.placeholder("y", (None, None))
    result = call(x, y)
    with pytest.raises(sd.FeedError):
        sd.run(result, {x: np.zeros(first), y: np.zeros(second)}, device="numpy")


@pytest.mark.parametrize(
    "choose", [sd.where, lambda test, a, b: sd.cond(test, lambda: a, lambda: b)]
)
def test_a_choice_by_a_symbolic_size_follows_the_feed(g, choose):
    x = g.placeholder("x", ("n",))
    with pytest.warns(UserWarning, match="differ in Python"):
        is_single = x.shape[0] == 1
    with pytest.raises(sd.GraphError, match=r"sd\.equal"):
        choose(is_single, -x, x)
    y = choose(sd.equal(x.shape[0], 1), -x, x)
    found = [sd.run(y, {x: np.ones(n)}, device="numpy").tolist() for n in (1, 2)]
    assert found == [[-1], [1, 1]]
