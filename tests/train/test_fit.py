import io
import json
import re
import signal
import sys
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sdgraph as sd
from tests.train.networks import ROOT, At, batches_of, make_data, make_trainer, rows_of, weights

DATA = make_data()


class Recording:
    """An array that can only be indexed, as one in a file, and notes which rows are read."""

    def __init__(self, array):
        self.array, self.shape, self.reads = array, array.shape, []

    def __getitem__(self, index):
        self.reads.append(np.arange(len(self.array))[index].tolist())
        return self.array[index]


def test_fit_learns_and_reports_each_epoch():
    trainer = make_trainer(sd.optim.Adam(0.05))
    metrics = {"accuracy": sd.metrics.accuracy(trainer.graph["logits"], trainer.graph["y"])}
    held_out = make_data(seed=1)
    history = trainer.fit(make_data(200), epochs=4, validation=held_out, metrics=metrics)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["val_accuracy"][-1] > 0.85
    assert history["val_loss"][-1] == pytest.approx(trainer.evaluate(held_out)["loss"])
    later = trainer.fit(DATA)
    assert (later.epochs, trainer.history.epochs) == ([5], [1, 2, 3, 4, 5])
    assert np.isnan(trainer.history["val_loss"][-1])


def test_a_short_last_batch_is_weighted_by_its_rows():
    trainer = make_trainer(sd.optim.SGD(0))
    whole = sd.run(trainer.graph["loss"], DATA, device="numpy")
    assert trainer.fit(DATA, batch_size=39)["loss"] == [pytest.approx(whole)]
    assert trainer.evaluate(DATA, batch_size=13) == {"loss": pytest.approx(whole)}
    assert trainer.evaluate(iter(batches_of(DATA, 37))) == {"loss": pytest.approx(whole)}


def test_shuffling_is_seeded_and_reads_each_row_once_an_epoch():
    def reads(seed, **settings):
        x = Recording(DATA["x"])
        make_trainer(seed=seed).fit({**DATA, "x": x}, epochs=2, batch_size=16, **settings)
        return x.reads

    first = reads(0)
    assert [len(rows) for rows in first] == [16, 16, 8] * 2
    assert sorted(np.concatenate(first[:3])) == sorted(np.concatenate(first[3:])) == list(range(40))
    assert first == reads(0) != reads(1)
    assert first[:3] != first[3:]
    assert_array_equal(np.concatenate(reads(0, shuffle=False)), [*range(40)] * 2)


def test_every_form_of_data_trains_alike(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(DATA["x"], ">f8"))
    np.savez(tmp_path / "all.npz", **DATA)
    stepped = make_trainer()
    for feeds in batches_of(DATA, 16):
        stepped.step(feeds)
    with np.load(tmp_path / "all.npz") as archive:
        for data in (
            {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": DATA["y"].tolist()},
            archive,
            batches_of(DATA, 16),
            (feeds for feeds in batches_of(DATA, 16)),
        ):
            trainer = make_trainer()
            trainer.fit(data, batch_size=16, shuffle=False)
            assert_array_equal(weights(trainer), weights(stepped))


def test_a_feed_without_rows_goes_whole_to_every_batch():
    trainer = make_trainer()
    g = trainer.graph
    scaled = g["logits"] * g.placeholder("factors", (3,)) / g.placeholder("temperature", ())
    data = {**DATA, "factors": [1, 2, 3], "temperature": 0.5}
    found = trainer.predict(scaled, data, batch_size=7)
    assert_allclose(found, sd.run(scaled, data, device="numpy"), atol=1e-5)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({**DATA, "y": DATA["y"][:-1]}, "equal lengths.*40.*39"),
        (rows_of(DATA, 0, 0), "no rows"),
        ([rows_of(DATA, 0, 0)], "no rows"),
        ({}, "no entry for.*'x'"),
        ({"x": DATA["x"]}, "'y'"),
        ([{"y": DATA["y"]}], "'x'"),
        ({**DATA, "z": DATA["y"]}, "'z' is not a placeholder"),
        ({**DATA, "y": 1}, "axes"),
        ({**DATA, "x": [[1], [1, 2]]}, "rectangular"),
        ([], "empty"),
        (iter(()), "exhausted"),
        ([DATA["x"], DATA["y"]], "write a tuple"),
        (DATA["x"], "'y'"),
        ("data.csv", "dict of arrays"),
    ],
)
def test_bad_data_is_refused(data, message):
    trainer = make_trainer()
    for call in (trainer.fit, trainer.evaluate):
        with pytest.raises(sd.FeedError, match=message):
            call(data)
    assert trainer.steps == trainer.epoch == 0


@pytest.mark.parametrize(
    "validation", [{"x": DATA["x"]}, rows_of(DATA, 0, 0), {**DATA, "x": DATA["x"][:, :3]}]
)
def test_bad_validation_arrays_are_refused_before_training(validation):
    trainer = make_trainer()
    with pytest.raises(sd.FeedError):
        trainer.fit(DATA, validation=validation)
    assert trainer.steps == 0


def test_data_that_gives_one_pass_cannot_give_two():
    trainer = make_trainer()
    with pytest.raises(sd.FeedError, match="generator"):
        trainer.fit((feeds for feeds in [DATA]), epochs=2)
    assert trainer.steps == 0
    with pytest.raises(sd.FeedError, match="exhausted"):
        trainer.fit(iter([DATA]), epochs=2)
    assert trainer.epoch == 1


def test_a_static_batch_must_divide_the_rows(g):
    loss = sd.mean(g.placeholder("x", (16, 4)) * g.parameter("w", (4,)))
    trainer = sd.Trainer(loss, sd.optim.SGD(), device="numpy")
    with pytest.raises(sd.FeedError, match=r"exactly 16 rows.*\[8, 16\]"):
        trainer.fit({"x": DATA["x"]}, batch_size=16)
    trainer.fit({"x": DATA["x"][:32]}, batch_size=16)
    assert trainer.steps == 2


