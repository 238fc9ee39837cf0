import csv
from contextlib import ExitStack
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sdgraph as sd
from sdgraph.listeners import Checkpoint, CSVLogger, EarlyStopping, TensorBoard
from tests.serialization.systems import open_elsewhere
from tests.train.networks import At, make_data, make_trainer, weights

DATA = make_data()


class Scripted:
    """Data whose feed for "score" takes the next of some values in each epoch."""

    def __init__(self, scores):
        self.scores = iter(scores)

    def __iter__(self):
        yield {**DATA, "score": next(self.scores)}


def fit_scripted(trainer, scores, *listeners):
    g = trainer.graph
    metrics = {"score": g["score"] if "score" in g else g.placeholder("score", ())}
    return trainer.fit(Scripted(scores), epochs=len(scores), metrics=metrics, listeners=listeners)


def test_early_stopping_waits_and_restores_the_best_epoch():
    trainer, best = make_trainer(noisy=True), make_trainer(noisy=True)
    stopping = EarlyStopping("score", 2, min_delta=0.5, mode="max", restore_best=True)
    history = fit_scripted(trainer, [np.nan, 1, 0, 3, 3.25, 2, 9], stopping)
    assert (len(history["score"]), stopping.best_epoch) == (6, 4)
    best.fit([DATA], epochs=4)
    assert_array_equal(weights(trainer), weights(best))


def test_a_monitor_needs_a_direction_and_a_value():
    with pytest.raises(sd.ConfigError, match="mode="):
        EarlyStopping("val_accuracy")
    trainer = make_trainer()
    trainer.fit(DATA, validation=DATA)
    for listener in (EarlyStopping(), Checkpoint("best.sdg", monitor="val_loss")):
        with pytest.raises(sd.ConfigError, match="validation="):
            trainer.fit(DATA, listeners=[listener])
    assert trainer.steps == 2
    with pytest.raises(sd.ConfigError, match="Listener"):
        make_trainer().fit(DATA, listeners=[EarlyStopping])


def test_checkpoints_are_written_by_step_and_by_epoch(tmp_path):
    listener = Checkpoint(tmp_path / "run" / "{epoch}-{steps}.sdg", every=3)
    make_trainer().fit(DATA, epochs=2, batch_size=10, listeners=[listener])
    names = sorted(path.stem for path in (tmp_path / "run").iterdir())
    assert names == ["0-3", "1-4", "1-6", "2-8"]
    assert sd.Trainer.load(tmp_path / "run" / "1-6.sdg").steps == 6


def test_the_best_checkpoint_survives_a_worse_resumed_run(tmp_path):
    def listener():
        return Checkpoint(tmp_path / "best.sdg", monitor="score", mode="min")

    fit_scripted(make_trainer(), [3, 1, 2], listener())
    fit_scripted(sd.Trainer.load(tmp_path / "best.sdg", device="numpy"), [2], listener())
    assert sd.Trainer.load(tmp_path / "best.sdg").history["score"] == [3, 1]


def test_nan_parameters_do_not_replace_a_checkpoint(g, tmp_path):
    x = g.placeholder("x", ())
    optimizer = sd.optim.RMSprop(alpha=0, eps=0)  # it divides a gradient of 0 by 0
    trainer = sd.Trainer(x * g.parameter("w", value=1.0), optimizer, device="numpy")
    with pytest.raises(FloatingPointError, match=r"\['w'\] are NaN"):
        trainer.fit([{x: 1}, {x: 0}], listeners=[Checkpoint(tmp_path / "state.sdg", every=1)])
    assert sd.Trainer.load(tmp_path / "state.sdg").steps == 1


def test_the_csv_file_equals_the_history_after_resuming(tmp_path):
    trainer, log = make_trainer(), CSVLogger(tmp_path / "log.csv")
    saving = At(3, lambda trainer: trainer.save(tmp_path / "state.sdg"))
    trainer.fit(DATA, epochs=3, validation=DATA, listeners=[log, saving])
    resumed = sd.Trainer.load(tmp_path / "state.sdg", device="numpy")
    resumed.fit(DATA, epochs=2, validation=DATA, listeners=[log])
    with (tmp_path / "log.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["epoch"] for row in rows] == ["1", "2", "3"]
    assert [float(row["val_loss"]) for row in rows] == trainer.history["val_loss"]


@pytest.mark.peers
def test_tensorboard_gets_epochs_and_steps(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    history = make_trainer().fit(DATA, epochs=2, listeners=[TensorBoard(tmp_path, every=3)])
    (path,) = tmp_path.iterdir()
    records, found = path.read_bytes(), {}
    while records:  # each is a length, its checksum, an event, and the event's checksum
        end = 12 + int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12:end]), records[end + 4 :]
        found |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert set(found) == {("loss", 1), ("loss", 2), ("step/loss", 3)}
    assert found["loss", 2] == pytest.approx(history["loss"][1])


def test_names_in_a_csv_file_are_never_formulas(tmp_path):
    trainer, names = make_trainer(), ["=1+1", "+a", "-a", "@a", "\ta", "\ra"]
    metrics = dict.fromkeys([*names, 'a-b,"=c'], -trainer.loss)
    trainer.fit(DATA, metrics=metrics, listeners=[CSVLogger(tmp_path / "log.csv")])
    with (tmp_path / "log.csv").open(newline="") as file:
        header, row = csv.reader(file)
    assert header == ["epoch", "loss", *(f"'{name}" for name in names), 'a-b,"=c']
    assert float(row[2]) == -float(row[1])


class Opening(sd.listeners.Listener):
    """Has a file open at the end of the second epoch, as another program might."""

    def __init__(self, opening):
        self.opening, self.stack = opening, ExitStack()

    def on_step_end(self, trainer, values):
        self.stack.close()
        if trainer.epoch == 1:
            self.stack.enter_context(self.opening)


def test_a_log_that_is_open_elsewhere_warns_and_catches_up(tmp_path, monkeypatch):
    path = tmp_path / "log.csv"
    listeners = [CSVLogger(path), Opening(open_elsewhere(path, monkeypatch))]
    with pytest.warns(UserWarning, match=r"log\.csv was not written at step 2") as caught:
        make_trainer().fit([DATA], epochs=3, listeners=listeners)
    assert [each.filename for each in caught] == [__file__]
    assert [line.split(",")[0] for line in path.read_text().split()] == ["epoch", "1", "2", "3"]


def test_a_best_epoch_that_could_not_be_saved_does_not_block_the_next_best(tmp_path, monkeypatch):
    path = tmp_path / "best.sdg"
    best = Checkpoint(path, monitor="score", mode="min")
    with pytest.warns(UserWarning, match=r"best\.sdg was not written at step 2"):
        fit_scripted(make_trainer(), [5, 1, 2, 3], best, Opening(open_elsewhere(path, monkeypatch)))
    assert sd.Trainer.load(path).history["score"] == [5, 1, 2]


def test_a_folder_that_cannot_be_written_still_ends_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("pathlib.Path.touch", Mock(side_effect=PermissionError(13, "denied")))
    for listener in (Checkpoint(tmp_path / "state.sdg"), CSVLogger(tmp_path / "log.csv")):
        with pytest.raises(PermissionError):
            make_trainer().fit(DATA, listeners=[listener])
