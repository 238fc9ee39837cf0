import math

import numpy as np
import pytest

import sdgraph as sd

COUNT = 40_000


def words(*pairs):
    return np.array(pairs, "<u4").view("<i8").ravel()


@pytest.mark.kernels
def test_threefry_gives_the_known_answers_of_random123(g, any_device):
    full = (0xFFFFFFFF, 0xFFFFFFFF)
    feeds = {
        "key": words((0, 0), full, (0x13198A2E, 0x03707344)),
        "counter": words((0, 0), full, (0x243F6A88, 0x85A308D3)),
    }
    bits = g.apply("threefry", *(g.placeholder(name, (3,), "int64") for name in feeds))
    expected = words((0x6B200159, 0x99BA4EFE), (0x1CB996FC, 0xBB002BE7), (0xC4923A9C, 0x483DF7A0))
    np.testing.assert_array_equal(sd.run(bits, feeds, device=any_device), expected)


@pytest.mark.kernels
def test_every_device_draws_the_same(device):
    def draw(device):
        g = sd.Graph(seed=2**64 - 3)
        x = g.placeholder("x", ("rows", 7))
        outputs = [
            sd.random.normal(x.shape),
            sd.random.uniform(x.shape),
            sd.random.uniform(x.shape, dtype="float16"),
            sd.random.randint(x.shape, -(2**63), 2**63 - 1, dtype="int64"),
            sd.nn.dropout(x, 0.5),
        ]
        executor = sd.Executor(outputs, device=device, training=True)
        return executor.run({x: np.ones((300, 7))}, repeat=3)

    (normal, *exact), (expected_normal, *expected) = draw(device), draw("numpy")
    np.testing.assert_allclose(normal, expected_normal, atol=1e-5)
    for result, wanted in zip(exact, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("function", "parameters", "cumulative"),
    [
        (sd.random.uniform, (-1, 3), lambda x: (x + 1) / 4),
        (sd.random.normal, (1, 2), lambda x: (1 + math.erf((x - 1) / 8**0.5)) / 2),
        (sd.random.exponential, (3,), lambda x: 1 - math.exp(-x / 3)),
        (sd.random.gumbel, (), lambda x: math.exp(-math.exp(-x))),
    ],
)
def test_a_distribution_passes_kolmogorov_smirnov(g, function, parameters, cumulative, dtype):
    x = sd.run(function(COUNT, *parameters, dtype=dtype, graph=g), device="numpy")
    assert x.dtype == dtype
    shares = np.array([cumulative(value) for value in np.sort(x).tolist()])
    assert np.abs(shares - np.arange(COUNT) / COUNT).max() < 2 / COUNT**0.5


def test_discrete_draws_have_their_frequencies(g):
    logits = np.tile(np.float32([[0], [np.log(3)], [-np.inf], [0]]), COUNT)
    draws = [
        (sd.random.bernoulli(COUNT, 0.2, graph=g), [0.8, 0.2]),
        (sd.random.randint(COUNT, -1, 2, graph=g) + 1, [1 / 3] * 3),
        (sd.random.randint(COUNT, 256, dtype="uint8", graph=g), [1 / 256] * 256),
        (sd.random.categorical(g.constant(logits), axis=0), [0.2, 0.6, 0, 0.2]),
    ]
    for x, expected in draws:
        errors = np.abs(np.bincount(sd.run(x, device="numpy")) / COUNT - expected)
        assert (errors <= 4.5 * np.sqrt(np.array(expected) / COUNT)).all()


def test_every_permutation_is_as_likely(g):
    executor = sd.Executor(sd.random.permutation(3, graph=g), device="numpy")
    orders, counts = np.unique([executor.run() for _ in range(600)], axis=0, return_counts=True)
    np.testing.assert_array_equal(np.sort(orders), [[0, 1, 2]] * 6)
    assert np.abs(counts - 100).max() < 35


