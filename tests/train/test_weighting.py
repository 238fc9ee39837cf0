"""However the data is cut, a loss that skips or weighs rows is the one of all the data at once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sdgraph as sd
from tests.train.networks import make_data, rows_of, tanh_network, weights

DATA = make_data()
DATA["y"][[*range(8), 9, 30, 31]] = -100


def each(g):
    return sd.losses.cross_entropy(g["logits"], g["y"], reduction="none")


LOSSES = {
    "padding": lambda g: g["loss"],
    "class weights": lambda g: sd.losses.cross_entropy(g["logits"], g["y"], [1.0, 5.0, 0.25]),
    "with a penalty": lambda g: g["loss"] / 2 + 0.1 * sd.sum(g["head/weight"] ** 2),
    "a mask": lambda g: sd.sum(each(g)) / sd.sum(g["y"] >= 0),
    "a scaled sum": lambda g: -0.5 * sd.sum(-each(g)) / sd.sum(g["y"] >= 0),
    "two sums": lambda g: (sd.sum(each(g)) + sd.sum(each(g) ** 2)) / (2 * sd.sum(g["y"] >= 0)),
    "an epsilon": lambda g: sd.sum(each(g)) / (sd.sum(g["y"] >= 0) + 1e-8),
    "a floor": lambda g: sd.sum(each(g)) / sd.maximum(sd.sum(g["y"] >= 0), 1e-8),
    "a clip": lambda g: sd.sum(each(g)) / sd.clip(sd.sum(g["y"] >= 0), 1e-8),
    "a weighted mean": lambda g: sd.metrics.mean(each(g), (g["y"] >= 0) * abs(g["x"][:, 0])),
}


@pytest.mark.parametrize("name", LOSSES)
def test_evaluation_does_not_depend_on_the_batch_size(name):
    loss = LOSSES[name](tanh_network())
    trainer = sd.Trainer(loss, sd.optim.SGD(), device="numpy")
    whole = float(sd.run(loss, DATA, device="numpy"))
    found = trainer.evaluate(DATA, {"twice": 2 * loss}, batch_size=7)  # the first is all padding
    assert found == pytest.approx({"loss": whole, "twice": 2 * whole})


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "numpy") for name in LOSSES), ("class weights", "wgpu")]
)
def test_accumulated_batches_equal_one_large_batch(name, device):
    whole, pieces = (
        sd.Trainer(LOSSES[name](tanh_network()), sd.optim.SGD(1), device=device, accumulate=n)
        for n in (1, 2)
    )
    history = pieces.fit([rows_of(DATA, 0, 11), rows_of(DATA, 11, 40)])
    assert history["loss"] == [pytest.approx(whole.step(DATA))]
    assert_allclose(weights(pieces), weights(whole), atol=1e-6)


def test_a_quotient_that_is_no_mean_counts_for_its_rows():
    g = tanh_network()
    trainer = sd.Trainer(
        sd.sum(g["x"] ** 2) / sd.sum(g["logits"] ** 2), sd.optim.SGD(), device="numpy"
    )
    batches = [rows_of(DATA, 0, 10), rows_of(DATA, 10, 40)]
    losses = [sd.run(trainer.loss, feeds, device="numpy") for feeds in batches]
    assert trainer.evaluate(batches)["loss"] == pytest.approx(np.average(losses, weights=[1, 3]))