def test_predict_joins_rows_in_order_outside_training_mode():
    trainer = make_trainer(noisy=True)
    logits, before = trainer.graph["logits"], weights(trainer)
    found = trainer.predict({"logits": logits}, {"x": DATA["x"]}, batch_size=7)
    assert_allclose(found["logits"], sd.run(logits, DATA, device="numpy"), atol=1e-6)
    trainer.evaluate(DATA)
    assert_array_equal(weights(trainer), before)
    with pytest.raises(sd.ShapeError, match="use evaluate"):
        trainer.predict(trainer.graph["loss"], DATA)


def test_predict_refuses_an_axis_that_only_happens_to_be_as_long_as_a_batch():
    trainer = make_trainer()
    with pytest.raises(sd.ShapeError, match="first axis"):
        trainer.predict(sd.mean(trainer.graph["x"], axis=0), DATA, batch_size=4)


def test_fit_waits_for_the_device_only_when_a_value_is_needed():
    class Watcher(sd.listeners.Listener):
        def __init__(self, reads):
            self.reads, self.downloads, self.losses = reads, set(), []

        def on_step_end(self, trainer, values):
            self.losses += [values["loss"]] if self.reads else []
            self.downloads.add(trainer.device.stats.bytes_downloaded)

    idle, curious, stepped = Watcher(False), Watcher(True), make_trainer(device="wgpu")
    for watcher in (idle, curious):
        make_trainer(device="wgpu").fit([DATA] * 100, listeners=[watcher])
    assert len(idle.downloads) == 2  # one wait, which bounds how far the host runs ahead
    assert curious.losses == [stepped.step(DATA) for _ in range(100)]


@pytest.mark.parametrize("device", ["numpy", "wgpu"])
def test_ctrl_c_in_a_step_leaves_a_trainer_that_resumes_exactly(device, monkeypatch, tmp_path):
    data = make_data(200)
    whole, trainer = make_trainer(device=device), make_trainer(device=device)
    whole.fit(data, epochs=2, batch_size=40)
    run = sd.Executor.run

    def interrupted_run(*arguments, **settings):
        results = run(*arguments, **settings)
        if trainer.steps == 6:
            signal.raise_signal(signal.SIGINT)
        return results

    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(sd.Executor, "run", interrupted_run)
            trainer.fit(data, epochs=2, batch_size=40)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, old)
    trainer.save(tmp_path / "state.sdg")
    resumed = sd.Trainer.load(tmp_path / "state.sdg", device=device)
    assert (resumed.steps, resumed.epoch) == (7, 1)
    resumed.fit(data, batch_size=40)
    assert_array_equal(weights(resumed), weights(whole))
    assert resumed.history == whole.history


@pytest.mark.parametrize("same", [True, False], ids=["the same iterator", "a new iterator"])
def test_a_stopped_iterator_goes_on_where_it_was(same):
    whole, trainer, feeds = make_trainer(), make_trainer(), iter(batches_of(DATA, 8))
    trainer.fit(feeds, listeners=[At(2)])
    history = trainer.fit(feeds if same else iter(batches_of(DATA, 8)))
    assert history == whole.fit(batches_of(DATA, 8))
    assert_array_equal(weights(trainer), weights(whole))


def test_an_unfinished_epoch_starts_again_on_other_data():
    trainer = make_trainer()
    trainer.fit(DATA, batch_size=8, listeners=[At(4)])
    with pytest.warns(UserWarning, match="starts again"):
        trainer.fit(rows_of(DATA, 0, 16), batch_size=8)
    assert trainer.steps == 6
    trainer.fit([DATA] * 5, listeners=[At(9)])
    with pytest.raises(sd.FeedError, match="reached batch 3"):
        trainer.fit([DATA] * 2)
    trainer.fit([DATA] * 2)
    assert (trainer.steps, trainer.epoch) == (11, 2)


def test_progress_is_a_bar_in_a_terminal_and_quiet_in_a_log(capsys, monkeypatch):
    make_trainer().fit(DATA)
    assert capsys.readouterr() == ("", "")
    make_trainer().fit(DATA, epochs=2, progress=True)
    log = capsys.readouterr().err
    assert [line[:15] for line in log.split("\n")] == ["epoch 1/2: loss", "epoch 2/2: loss", ""]

    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    make_trainer().fit(DATA, progress=False)
    assert not terminal.getvalue()
    make_trainer().fit(DATA)
    assert "2/2" in terminal.getvalue()


@pytest.mark.peers
def test_history_plots_a_panel_for_each_measure(tmp_path):
    trainer = make_trainer()
    history = trainer.fit(DATA, epochs=2, validation=DATA, metrics={"norm": trainer.gradient_norm})
    loss, norm = history.plot(tmp_path / "curves.png").axes
    assert [list(line.get_ydata()) for line in loss.lines] == [history["loss"], history["val_loss"]]
    assert [list(line.get_ydata()) for line in norm.lines] == [history["norm"]]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(sd.Error, match="matplotlib") as caught:
        sd.History().plot()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extra = re.search(r"pip install '\.\[(\w+)\]'", str(caught.value))[1]
    assert "matplotlib" in project["optional-dependencies"][extra]


def test_a_history_is_a_dict_that_says_what_it_has():
    history = make_trainer().fit(DATA, epochs=2)
    assert json.loads(json.dumps(history)) == {"loss": history["loss"]}
    with pytest.raises(KeyError, match=r"no 'val_loss'; it has \['loss'\]"):
        history["val_loss"]
