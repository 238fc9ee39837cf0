"""Train a character-level transformer on a text file, and write a sample in its style.

python examples/char_transformer.py FILE [--epochs N] [--prompt TEXT] [--checkpoint FILE]

The last tenth of the text is held out. With `--checkpoint`, the trainer is saved after each epoch
and at Ctrl-C, and the same command goes on from there.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import sdgraph as sd

BATCH_SIZE, HEADS = 16, 4


def windows(tokens, context):
    """Runs of `context` tokens that overlap by half, each with the tokens that follow. No copy."""
    runs = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[:: max(context // 2, 1)]
    return {"tokens": runs[:, :-1], "next": runs[:, 1:]}


def build_network(alphabet, options):
    g = sd.Graph(seed=options.seed)
    g.constant(alphabet, name="alphabet")
    tokens = g.placeholder("tokens", ("batch", options.context), "int32")
    following = g.placeholder("next", ("batch", options.context), "int32")
    small = sd.init.normal(std=0.1)

    h = sd.layers.embedding(tokens, len(alphabet), options.width, init=small, name="characters")
    h = h + g.parameter("positions", (options.context, options.width), init=small)
    for number in range(options.layers):
        with g.scope(f"block_{number}"):
            x = sd.layers.layer_norm(h)
            h = h + sd.layers.multi_head_attention(x, num_heads=HEADS, causal=True)
            x = sd.layers.dense(sd.layers.layer_norm(h), 4 * options.width)
            x = sd.layers.dense(sd.nn.gelu(x, approximate="tanh"), options.width)
            h = h + sd.nn.dropout(x, 0.1)
    logits = sd.layers.dense(sd.layers.layer_norm(h), len(alphabet), name="head").rename("logits")
    return sd.losses.cross_entropy(logits, following)


def make_trainer(alphabet, batches, options):
    if options.checkpoint and options.checkpoint.exists():
        return sd.Trainer.load(options.checkpoint, device=options.device)
    steps = options.epochs * batches
    rate = sd.schedules.Warmup(sd.schedules.Cosine(5e-3, steps), steps // 20 + 1)
    loss = build_network(alphabet, options)
    return sd.Trainer(loss, sd.optim.AdamW(rate), clip_norm=1.0, device=options.device)


def sample(trainer, prompt, options):
    """The prompt's tokens and more. Attention is causal, so padding at the end changes nothing."""
    rng, tokens = np.random.default_rng(options.seed), list(prompt)
    for _ in range(options.length):
        recent = tokens[-options.context :]
        padded = np.pad(recent, (0, options.context - len(recent)))
        logits = sd.run(trainer.graph["logits"], {"tokens": [padded]}, device=trainer.device)
        scores = logits[0, len(recent) - 1]
        tokens.append(np.argmax(scores + options.temperature * rng.gumbel(size=scores.shape)))
    return tokens


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--context", type=int, default=64, help="characters seen at once")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--prompt", help="how the sample starts; by default, as the text does")
    parser.add_argument("--length", type=int, default=400, help="characters to add to the prompt")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="auto, wgpu, numpy, or part of an adapter's name")
    options = parser.parse_args(arguments)
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) < (least := 10 * (options.context + 1)):
        parser.error(f"the text has {len(text)} characters, and this context needs {least}")
    prompt = options.prompt or text[:8]
    if unknown := set(prompt) - set(text):
        parser.error(f"the prompt has characters that the text lacks: {sorted(unknown)}")

    alphabet, tokens = np.unique([ord(character) for character in text], return_inverse=True)
    training, held_out = (
        windows(x, options.context) for x in np.split(tokens, [-(len(text) // 10)])
    )
    trainer = make_trainer(alphabet, math.ceil(len(training["next"]) / BATCH_SIZE), options)
    if not np.array_equal(trainer.graph["alphabet"].value, alphabet):
        parser.error(f"{options.checkpoint} was trained on a text with other characters")
    if (context := trainer.graph["tokens"].shape[1]) != options.context:
        parser.error(f"{options.checkpoint} was trained with --context {context}")
    print(trainer.device, flush=True)
    try:
        trainer.fit(
            training,
            epochs=max(options.epochs - trainer.epoch, 0),
            batch_size=BATCH_SIZE,
            validation=held_out,
            listeners=[sd.listeners.Checkpoint(options.checkpoint)] if options.checkpoint else [],
            progress=True,
        )
    except KeyboardInterrupt:
        print(f"stopped after {trainer.steps} steps")
        if options.checkpoint:
            trainer.save(options.checkpoint)

    bits = trainer.evaluate(held_out, batch_size=BATCH_SIZE)["loss"] / math.log(2)
    print(f"held-out text: {bits:.2f} bits a character\n")
    drawn = sample(trainer, np.searchsorted(alphabet, [ord(x) for x in prompt]), options)
    print("".join(map(chr, alphabet[drawn])))


if __name__ == "__main__":
    main()
