"""A small graph that uses every part of the format, and the script that wrote `version1.sdg`.

That file stands for those that users have. Once it is released, never write it again: when a change
breaks its test, the reader is what must be fixed. It holds its own feeds and results, as constants.

    python -m tests.serialization.sample tests/serialization/version1.sdg
"""

import sys

import numpy as np

import sdgraph as sd

FEEDS = {
    "x": np.linspace(-1, 2, 2 * 6 * 4 * 2, dtype=np.float32).reshape(2, 6, 4, 2),
    "tokens": np.int32([[0, 3, 1], [2, 2, 4]]),
    "labels": np.int32([2, 0]),
}


def build():
    g = sd.Graph(seed=2**63 + 5)
    x = g.placeholder("x", ("batch", "height", None, 2))
    tokens = g.placeholder("tokens", ("batch", "time"), "int32")
    labels = g.placeholder("labels", ("batch",), "int32")
    with g.scope("image"):
        h = sd.layers.conv2d(x, 3, 3, stride=2, padding="same", bias=False, name="conv")
        h = sd.nn.relu(sd.layers.batch_norm(h, name="norm"))
        h = sd.layers.depthwise_conv2d(h, 2, multiplier=2, padding=1, name="depthwise")
        h = sd.mean(sd.nn.max_pool2d(h, kernel=2, stride=1)[:, 1:], axis=(1, 2))
    words = sd.layers.embedding(tokens, 5, 6, padding_idx=0, name="words")
    heads = sd.expand_dims(sd.layers.layer_norm(words, name="norm"), 1)
    words = sd.sum(sd.nn.attention(heads, heads, heads, causal=True), axis=(1, 2))
    cell = g.parameter("cell", (6, 6))
    words, _ = sd.scan(
        lambda c, x: (sd.tanh(c @ cell + x), x), words, sd.moveaxis(heads, 2, 0)[:, :, 0]
    )
    h = sd.cond(sd.sum(h) > 0, sd.sin, sd.cos, h)
    h = sd.nn.dropout(sd.concat([h, words / tokens.shape[1]], axis=1), 0.25)
    h = sd.nn.gelu(sd.cumulative_sum(h, axis=1)) + sd.einsum("ab,ab->a", h, h)[:, None] / 9
    logits = sd.layers.dense(h, 4, name="head")
    allowed = g.constant([True, True, True, False], name="allowed")
    logits = (logits * g.parameter("half", value=np.float16(0.5)).freeze()).rename("logits")
    masked = sd.nn.softmax(sd.where(allowed, logits, -np.inf)).rename("masked")
    loss = sd.losses.cross_entropy(logits, labels).rename("loss")
    g.state("bytes", value=np.uint8([0, 255]))
    g.state("empty", (0, 3), "int64")
    g.outputs = [loss, masked, *sd.grad(loss, g.parameters)]
    return g


def write(path):
    g = build()
    results = sd.run(g.outputs, FEEDS, device="numpy", training=True)
    g = build()  # with its states as they were before that run
    for name, array in FEEDS.items():
        g.constant(array, name=f"feeds/{name}")
    for number, array in enumerate(results):
        g.constant(array, name=f"results/{number}")
    sd.save(g, path)


if __name__ == "__main__":
    write(sys.argv[1])
