"""Indexing and `x.at`, against NumPy on generated keys."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import sdgraph as sd
from tests.ops.record import assert_close

BOUNDS = st.none() | st.integers(-6, 6)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 1, 2, 3, -1, -2]))
UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}


@st.composite
def shapes_and_keys(draw):
    shape, key = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)), []
    for size in shape:
        positions = st.integers(-size, size - 1) if size else None
        lookups = size and arrays("int32", st.sampled_from([(3,), (2, 1)]), elements=positions)
        key.append(draw(SLICES | positions | lookups if size else SLICES))
    start = draw(st.integers(0, len(key)))
    stop = draw(st.integers(start, len(key)))
    key = draw(st.sampled_from([key, key[:stop], [*key[:start], ..., *key[stop:]]]))
    for _ in range(draw(st.integers(0, 2))):
        key.insert(draw(st.integers(0, len(key))), None)
    return shape, tuple(key)


def declare(data, key, symbolic):
    """A placeholder, the key with its arrays fed too if `symbolic`, and the feeds."""
    g, feeds = sd.Graph(), {}

    def fed(array):
        x = g.placeholder(f"x{len(feeds)}", array.shape, array.dtype)
        feeds[x] = array
        return x

    x = g.placeholder("x", (None,) * data.ndim if symbolic else data.shape, data.dtype)
    key = tuple(fed(item) if symbolic and isinstance(item, np.ndarray) else item for item in key)
    return x, key, feeds | {x: data}


def written(data, key, values, mode):
    """The same, one element at a time, in order."""
    result, addresses = data.flatten(), np.arange(data.size).reshape(data.shape)[key]
    for address, value in np.broadcast(addresses, values):
        result[address] = value if mode == "set" else UFUNCS[mode](result[address], value)
    return result.reshape(data.shape)


@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(shapes_and_keys(), st.booleans(), st.sampled_from(["set", *UFUNCS]))
def test_any_key_reads_and_writes_as_in_numpy(shape_and_key, symbolic, mode):
    (shape, key), rng = shape_and_key, np.random.default_rng(0)
    data = np.asarray(rng.integers(0, 99, shape, "int32"))
    values = np.asarray(rng.integers(0, 99, data[key].shape, "int32"))
    x, fed_key, feeds = declare(data, key, symbolic)
    new = x.graph.placeholder("new", (None,) * values.ndim, "int32")
    outputs = [x[fed_key], getattr(x.at[fed_key], mode)(new)]
    read, changed = sd.run(outputs, feeds | {new: values}, device="numpy")
    assert_close(read, data[key])
    assert_close(changed, written(data, key, values, mode))


@pytest.mark.kernels
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        np.s_[::-2, None, -1, 1:9:3],
        np.s_[np.int32([[1], [-3]]), 1:, np.int32([7, 0, 7])],
        np.s_[1:, np.int64([2, 2, -4]), ...],
    ],
)
def test_keys_and_their_gradients_in_wgsl(rng, key, symbolic):
    data, weights = rng.random((2, 3, 4, 8), "float32")
    x, fed_key, feeds = declare(data, key, symbolic)
    changed = x.at[fed_key].set(2 * x[fed_key])
    outputs = [x[fed_key], changed, sd.grad(changed, x, cotangent=weights)]
    factors = written(np.ones_like(data), key, 2, "set")
    expected = [data[key], data * factors, weights * factors]
    for result, wanted in zip(sd.run(outputs, feeds), expected, strict=True):
        assert_close(result, wanted)


def test_a_mask_that_is_known_selects(g, rng):
    data = rng.random((3, 4, 2), "float32")
    x, mask = g.constant(data), data[..., 0] > 0.5
    for key in [mask, (..., [True, False]), (mask, 1), (0, mask[0]), []]:
        assert_close(sd.run(x[key], device="numpy"), data[key])


def test_a_known_mask_is_held_against_a_symbolic_axis(g):
    x, data, mask = g.placeholder("x", ("n",)), np.float32([1, 2, 3]), [True, False, True]
    outputs = [x[mask], x.at[mask].set(0), sd.grad(sd.sum(x[mask]), x)]
    found = sd.run(outputs, {x: data}, device="numpy")
    assert [each.tolist() for each in found] == [[1, 3], [0, 2, 0], [1, 0, 1]]
    with pytest.raises(sd.FeedError, match="mask"):
        sd.run(x[mask], {x: np.ones(4)}, device="numpy")


def test_a_list_of_variables_stands_for_an_array(g):
    x, k = g.placeholder("x", ("n",)), g.placeholder("k", (), "int32")
    outputs = [x[[k, 0, x.shape[0] - 1]], sd.concat([[x[k], 0.5], x])]
    found = sd.run(outputs, {x: [4, 5, 6], k: 1}, device="numpy")
    assert [each.tolist() for each in found] == [[5, 4, 6], [5, 0.5, 4, 5, 6]]


def test_a_fed_mask_can_be_written_through_but_not_read(g):
    x, data = g.placeholder("x", ("n", 2)), np.float32([[1, -2], [-3, 4]])
    outputs = [x.at[x < 0].set(0), x.at[x[:, 0] < 0].add([10, 20])]
    results = sd.run(outputs, {x: data}, device="numpy")
    assert [result.tolist() for result in results] == [[[1, 0], [0, 4]], [[1, -2], [7, 24]]]
    for attempt in (lambda: x[x < 0], lambda: x.at[x < 0].set([1, 2])):
        with pytest.raises(sd.UnsupportedError, match=r"sd\.where"):
            attempt()


def test_a_symbolic_dim_indexes_and_slices(g):
    x, y = g.placeholder("x", ("n",), "int32"), g.placeholder("y", ("m",))
    (m,), data = y.shape, np.arange(5)
    for size in (0, 2, 5):
        feeds = {x: data, y: np.zeros(size)}
        results = sd.run([x[-m], x[:m], x[-m:], x[m - 3]], feeds, device="numpy")
        expected = [data[-size], data[:size], data[-size:], data[size - 3]]
        assert [result.tolist() for result in results] == [each.tolist() for each in expected]
    with pytest.raises(sd.FeedError):
        sd.run(x[m], feeds, device="numpy")


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["numpy", "wgpu"])
@pytest.mark.parametrize(
    ("name", "function", "good", "bad"),
    [
        ("take", sd.take, [-3, 2], [3, -4, 2**32, -(2**63)]),
        ("indexing", lambda x, i: x.at[i].add(1), [-3], [3]),
        ("one_hot", lambda x, i: sd.one_hot(i, 3), [0, 2], [-1, 3]),
    ],
)
def test_a_fed_index_out_of_range_fails_the_run(g, spec, name, function, good, bad):
    table, index = g.parameter("table", value=[1.0, 2, 3]), g.placeholder("index", (), "int64")
    step = sd.Executor(function(table, index), updates={table: table + 1}, device=spec)
    for value in bad:
        with pytest.raises(IndexError, match=name) as caught:
            step.run({index: value})
        assert isinstance(caught.value, sd.FeedError)
    for value in good:
        step.run({index: value})
    assert table.value[0] == 1 + len(good)
