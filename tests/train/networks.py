"""Small networks and data that the training tests share, also with processes that they start."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import sdgraph as sd

ROOT = Path(__file__).parents[2]


def make_data(rows=40, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, 4)).astype(np.float32)
    return {"x": x, "y": x[:, :3].argmax(1).astype(np.int32)}


def rows_of(data, start, end):
    return {name: array[start:end] for name, array in data.items()}


def batches_of(data, size):
    return [rows_of(data, start, start + size) for start in range(0, len(data["x"]), size)]


def tanh_network(seed=0, noisy=False):
    """4-8-3. With `noisy`, it has batch norm and dropout."""
    g = sd.Graph(seed=seed)
    x, y = g.placeholder("x", ("batch", 4)), g.placeholder("y", ("batch",), "int32")
    h = sd.layers.dense(x, 8, name="hidden", bias=not noisy)
    h = sd.nn.dropout(sd.tanh(sd.layers.batch_norm(h, name="norm")), 0.25) if noisy else sd.tanh(h)
    sd.losses.cross_entropy(sd.layers.dense(h, 3, name="head").rename("logits"), y).rename("loss")
    return g


def make_trainer(optimizer=None, *, noisy=False, seed=0, device="numpy", **settings):
    loss = tanh_network(seed, noisy)["loss"]
    return sd.Trainer(loss, optimizer or sd.optim.Adam(0.01), device=device, **settings)


def weights(trainer):
    """The model's parameters and running statistics, as one vector."""
    leaves = [x for x in trainer.graph.leaves if x.name.startswith(("hidden/", "norm/", "head/"))]
    return np.concatenate([leaf.value.ravel() for leaf in leaves])


class At(sd.listeners.Listener):
    """Calls `action(trainer)` after one step."""

    def __init__(self, step, action=sd.Trainer.stop):
        self.step, self.action = step, action

    def on_step_end(self, trainer, values):
        if trainer.steps == self.step:
            self.action(trainer)


def run_python(*arguments, launcher=(), cwd=None):
    return subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
