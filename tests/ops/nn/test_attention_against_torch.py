"""Seeded random attention against PyTorch: the output and every gradient.

A sample runs by default. `SDGRAPH_TEST_ALL=1 pytest -m peers` runs them all.
"""

import os

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.nn.attention_oracles import plain_multi_head

pytestmark = [pytest.mark.peers, pytest.mark.kernels]

ALL = os.environ.get("SDGRAPH_TEST_ALL") == "1"
DEVICES = [
    {"schedule": "cpu"},
    {"schedule": "gpu"},
    {"schedule": "gpu", "limits": "portable"},
    {"schedule": "cpu", "limits": "portable"},
]


@pytest.fixture
def torch():
    import torch

    return torch


def compare(torch, seed, arrays, ours, theirs, rng):
    """Both functions take the arrays by name. Each seed has one device, and also runs on NumPy."""
    g, floats = sd.Graph(), [name for name, x in arrays.items() if x.dtype.kind == "f"]
    symbolic = rng.random() < 0.5

    def declare(name, x):
        varies = symbolic and not name.startswith(("w", "b")) and x.ndim
        shape = (
            [*(n if n == 1 else f"n{n}" for n in x.shape[:-1]), x.shape[-1]] if varies else x.shape
        )
        return g.placeholder(name, shape, x.dtype)

    y = ours(**{name: declare(name, x) for name, x in arrays.items()})
    tensors = {n: torch.tensor(np.float64(arrays[n]), requires_grad=True) for n in floats}
    expected = theirs(**arrays | tensors)
    cotangent = rng.normal(size=expected.shape).astype(np.float32)
    total = (expected * torch.tensor(cotangent)).sum()
    gradients = torch.autograd.grad(total, list(tensors.values()), materialize_grads=True)
    outputs = [y, *sd.grad(y, [g[n] for n in floats], cotangent=declare("g", cotangent))]
    for device in (sd.Device("numpy"), sd.Device("wgpu", **DEVICES[seed % len(DEVICES)])):
        results = sd.run(outputs, arrays | {"g": cotangent}, device=device)
        for name, result, wanted in zip(
            ["y", *floats], results, [expected, *gradients], strict=True
        ):
            wanted = wanted.detach().numpy()
            bound = 2e-5 * max(np.abs(wanted).max(), 1)
            np.testing.assert_allclose(
                result, wanted, rtol=0, atol=bound, err_msg=f"{name} {device}"
            )


@pytest.mark.parametrize("seed", range(60 if ALL else 4))
def test_attention(torch, seed):
    rng = np.random.default_rng([1, seed])
    batch, groups, group = map(int, rng.integers(1, 4, 3))
    queries, keys = map(int, rng.choice([1, 2, 7, 16, 33, 70, 131], 2))
    width, value_width = map(int, rng.choice([1, 3, 4, 8, 10, 16] + [36, 70] * (seed > 50), 2))
    shapes = {
        "q": (batch, groups * group, queries, width),
        "k": (batch, groups, keys, width),
        "v": (batch, groups, keys, value_width),
    }
    arrays = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    scores = (batch, groups * group, queries, keys)
    mask_shape = [size if rng.random() < 0.6 else 1 for size in scores][rng.integers(3) :]
    hidden = rng.random(mask_shape) < 0.3
    masks = [None, ~hidden, np.where(hidden, -np.inf, rng.normal(size=mask_shape) * 3).astype("f4")]
    if (mask := masks[seed % 3]) is not None:
        arrays["mask"] = mask
    causal, scale = bool(rng.random() < 0.5), rng.choice([None, rng.uniform(0.1, 1.5)])

    def theirs(q, k, v, mask=True):
        mask = torch.as_tensor(mask).expand(scores)
        if causal:
            later = torch.ones(queries, keys, dtype=torch.bool).triu(1)
            mask = mask.masked_fill(later, False if mask.dtype == torch.bool else -np.inf)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, mask, scale=scale, enable_gqa=True)

    def ours(q, k, v, mask=None):
        return sd.nn.attention(q, k, v, mask, causal=causal, scale=scale)

    compare(torch, seed, arrays, ours, theirs, rng)


