import numpy as np
import pytest
from sklearn import metrics as reference

import sdgraph as sd

RNG = np.random.default_rng(0)
#: Sorted labels give every batch other classes. Class 5 is only predicted, and 6 is absent.
LABELS = np.sort(RNG.choice(5, 50, p=[0.4, 0.3, 0.1, 0.1, 0.1]))
SCORES = RNG.normal(size=(50, 7)) + 1.5 * np.eye(7)[LABELS] - 99 * np.eye(7)[6]
CHOSEN = SCORES.argmax(1)


def evaluate(build, scores, labels, device="numpy"):
    """The metrics that `build` gives, over batches of 16, 16, 16 and 2."""
    g = sd.Graph()
    data = {
        g.placeholder(
            name, ("batch", *x.shape[1:]), "float32" if x.dtype.kind == "f" else "int32"
        ): x
        for name, x in (("scores", scores), ("labels", labels))
    }
    trainer = sd.Trainer(sd.mean(g["scores"] * g.parameter("w", ())), sd.optim.SGD(), device=device)
    results = trainer.evaluate(data, build(*data), batch_size=16)
    del results["loss"]
    return results


@pytest.mark.parametrize("device", ["numpy", pytest.param("wgpu", marks=pytest.mark.kernels)])
def test_classification_metrics_are_those_of_the_whole_set(device):
    cases = [
        (name, how)
        for name in ("precision", "recall", "f1")
        for how in ("macro", "micro", "weighted")
    ]

    def build(scores, labels):
        return {
            "accuracy": sd.metrics.accuracy(scores, labels),
            "top 2": sd.metrics.top_k_accuracy(scores, labels, 2),
            "percent": 100 * sd.metrics.f1(scores, labels),
            **{
                f"{name} {how}": getattr(sd.metrics, name)(scores, labels, average=how)
                for name, how in cases
            },
        }

    expected = {
        f"{name} {how}": getattr(reference, f"{name}_score")(
            LABELS, CHOSEN, average=how, zero_division=0
        )
        for name, how in cases
    }
    expected["accuracy"] = reference.accuracy_score(LABELS, CHOSEN)
    expected["top 2"] = reference.top_k_accuracy_score(LABELS, SCORES, k=2, labels=range(7))
    expected["percent"] = 100 * expected["f1 macro"]
    assert evaluate(build, SCORES, LABELS, device) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["accuracy", "precision", "recall", "f1"])
def test_one_score_for_each_label_is_a_yes_or_no(name):
    def build(scores, labels):
        return {name: getattr(sd.metrics, name)(scores, labels, threshold=0.3)}

    expected = getattr(reference, f"{name}_score")(LABELS == 1, SCORES[:, 1] > 0.3)
    assert evaluate(build, SCORES[:, 1], (LABELS == 1) * 1.0) == {name: pytest.approx(expected)}


def test_probabilities_need_no_threshold():
    found = evaluate(
        lambda s, y: {"f1": sd.metrics.f1(sd.nn.sigmoid(s), y)}, SCORES[:, 1], LABELS == 1
    )
    assert found == {"f1": pytest.approx(reference.f1_score(LABELS == 1, SCORES[:, 1] > 0))}


def test_ignored_labels_count_for_nothing():
    def build(scores, labels):
        return {
            "accuracy": sd.metrics.accuracy(scores, labels, ignore_index=-100),
            "top 1": sd.metrics.top_k_accuracy(scores, labels, 1, ignore_index=-100),
            "f1": sd.metrics.f1(scores, labels, ignore_index=-100),
        }

    kept = LABELS != 0  # so the first batch has none
    accuracy = reference.accuracy_score(LABELS[kept], CHOSEN[kept])
    f1 = reference.f1_score(LABELS[kept], CHOSEN[kept], average="macro")
    found = evaluate(build, SCORES, np.where(kept, LABELS, -100))
    assert found == pytest.approx({"accuracy": accuracy, "top 1": accuracy, "f1": f1})


@pytest.mark.parametrize("average", ["micro", "macro", "weighted"])
def test_an_ignored_label_that_is_also_a_class_scores_no_hits(average):
    def build(scores, labels):
        return {"f1": sd.metrics.f1(scores, labels, average=average, ignore_index=0)}

    kept = LABELS != 0
    expected = reference.f1_score(LABELS[kept], CHOSEN[kept], average=average)
    assert evaluate(build, SCORES, LABELS) == {"f1": pytest.approx(expected)}


def test_tied_and_nan_scores_do_not_all_count_as_right():
    def build(scores, labels):
        return {"top 2": sd.metrics.top_k_accuracy(scores, labels, 2)}

    assert evaluate(build, 0 * SCORES, LABELS) == {"top 2": pytest.approx(np.mean(LABELS < 2))}
    assert evaluate(build, np.nan * SCORES, LABELS) == {"top 2": 0}


@pytest.mark.parametrize(
    "name", ["mean_absolute_error", "mean_squared_error", "root_mean_squared_error"]
)
def test_errors_are_those_of_the_whole_set(name):
    found = evaluate(lambda *xs: {name: getattr(sd.metrics, name)(*xs)}, SCORES[:, 0], LABELS * 1.0)
    assert found == {name: pytest.approx(getattr(reference, name)(LABELS, SCORES[:, 0]))}


def test_a_plain_scalar_is_a_mean_over_rows():
    found = evaluate(lambda scores, labels: {"mean": sd.mean(scores)}, SCORES, LABELS)
    assert found == {"mean": pytest.approx(SCORES.mean())}


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda s, y: {"m": sd.metrics.accuracy(s, y + 3)}, IndexError, "label"),
        (lambda s, y: {"m": sd.metrics.accuracy(s[:, 0] > 0, y)}, IndexError, "label"),
        (lambda s, y: {"m": sd.metrics.accuracy(s[:, 0], y > 0)}, IndexError, "threshold=0"),
        (lambda s, y: {"m": sd.metrics.accuracy(s, s)}, sd.ShapeError, "one-hot"),
        (lambda s, y: {"m": sd.metrics.accuracy(s[:, :1], y)}, sd.ShapeError, "one class"),
        (lambda s, y: {"m": sd.metrics.f1(s, y, average="binary")}, sd.ConfigError, "7 classes"),
        (lambda s, y: {"m": sd.metrics.mean_squared_error(s, s[:, :1])}, sd.ShapeError, "targets"),
        (lambda s, y: {"m": s}, sd.ShapeError, "scalar"),
        (lambda s, y: {"m": "accuracy"}, sd.ConfigError, "variable"),
        (lambda s, y: {"loss": sd.mean(s)}, sd.ConfigError, "other than 'loss'"),
        (lambda s, y: [sd.mean(s)], sd.ConfigError, "dict"),
    ],
)
def test_bad_metrics_are_refused(build, error, message):
    with pytest.raises(error, match=message):
        evaluate(build, SCORES, LABELS)
