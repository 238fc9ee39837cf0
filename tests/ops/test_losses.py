"""Losses at extreme inputs, their checks, and the size of a training step."""

import numpy as np
import pytest

import sdgraph as sd

losses, INF, NAN = sd.losses, np.inf, np.nan


def with_gradient(loss, x, target, device="numpy", **settings):
    g, x, target = sd.Graph(), np.float32(x), np.asarray(target)
    logits = g.placeholder("x", x.shape)
    labels = g.placeholder("t", target.shape, "float32" if target.dtype.kind == "f" else "int32")
    y = loss(logits, labels, **settings)
    outputs = sd.run([y, sd.grad(y, logits, cotangent=1)], {"x": x, "t": target}, device=device)
    return [output.tolist() for output in outputs]


@pytest.mark.kernels
def test_cross_entropy_of_extreme_logits(any_device):
    x = [[1000, 0], [-INF, 3], [NAN, INF], [-INF, -INF]]
    result = with_gradient(
        losses.cross_entropy, x, [1, 1, -100, -100], any_device, reduction="none"
    )
    assert result == [[1000, 0, 0, 0], [[1, -1], [0, 0], [0, 0], [0, 0]]]


def test_soft_labels_with_masked_classes():
    result = with_gradient(losses.cross_entropy, [[-INF, 2, 2]], [[0, 0.25, 0.75]])
    assert result == [pytest.approx(np.log(2)), [[0, 0.25, -0.25]]]


@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0.1, "weight": np.ones(2)}])
def test_a_batch_of_ignored_rows_has_no_mean_and_a_zero_gradient(settings):
    loss, gradient = with_gradient(losses.cross_entropy, [[1, 2]], [0], ignore_index=0, **settings)
    assert np.isnan(loss) and gradient == [[0, 0]]


@pytest.mark.kernels
def test_binary_cross_entropy_of_extreme_logits(any_device):
    x, target = [1000, -1000, INF, -INF, 0], [0.0, 1, 1, 0, 1]
    loss = losses.binary_cross_entropy_with_logits
    values, gradient = with_gradient(loss, x, target, any_device, reduction="none")
    assert values == pytest.approx([1000, 1000, 0, 0, np.log(2)])
    assert gradient == pytest.approx([1, -1, 0, 0, -0.5])


def test_binary_cross_entropy_of_certainties_is_finite():
    loss = losses.binary_cross_entropy
    values, gradient = with_gradient(loss, [0, 1, 0, 1], [0.0, 1, 1, 0], reduction="none")
    assert values == [0, 0, 100, 100]
    assert gradient == pytest.approx([0, 0, -1e12, 1e12])


def test_huber_has_a_bounded_gradient():
    result = with_gradient(losses.huber_loss, [INF, -1e30], [0.0, 0], delta=2, reduction="none")
    assert result == [[INF, pytest.approx(2e30)], [2, -2]]


@pytest.mark.kernels
def test_a_label_out_of_range_fails_the_run_and_updates_nothing(g, any_device):
    w = g.parameter("w", value=np.zeros((2, 3)))
    loss = losses.cross_entropy(w, g.placeholder("y", (2,), "int64"))
    step = sd.Executor(loss, updates={w: w - sd.grad(loss, w)}, device=any_device)
    for label in (3, -1, 2**32):
        with pytest.raises(sd.Error, match=r"cross_entropy: a label is outside \[0, 3\)"):
            step.run({"y": [0, label]})
    assert not w.value.any()
    assert step.run({"y": [0, -100]}) == pytest.approx(np.log(3))


def test_other_data_out_of_range_fails_the_run(g):
    x = g.placeholder("x", (2,))
    for loss, message in (
        (losses.binary_cross_entropy(x, np.ones(2)), r"outside \[0, 1\]"),
        (losses.binary_cross_entropy([0.5, 0.5], x), r"outside \[0, 1\]"),
        (losses.cosine_embedding_loss(x, x, 0), "not 1 or -1"),
    ):
        with pytest.raises(sd.Error, match=message):
            sd.run(loss, {x: [0.5, 1.5]}, device="numpy")


@pytest.mark.parametrize("loss", [losses.mse_loss, losses.huber_loss, losses.kl_div])
def test_a_target_is_never_broadcast(g, loss):
    x = g.placeholder("x", ("batch", 1))
    with pytest.raises(sd.ShapeError, match="the target"):
        loss(x, g.placeholder("flat", ("batch",)))
    with pytest.raises(sd.FeedError, match="the target"):
        sd.run(loss(x, np.ones((1, 1))), {x: np.ones((3, 1))}, device="numpy")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: losses.cross_entropy(x, np.ones(2)), sd.DTypeError, "the labels"),
        (lambda x: losses.cross_entropy(x, [[0], [1]]), sd.ShapeError, "the labels"),
        (lambda x: losses.cross_entropy(x, [0, 1], [1.0]), sd.ShapeError, "class weights"),
        (lambda x: losses.cross_entropy(x, x, ignore_index=0), sd.ConfigError, "soft labels"),
        (lambda x: losses.cross_entropy(x, x, label_smoothing=2), sd.ConfigError, "smoothing"),
        (lambda x: losses.mse_loss(x, x, reduction="max"), sd.ConfigError, "reduction"),
        (lambda x: losses.huber_loss(x, x, delta=0), sd.ConfigError, "delta"),
        (lambda x: losses.smooth_l1_loss(x, x, beta=-1), sd.ConfigError, "beta"),
        (lambda x: losses.binary_cross_entropy(x, x, np.ones((4, 1, 1))), sd.ShapeError, "weight"),
    ],
)
def test_a_mistake_raises_and_adds_nothing(g, call, error, message):
    x = g.placeholder("x", (2, 3))
    with pytest.raises(error, match=message):
        call(x)
    assert (g.nodes, g.leaves) == ([], [x])


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_a_classifier_trains_in_few_dispatches(g, smoothing):
    x, y = g.placeholder("x", ("batch", 16)), g.placeholder("y", ("batch",), "int32")
    logits = sd.layers.dense(sd.nn.relu(sd.layers.dense(x, 32)), 4)
    loss = losses.cross_entropy(logits, y, label_smoothing=smoothing)
    pairs = zip(g.parameters, sd.grad(loss, g.parameters), strict=True)
    plan = sd.Executor(loss, updates={w: w - 0.1 * dw for w, dw in pairs}).plan(
        {x: (64, 16), y: (64,)}
    )
    names = [step.name for step in plan.steps if isinstance(step, sd.Dispatch)]
    assert len(names) <= 11
    assert sum("cross_entropy" in name and "matmul" not in name for name in names) <= 4


def test_a_weighted_mean_of_nothing_has_no_gradient(g, any_device):
    x, mask = g.placeholder("x", (3,)), g.placeholder("mask", (3,))
    mean = sd.weighted_mean(x, mask)
    found = sd.run([mean, sd.grad(mean, x)], {x: [1, 2, 3], mask: [0, 0, 0]}, device=any_device)
    assert np.isnan(found[0]) and not found[1].any()
