"""However the data is cut, a loss that skips or weighs rows is the one of all the data at once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sdgraph as sd
from tests.train.networks import make_data, make_trainer, rows_of, tanh_network, weights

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


@pytest.mark.parametrize("device", ["numpy", "wgpu"])
@pytest.mark.parametrize("labels", [[0, 2, -100, -100], [-100, -100, 0, 2]], ids=str)
def test_an_accumulated_batch_that_is_all_padding_counts_for_nothing(labels, device):
    data = {"x": DATA["x"][:4], "y": np.array(labels)}
    whole = make_trainer(sd.optim.SGD(1))
    pieces = make_trainer(sd.optim.SGD(1), accumulate=2, device=device)
    history = pieces.fit(data, batch_size=2, shuffle=False)
    assert history["loss"] == [pytest.approx(whole.step(data))]
    assert_allclose(weights(pieces), weights(whole), atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"device": "wgpu"}, {"accumulate": 2}, {"clip_norm": 0.1}, {"precision": "float16"}],
    ids=str,
)
def test_an_update_that_is_all_padding_moves_neither_momentum_nor_schedule(settings, tmp_path):
    optimizer = sd.optim.AdamW(sd.schedules.Exponential(0.1, 0.5), weight_decay=0.5)
    padded, plain = (make_trainer(optimizer, **settings) for _ in range(2))
    good, padding = [rows_of(DATA, 10, 20)] * 2, [rows_of(DATA, 0, 8)] * 2
    assert padded.fit([*padding, *good, *padding]) == plain.fit(good)
    assert np.isnan(padded.step(padding[0]))
    assert padded.step(padding[0], {"norm": padded.gradient_norm})["norm"] == 0
    padded.save(tmp_path / "state.sdg")
    padded = sd.Trainer.load(tmp_path / "state.sdg", device=plain.device)
    assert padded.fit(good) == plain.fit(good)
    assert weights(padded).tobytes() == weights(plain).tobytes()


def test_something_over_a_weight_of_zero_is_still_refused():
    g = tanh_network()
    loss = sd.sum(g["logits"] ** 2) / sd.sum(g["y"] >= 0)
    with pytest.raises(FloatingPointError, match="loss is NaN or infinite"):
        sd.Trainer(loss, sd.optim.SGD(), device="numpy").step(rows_of(DATA, 0, 8))
