"""Train a small transformer to sort, or to reverse, sequences of digits of different lengths.

python examples/sort_transformer.py [--task sort|reverse] [--steps N] [--longest N] [--device SPEC]

The model reads a whole sequence, and predicts every digit of the answer at once. The batch size and
the number of steps are symbolic, so each batch is padded only to its own longest sequence.
"""

import argparse

import numpy as np

import sdgraph as sd

DIGITS, BATCH_SIZE, HEADS = 10, 64, 4
TASKS = {"sort": np.sort, "reverse": np.flip}


def make_batch(rng, task, longest, size=BATCH_SIZE):
    lengths = rng.integers(1, longest + 1, size)
    digits = rng.integers(DIGITS, size=(size, lengths.max()))
    answers = np.zeros_like(digits)
    for answer, sequence, length in zip(answers, digits, lengths, strict=True):
        answer[:length] = TASKS[task](sequence[:length])
    return {"digits": digits, "lengths": lengths, "answers": answers}


def block(h, lengths):
    """A pre-norm transformer block. No step attends to the padding."""
    h = sd.layers.multi_head_attention(
        sd.layers.layer_norm(h), num_heads=HEADS, kv_lengths=lengths, residuals=h
    )
    hidden = sd.nn.relu(sd.layers.dense(sd.layers.layer_norm(h), 2 * h.shape[-1]))
    return h + sd.layers.dense(hidden, h.shape[-1])


def build_model(longest, width, layers, seed):
    g = sd.Graph(seed=seed)
    digits = g.placeholder("digits", ("batch", "steps"), "int32")
    lengths = g.placeholder("lengths", ("batch",), "int32")
    answers = g.placeholder("answers", ("batch", "steps"), "int32")

    position = sd.arange(digits.shape[1])
    remaining = sd.maximum(lengths[:, None] - position, 0)
    h = (
        sd.layers.embedding(digits, DIGITS, width, name="digit")
        + sd.layers.embedding(position, longest, width, name="position")
        + sd.layers.embedding(remaining, longest + 1, width, name="remaining")
    )
    for number in range(layers):
        with g.scope(f"block{number}"):
            h = block(h, lengths)
    logits = sd.layers.dense(sd.layers.layer_norm(h), DIGITS, name="head")

    padding = remaining == 0
    losses = sd.losses.cross_entropy(logits, answers, reduction="none")
    (sd.sum(sd.where(padding, 0, losses)) / sd.sum(lengths)).rename("loss")
    predictions = sd.argmax(logits, axis=-1).rename("predictions")
    sd.mean(sd.all((predictions == answers) | padding, axis=1)).rename("solved")
    return g


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", choices=TASKS, default="sort")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--longest", type=int, default=8)
    parser.add_argument("--width", type=int, default=32, help=f"a multiple of {HEADS}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="auto, wgpu, numpy, or part of an adapter's name")
    options = parser.parse_args(arguments)

    rng = np.random.default_rng(options.seed)
    g = build_model(options.longest, options.width, options.layers, options.seed)
    optimizer = sd.optim.Adam(sd.schedules.OneCycle(0.01, options.steps))
    trainer = sd.Trainer(g["loss"], optimizer, device=options.device)
    print(trainer.device)
    for step in range(1, options.steps + 1):
        loss = trainer.step(make_batch(rng, options.task, options.longest))
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)

    test = make_batch(rng, options.task, options.longest, 1000)
    predictions, solved = sd.run([g["predictions"], g["solved"]], test, device=trainer.device)
    for row, length in enumerate(test["lengths"][:5]):
        print(test["digits"][row, :length], "->", predictions[row, :length])
    print(f"wholly right: {solved:.1%} of 1,000 new sequences")
    return float(solved)


if __name__ == "__main__":
    main()
