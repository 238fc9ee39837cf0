"""What each rank of the MPI tests runs. One process with no `comm` gives the results to match."""

import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import sdgraph as sd
from tests.train.networks import (
    At,
    batches_of,
    make_data,
    make_trainer,
    rows_of,
    tanh_network,
    weights,
)


def results(comm, folder):
    rank, size = (comm.rank, comm.size) if comm else (0, 1)
    found = {}

    def note(name, trainer, *values):
        curves = [value for series in trainer.history.values() for value in series]
        found[name] = [*weights(trainer).tolist(), *curves, *values]

    # The last batch has 5 rows or 1, so the shares are uneven, or one is empty.
    for name, rows, settings in [
        ("uneven", 37, {"device": "wgpu"}),
        ("empty share", 33, {"accumulate": 2, "clip_norm": 0.5}),
    ]:
        trainer, data = make_trainer(seed=rank, comm=comm, **settings), make_data(rows)
        metrics = {"norm": trainer.gradient_norm}
        if name == "empty share":
            metrics["f1"] = sd.metrics.f1(trainer.graph["logits"], trainer.graph["y"])
        trainer.fit(data, epochs=2, batch_size=16, metrics=metrics, validation=data)
        note(name, trainer)

    # In order, the first batch's labels are all padding on rank 0, and the next is a mixture.
    trainer, data = make_trainer(sd.optim.SGD(0.5), comm=comm), make_data(32)
    data["y"][[*range(8), 9, 30, 31]] = -100
    trainer.fit(data, epochs=2, batch_size=16, shuffle=False, validation=data)
    note("padding", trainer)

    # No rank has a label in the first batch.
    data["y"][:16] = -100
    for accumulate in (1, 2):
        trainer = make_trainer(comm=comm, accumulate=accumulate)
        trainer.fit(data, epochs=2, batch_size=16, shuffle=False)
        note(f"nothing but padding, accumulating {accumulate}", trainer)

    g = tanh_network()  # a mean whose weight cannot be worked out, so it is declared
    count = sd.sum(g["y"] >= 0)
    loss = sd.losses.cross_entropy(g["logits"], g["y"], reduction="sum") * (1 / count)
    trainer = sd.Trainer(loss, sd.optim.Adam(0.01), device="numpy", comm=comm, weight=count)
    trainer.fit(tuple(data.values()), epochs=2, batch_size=24, shuffle=False)
    sd.Trainer.save_all({"only": trainer}, folder / "all.sdg")
    trainer = sd.Trainer.load_all(folder / "all.sdg", device="numpy", comm=comm)["only"]
    trainer.fit(data, batch_size=24, shuffle=False)
    note("a declared weight", trainer)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sd.Trainer(sd.sqrt(g["loss"]), sd.optim.SGD(), device="numpy", comm=comm).step(make_data())
    assert sum("weight=" in str(each.message) for each in caught) == (size > 1)

    with mock.patch("sdgraph.train.distributed.all_reduce._BUCKET_ELEMENTS", 30):
        trainer = make_trainer(comm=comm)
    trainer.fit(make_data(), batch_size=15)
    note("several buckets", trainer)

    with mock.patch("sdgraph.train.distributed.ranks._PIECE_BYTES", 24):
        trainer = make_trainer(seed=rank, comm=comm)
        trainer.fit(make_data(), batch_size=15)
    note("several pieces", trainer)

    trainer, data = make_trainer(comm=comm), make_data(24)
    own = data if size == 1 else [rows_of(data, 0, 7), rows_of(data, 7, 24)][rank]
    note("step", trainer, trainer.step(own), trainer.evaluate([own])["loss"])

    trainer, (a, b, c) = make_trainer(comm=comm), batches_of(data, 8)
    trainer.fit([rows_of(data, 0, 16), c] if size == 1 else [[a], [b, c]][rank], epochs=2)
    note("feeds of unequal lengths", trainer)

    whole, part = (make_trainer(noisy=True, comm=comm, precision="float16") for _ in range(2))
    whole.fit(data, epochs=2, batch_size=8)
    log = sd.listeners.CSVLogger(folder / f"log{rank}.csv")
    part.fit(data, epochs=2, batch_size=8, listeners=[log, *[At(4)] * (rank == size - 1)])
    part.save(folder / "state.sdg")
    resumed = sd.Trainer.load(folder / "state.sdg", device="numpy", comm=comm)
    assert resumed.steps == 4
    resumed.fit(data, batch_size=8)
    assert weights(resumed).tobytes() == weights(whole).tobytes()
    mask = sd.nn.dropout(sd.ones((64,), graph=whole.graph))
    found["mask"] = sd.run(mask, training=True, device="numpy").tolist()
    found["noisy"] = weights(whole).tolist()
    return found


def fail(comm, how):
    if how == "gradient":  # only the second rank's is infinite
        g = sd.Graph()
        loss = sd.mean(sd.sqrt(g.placeholder("x", ("batch",)) + g.parameter("w", ())))
        sd.Trainer(loss, sd.optim.SGD(), comm=comm, device="wgpu").step({"x": [1 - comm.rank]})
        return
    trainer, data = make_trainer(comm=comm), make_data(seed=comm.rank * (how == "other arrays"))
    if comm.rank == 1 and how == "outside":
        raise RuntimeError("a bug outside")
    try:
        trainer.fit(data, listeners=[At(1, lambda trainer: 1 / (1 - comm.rank))])
    except Exception:
        comm.Barrier()  # which the other rank never reaches


if __name__ == "__main__":
    from mpi4py import MPI

    if sys.argv[1] == "fail":
        fail(MPI.COMM_WORLD, sys.argv[2])
    else:
        folder = Path(sys.argv[1])
        text = json.dumps(results(MPI.COMM_WORLD, folder))
        (folder / f"rank{MPI.COMM_WORLD.rank}.json").write_text(text)