def test_each_part_of_the_key_gives_independent_numbers():
    def draw(seed=0, node=0, counter=0, rank=0):
        g = sd.Graph(seed)
        nodes = [sd.random.uniform(COUNT, graph=g) for _ in range(2)]
        g["random/counter"].value = counter
        sd.random.set_rank(g, rank)
        return sd.run(nodes, device="numpy")[node]

    base = draw()
    np.testing.assert_array_equal(base, draw())
    others = [draw(seed=1), draw(node=1), draw(counter=1), draw(counter=2**32), draw(rank=1)]
    correlations = np.corrcoef([base, np.roll(base, 1), *others]) - np.eye(7)
    assert np.abs(correlations).max() < 4 / COUNT**0.5


@pytest.mark.kernels
def test_each_step_of_a_loop_has_its_own_mask_which_its_gradient_sees(g, any_device):
    x = g.placeholder("x", (3, 64))
    _, y = sd.scan(lambda carry, row: (carry, sd.nn.dropout(row)), 0, x)
    outputs = [y, sd.grad(sd.sum(y), x)]
    y, gradient = sd.run(outputs, {x: np.ones((3, 64))}, device=any_device, training=True)
    assert len(np.unique(y, axis=0)) == 3
    np.testing.assert_array_equal(gradient, y)
    assert g["random/counter"].value == 1


def test_a_loaded_graph_goes_on_with_the_same_numbers(g, tmp_path):
    with g.scope("block"):
        sd.run(sd.random.normal(5, graph=g).rename("x"), device="numpy")
    sd.save(g, tmp_path / "model.sdg")
    graphs = g, sd.load(tmp_path / "model.sdg")
    pairs = [[graph["block/x"], sd.random.normal(5, graph=graph)] for graph in graphs]
    for _ in range(2):
        np.testing.assert_array_equal(*(sd.run(pair, device="numpy") for pair in pairs))
    assert graphs[1]["random/counter"].value == 3


def test_the_parameters_get_gradients(g):
    mean, std = g.parameter("mean", value=[1.0, 2.0]), g.parameter("std", value=3.0)
    x = sd.random.normal((4, 2), mean, std)
    x, by_mean, by_std = sd.run([x, *sd.grad(sd.sum(x), [mean, std])], device="numpy")
    np.testing.assert_array_equal(by_mean, [4, 4])
    assert by_std == pytest.approx(np.sum(x - [1, 2]) / 3, abs=1e-5)


def test_fed_bounds_that_are_out_of_order_fail_the_run(g):
    high = g.placeholder("high", (), "int32")
    x = sd.random.randint(50, 3, high)
    assert set(sd.run(x, {high: 5}, device="numpy")) == {3, 4}
    with pytest.raises(sd.Error, match="low must be below high"):
        sd.run(x, {high: 3}, device="numpy")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g: sd.random.uniform(3), sd.GraphError, "graph="),
        (lambda g: sd.random.uniform(3, 2, 1, graph=g), sd.ConfigError, "got 2 and 1"),
        (lambda g: sd.random.uniform(3, dtype="int32", graph=g), sd.DTypeError, "int32"),
        (lambda g: sd.random.normal(3, np.ones(2), graph=g), sd.ShapeError, "broadcast"),
        (lambda g: sd.random.normal(3, std=-1, graph=g), sd.ConfigError, "std"),
        (lambda g: sd.random.normal(-3, graph=g), sd.ShapeError, "negative"),
        (lambda g: sd.random.bernoulli(3, 1.5, graph=g), sd.ConfigError, "p must"),
        (lambda g: sd.random.randint(3, 0, graph=g), sd.ConfigError, "got 0 and 0"),
        (lambda g: sd.random.randint(3, 257, dtype="uint8", graph=g), sd.ConfigError, "uint8"),
        (lambda g: sd.random.randint(3, 2.5, graph=g), sd.DTypeError, "bound"),
        (lambda g: sd.random.set_rank(g, -1), sd.ConfigError, "rank"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(g, call, error, message):
    with pytest.raises(error, match=message):
        call(g)
    assert (g.nodes, g.leaves, g.updates) == ([], [], [])
