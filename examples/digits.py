"""Train a small convolutional network on scikit-learn's handwritten digits, save it and reload it.

python examples/digits.py [--epochs N] [--device SPEC] [--schedule gpu] [--output FILE]
"""

import argparse
import math
import os
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import sdgraph as sd

BATCH_SIZE = 32


def load_data(seed):
    """The 1,797 images of 8 by 8 pixels, as a training set and a random fifth that is held out."""
    digits = load_digits()
    images = (digits.images[..., None] / 8 - 0.6).astype(np.float32)
    order = np.random.default_rng(seed).permutation(len(images))
    held_out, training = np.split(order, [len(order) // 5])
    return [
        {"images": images[rows], "labels": digits.target[rows]} for rows in (training, held_out)
    ]


def build_network(seed):
    g = sd.Graph(seed=seed)
    images = g.placeholder("images", ("batch", 8, 8, 1))
    labels = g.placeholder("labels", ("batch",), "int32")

    h = sd.nn.relu(sd.layers.conv2d(images, 16, 3, padding="same", name="conv"))
    h = sd.nn.relu(sd.layers.depthwise_conv2d(h, 3, padding="same", name="depthwise"))
    h = sd.nn.max_pool2d(h, kernel=2)
    h = sd.nn.relu(sd.layers.dense(sd.reshape(h, (h.shape[0], -1)), 64, name="hidden"))
    logits = sd.layers.dense(h, 10, name="head").rename("logits")

    sd.losses.cross_entropy(logits, labels).rename("loss")
    sd.metrics.accuracy(logits, labels).rename("accuracy")
    return g


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="auto, wgpu, numpy, or part of an adapter's name")
    parser.add_argument("--schedule", choices=("gpu", "cpu"), help="the family of kernels")
    parser.add_argument("--output", type=Path, help="keep the trained graph in this .sdg file")
    options = parser.parse_args(arguments)

    training, held_out = load_data(options.seed)
    g = build_network(options.seed)
    steps = options.epochs * math.ceil(len(training["labels"]) / BATCH_SIZE)
    optimizer = sd.optim.Adam(sd.schedules.OneCycle(0.01, steps))
    spec = options.device or os.environ.get("SDGRAPH_DEVICE") or "auto"
    trainer = sd.Trainer(g["loss"], optimizer, device=sd.Device(spec, schedule=options.schedule))
    print(trainer.device)
    print(trainer.plan({"images": (BATCH_SIZE, 8, 8, 1), "labels": (BATCH_SIZE,)}), flush=True)

    trainer.fit(training, epochs=options.epochs, batch_size=BATCH_SIZE, progress=True)
    results = trainer.evaluate(held_out, {"accuracy": g["accuracy"]})
    print(f"accuracy on {len(held_out['labels'])} held-out images: {results['accuracy']:.2%}")

    with tempfile.TemporaryDirectory() as folder:
        path = options.output or Path(folder, "digits.sdg")
        sd.save(g, path)
        reloaded = sd.load(path)
    before, after = (
        sd.run(each["logits"], held_out, device=trainer.device) for each in (g, reloaded)
    )
    if not np.array_equal(before, after):
        raise SystemExit("the reloaded graph predicts differently")
    print("saved and reloaded: the predictions are the same")


if __name__ == "__main__":
    main()