def random_multi_head(rng):
    """A config, and arrays for it by name."""

    def size(high=7):
        return int(rng.integers(1, high))

    def perhaps(value):
        return value if rng.random() < 0.7 else 0

    width, q_projected, k_projected = size(), perhaps(1), perhaps(1)
    axes = list("BMT" if rng.random() < 0.6 else "BT")
    config = sd.nn.AttentionConfig(
        num_heads=size(4),
        q_size=size() if q_projected else width,
        k_size=size() if k_projected else width,
        v_size=size(),
        q_proj_size=width * q_projected,
        k_proj_size=width * k_projected,
        v_proj_size=perhaps(size()),
        o_proj_size=perhaps(size()),
        scale=rng.choice([None, rng.uniform(0, 1)]),
        biases=bool(rng.random() < 0.5),
        query_map=str(rng.choice(["all_to_one", "one_to_one"])),
        layout="".join(rng.permutation(axes)) + "V",
    )
    batch, beams, queries, keys = size(4), size(4) if "M" in axes else 1, size(), size(12)
    kv_beams = beams if config.query_map == "one_to_one" else 1

    def sequence(beams, steps, width):
        sizes = {"B": batch, "M": beams, "T": steps, "V": width}
        return rng.normal(size=[sizes[axis] for axis in config.layout])

    def lengths(beams, steps):
        return rng.integers(0, steps + 1, (batch, beams)[: size(3)])

    arrays = {
        "q": sequence(beams, queries, config.q_size),
        "k": sequence(kv_beams, keys, config.k_size),
        "v": sequence(kv_beams, keys, config.v_size),
        **{name: rng.normal(0, 0.6, shape) for name, shape in config.weight_shapes().items()},
    }
    options = {
        "residuals": sequence(beams, queries, config.output_size),
        "window_lo": rng.integers(-1, keys // 2 + 1, queries),
        "window_hi": rng.integers(keys // 3, keys + 3, queries),
        "q_lengths": np.minimum(lengths(beams, queries) + 1, queries),
        "kv_lengths": lengths(rng.choice([beams, kv_beams]), keys),
    }
    arrays |= {name: x for name, x in options.items() if rng.random() < 0.5}
    if rng.random() < 0.2:
        arrays["step"] = np.array(rng.integers(queries))
    return config, {n: x.astype("f4" if x.dtype.kind == "f" else "i4") for n, x in arrays.items()}


@pytest.mark.parametrize("seed", range(52 if ALL else 4))
def test_multi_head_attention(torch, seed):
    rng = np.random.default_rng([2, seed])
    config, arrays = random_multi_head(rng)

    def calling(function, **settings):
        def call(q, k, v, **options):
            weights = {name: options.pop(name) for name in config.weight_shapes()}
            return function(q, k, v, weights, config=config, **options, **settings)

        return call

    core = torch.nn.functional.scaled_dot_product_attention
    theirs = calling(plain_multi_head, xp=torch, core=core)
    compare(torch, seed, arrays, calling(sd.nn.multi_head_attention), theirs, rng)


def test_the_layer_is_torch_multihead_attention(torch, g, rng):
    theirs = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    x = rng.normal(size=(2, 5, 8)).astype(np.float32)
    y = sd.layers.multi_head_attention(g.constant(x), num_heads=2, causal=True, name="own")
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(rng.normal(0, 0.4, parameter.shape).astype(np.float32))
    state = {name: value.numpy() for name, value in theirs.state_dict().items()}
    for n, name in enumerate("qkv"):
        g[f"own/w{name}"].value = state["in_proj_weight"].reshape(3, 2, 4, 8)[n]
        g[f"own/b{name}"].value = state["in_proj_bias"].reshape(3, 2, 4)[n]
    g["own/wo"].value = state["out_proj.weight"].reshape(8, 2, 4).transpose(1, 0, 2)
    g["own/bo"].value = state["out_proj.bias"]
    later = torch.ones(5, 5, dtype=torch.bool).triu(1)
    expected, _ = theirs(*[torch.tensor(x)] * 3, attn_mask=later)
    np.testing.assert_allclose(sd.run(y, device="numpy"), expected.detach(), atol=1e-5)
