"""Whatever form the data has, it trains as the same numbers in a dict of arrays do."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sdgraph as sd
from tests.train.networks import batches_of, make_data, make_trainer, run_python, weights

DATA = make_data()
DATA["x"][:, 1] = DATA["x"][:, 1] > 0
X, Y = DATA["x"], DATA["y"]
BATCHES = batches_of(DATA, 16)


def outcome(data, **settings):
    trainer = make_trainer()
    history = trainer.fit(data, epochs=2, batch_size=16, validation=data, **settings)
    return [
        dict(history),
        weights(trainer).tobytes(),
        trainer.evaluate(data, **settings),
        trainer.predict(trainer.graph["logits"], data, **settings).tobytes(),
    ]


@pytest.mark.parametrize(
    ("form", "inputs"),
    [
        (lambda x, y: (x, y), None),
        (lambda x, y: [y, x], ("y", "x")),
        (lambda x, y: (x, ["a name"] * len(y), y), ["x", None, "y"]),
        (lambda x, y: {"x": x, "y": y, "text": "unused", "logits": 0}, ("y", "x")),
    ],
)
def test_batches_are_read_in_the_order_of_the_inputs(form, inputs):
    assert outcome([form(**batch) for batch in BATCHES], inputs=inputs) == outcome(BATCHES)


def test_a_tuple_of_arrays_is_cut_into_batches_as_a_dict_is():
    expected = outcome(DATA)
    assert outcome((X, Y)) == expected
    assert outcome((X, Y.tolist())) == expected
    assert outcome((Y, X), inputs=("y", "x")) == expected
    assert outcome({**DATA, "ids": ["a"]}, inputs=("x", "y")) == expected


def test_one_input_needs_no_tuple():
    trainer = make_trainer()
    logits, x = trainer.graph["logits"], trainer.graph["x"]
    expected = trainer.predict(logits, {"x": X})
    assert_array_equal(trainer.predict(logits, X), expected)
    assert_array_equal(trainer.predict(logits, [X], inputs=x), expected)
    assert_array_equal(trainer.predict(logits, [{x: X, "y": None}], inputs="x"), expected)
    assert_array_equal(trainer.predict(logits, iter([X])), expected)


def test_a_step_takes_any_batch_that_fit_takes():
    expected = make_trainer().step(DATA)
    assert make_trainer().step((X, Y)) == make_trainer().step([X, Y]) == expected
    assert make_trainer().step([Y, "ids", X], inputs=("y", None, "x")) == expected


@pytest.mark.parametrize("device", ["numpy", "wgpu"])
def test_a_failed_fit_says_how_many_steps_were_applied(device):
    x = X.copy()
    x[35] = np.nan
    with pytest.raises(FloatingPointError, match="after 8 steps, which were applied"):
        make_trainer(device=device).fit((x, Y), batch_size=4, shuffle=False)


@pytest.mark.parametrize(
    ("data", "inputs", "error", "message"),
    [
        ([(X, Y, Y)], None, sd.FeedError, r"3 items.*\['x', 'y'\].*inputs="),
        ([X, Y], None, sd.FeedError, r"write a tuple, \(x, y\)"),
        ([X, Y.tolist()], None, sd.FeedError, "write a tuple"),
        (iter([X]), None, sd.FeedError, "no data was fed for .*'y'"),
        ([{**DATA, "ids": Y}], None, sd.FeedError, "'ids' is not a placeholder.*inputs="),
        ([(X,)], ("x", "y"), sd.FeedError, "1 items"),
        ([(X,)], None, sd.FeedError, "'y'"),
        ([(Y, X)], None, sd.FeedError, "'y'|'x'"),
        ([(X, Y)], ("x", "z"), sd.FeedError, "'z' is not a placeholder"),
        ([(X, Y)], ("x", "logits"), sd.FeedError, "not a placeholder"),
        ([(X, Y)], ("x", "x"), sd.ConfigError, "only once"),
        ([(X, Y)], {"x", "y"}, sd.ConfigError, "inputs must be"),
        ([DATA], ("x",), sd.FeedError, "'y'"),
    ],
)
def test_bad_inputs_are_refused(data, inputs, error, message):
    trainer = make_trainer()
    with pytest.raises(error, match=message):
        trainer.fit(data, inputs=inputs)
    assert trainer.steps == 0


@pytest.mark.peers
def test_a_data_loader_of_pairs():
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    pairs = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y).long())
    assert outcome(DataLoader(pairs, batch_size=16)) == outcome(BATCHES)
    trainer = make_trainer()
    logits = trainer.graph["logits"]
    assert_array_equal(
        trainer.predict(logits, DataLoader(X, 16)), trainer.predict(logits, X, batch_size=16)
    )
    assert trainer.step(next(iter(DataLoader(pairs, 16)))) == make_trainer().step(BATCHES[0])


@pytest.mark.peers
def test_a_frame_of_bool_and_float_columns():
    import pandas as pd

    frame = pd.DataFrame(X, columns=list("abcd"), index=range(40, 0, -1))
    frame = frame.astype({"b": bool, "c": "float64", "d": "Float32"})
    labels = pd.Series(Y, frame.index)
    assert outcome({"x": frame, "y": labels}) == outcome((frame, labels)) == outcome(DATA)
    assert outcome([(frame, labels)]) == outcome([DATA])
    text = (frame.assign(c="text"), labels)
    for data in (text, [text]):
        with pytest.raises(sd.FeedError, match=r"'x'.*column 'c'"):
            make_trainer().fit(data)


@pytest.mark.peers
def test_a_frame_with_a_column_for_each_input_is_a_batch(g):
    import pandas as pd

    a, b = (g.placeholder(name, ("batch",)) for name in "ab")
    trainer = sd.Trainer(sd.mean(a - b + g.parameter("w", ())), sd.optim.SGD(), device="numpy")
    frame = pd.DataFrame({"b": [1.0, 2.0], "a": [5.0, 6.0]})
    assert trainer.evaluate([frame])["loss"] == trainer.step(frame) == 4


@pytest.mark.peers
@pytest.mark.parametrize("form", ["csr_matrix", "csr_array", "coo_matrix", "csc_array"])
def test_a_sparse_matrix(form):
    from scipy import sparse

    matrix = getattr(sparse, form)(X)
    assert outcome({"x": matrix, "y": Y}) == outcome(DATA)
    assert outcome([(matrix, Y)]) == outcome([DATA])


@pytest.mark.peers
def test_a_sparse_matrix_is_made_dense_a_batch_at_a_time(g):
    from scipy import sparse

    matrix = sparse.eye(5000, dtype="float32", format="csr")  # 100 MB if it were dense
    loss = sd.mean(g.placeholder("x", ("batch", 5000)) @ g.parameter("w", (5000,)))
    trainer = sd.Trainer(loss, sd.optim.SGD(50), device="numpy")
    tracemalloc.start()
    try:
        trainer.fit(matrix, batch_size=50)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20e6
    np.testing.assert_allclose(g["w"].value, -1, rtol=1e-6)


def test_training_imports_none_of_those_libraries():
    program = """
import sys
from tests.train.networks import make_data, make_trainer

make_trainer().fit(tuple(make_data().values()))
assert not {"pandas", "scipy", "torch"} & set(sys.modules)
"""
    process = run_python("-c", program)
    assert process.returncode == 0, process.stderr
