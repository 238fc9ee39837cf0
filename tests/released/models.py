"""The models behind the files in `files/`, and the script with which a release wrote those.

They stand for the files that users have, so none is ever written again: when a change breaks their
test, the reader is what must be fixed. A release with a new format adds a folder of its own:

    python -m tests.released.models tests/released/files/version1
"""

import sys
from pathlib import Path

import numpy as np

import sdgraph as sd

WEIGHT_FILES = {
    "native.npz": {},
    "native.safetensors": {},
    "dotted.safetensors": {"layout": "dotted"},
    "torch.safetensors": {"layout": "torch", "flattened": "channels_first"},
}
CHECKPOINTS = ("every_optimiser.sdg", "float16.sdg")


def data():
    """Made by formula, since NumPy does not promise that a seed gives the same numbers for ever."""
    rows = np.arange(22)
    images = np.sin(np.arange(22 * 32) ** 1.5).reshape(22, 4, 4, 2)
    return {"images": images, "tokens": (rows[:, None] * [1, 2, 3]) % 5, "labels": rows % 3}


def build(seed):
    """A network with a layer of each kind whose weights PyTorch lays out in another way."""
    g = sd.Graph(seed=seed)
    images = g.placeholder("images", ("batch", 4, 4, 2))
    tokens = g.placeholder("tokens", ("batch", 3), "int32")
    labels = g.placeholder("labels", ("batch",), "int32")
    h = sd.layers.conv2d(images, 3, 3, bias=False, name="conv")
    h = sd.nn.relu(sd.layers.batch_norm(h, name="norm"))
    h = sd.layers.dense(sd.reshape(h, (h.shape[0], 12)), 4, name="flat")
    words = sd.layers.lstm(sd.layers.embedding(tokens, 5, 2, name="words"), 4, name="lstm")[0]
    h = sd.layers.layer_norm(h + words[:, -1], name="mixed")
    logits = sd.layers.dense(sd.nn.dropout(h, 0.25), 3, name="head").rename("logits")
    sd.losses.cross_entropy(logits, labels).rename("loss")
    return g


def draws():
    """What a seed decides: first weights, random arrays, and a dropout mask."""
    g = build(seed=7)
    random = {
        "uniform": sd.random.uniform((9,), graph=g),
        "integers": sd.random.randint((9,), 1000, graph=g),
        "mask": sd.nn.dropout(g.constant(np.ones(64)), 0.5),
    }
    found = sd.run(random, device="numpy", training=True)
    return {f"draws/{k}": x for k, x in (found | {x.name: x.value for x in g.parameters}).items()}


def go_on(trainer):
    """Finish the epoch that was cut off, and take one more. Gives every loss, and the weights."""
    trainer.fit(data(), epochs=2, batch_size=4, shuffle=False)
    return {"losses": np.array(trainer.history["loss"])} | {
        x.name: x.value for x in trainer.parameters
    }


def _trainers():
    rate = sd.schedules.Warmup(sd.schedules.Cosine(1e-2, 20), 3)
    optimisers = [
        sd.optim.SGD(sd.schedules.Step(1e-2, 2), momentum=0.9, nesterov=True),
        sd.optim.Adam(rate, amsgrad=True),
        sd.optim.AdamW(sd.schedules.OneCycle(1e-2, 20)),
        sd.optim.Adamax(sd.schedules.Exponential(1e-2, 0.9)),
        sd.optim.NAdam(),
        sd.optim.RMSprop(momentum=0.5, centered=True),
        sd.optim.Adagrad(),
        sd.optim.Adadelta(),
    ]
    g = build(seed=1)
    groups = [(g.parameters[n :: len(optimisers)], each) for n, each in enumerate(optimisers)]
    yield sd.Trainer(g["loss"], groups, clip_norm=1.0, accumulate=2, device="numpy")
    optimiser = sd.optim.SGD(1e-2, momentum=0.5)
    yield sd.Trainer(build(seed=2)["loss"], optimiser, precision="float16", device="numpy")


class _StopMidEpoch(sd.listeners.Listener):
    def on_step_end(self, trainer, values):
        if trainer.steps == 9:
            trainer.stop()


def write(folder):
    """The files, and in `expected.npz` what the release that wrote them made of them."""
    folder.mkdir(parents=True)
    expected = draws()
    for name, trainer in zip(CHECKPOINTS, _trainers(), strict=True):
        trainer.fit(data(), epochs=2, batch_size=4, shuffle=False, listeners=[_StopMidEpoch()])
        trainer.save(folder / name)
        expected |= {f"{name}/{key}": array for key, array in go_on(trainer).items()}
    for name, options in WEIGHT_FILES.items():
        sd.save_weights(trainer.graph, folder / name, **options)
    expected["logits"] = sd.run(trainer.graph["logits"], data(), device="numpy")
    np.savez_compressed(folder / "expected.npz", **expected)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
