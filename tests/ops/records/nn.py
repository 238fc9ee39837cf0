"""Records for activations, normalisation, embeddings, resampling and recurrence."""

import math

import numpy as np

import sdgraph as sd
from tests.ops.record import Case, Record, floats, ints

nn = sd.nn


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def softplus(x, beta=1.0, threshold=20.0):
    return np.where(beta * x > threshold, x, np.log1p(np.exp(beta * x)) / beta)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def glu(x, axis=-1):
    a, b = np.split(x, 2, axis)
    return a * sigmoid(b)


def on_axes(values, x, axes):
    axes = np.atleast_1d(axes) % x.ndim
    return np.reshape(values, [n if axis in axes else 1 for axis, n in enumerate(x.shape)])


def prelu(x, weight, axis=-1):
    return np.where(x > 0, x, x * (weight if weight.size == 1 else on_axes(weight, x, axis)))


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def standardize(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def affine(y, axes, weight, bias):
    y = y if weight is None else y * on_axes(weight, y, axes)
    return y if bias is None else y + on_axes(bias, y, axes)


def layer_norm(x, weight=None, bias=None, axis=-1, eps=1e-5):
    return affine(standardize(x, axis, eps), axis, weight, bias)


def rms_norm(x, weight=None, axis=-1, eps=2.0**-23):
    return affine(x / np.sqrt(np.mean(x * x, axis, keepdims=True) + eps), axis, weight, None)


def group_norm(x, groups, weight=None, bias=None, axis=-1, eps=1e-5):
    parts = [standardize(part, tuple(range(1, x.ndim)), eps) for part in np.split(x, groups, axis)]
    return affine(np.concatenate(parts, axis), axis, weight, bias)


def instance_norm(x, weight=None, bias=None, axis=-1, eps=1e-5):
    return group_norm(x, x.shape[axis], weight, bias, axis, eps)


def batch_norm(x, mean=None, var=None, weight=None, bias=None, training=False, axis=-1, eps=1e-5):
    if training or mean is None:
        y = standardize(x, tuple(np.delete(range(x.ndim), axis)), eps)
    else:
        y = (x - on_axes(mean, x, axis)) / np.sqrt(on_axes(var, x, axis) + eps)
    return affine(y, axis, weight, bias)


def normalize(x, p=2, axis=-1, eps=1e-12):
    return x / np.maximum(np.linalg.norm(x, p, axis, keepdims=True), eps)


def cosine_similarity(a, b, axis=-1):
    return np.sum(a * b, axis) / np.linalg.norm(a, axis=axis) / np.linalg.norm(b, axis=axis)


def rotary_embedding(x, positions=None, base=10000.0, interleaved=False, width=None):
    width, y = width or x.shape[-1], x.copy()
    positions = np.arange(x.shape[-2]) if positions is None else positions
    for i in range(width // 2):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + width // 2)
        turned = (x[..., a] + 1j * x[..., b]) * np.exp(1j * positions / base ** (2 * i / width))
        y[..., a], y[..., b] = turned.real, turned.imag
    return y


def interpolate(x, size=None, scale_factor=None, mode="nearest", align_corners=False):
    for axis, given in enumerate(np.broadcast_to(size or scale_factor, x.ndim - 2), 1):
        old = x.shape[axis]
        new, scale = (given, given / old) if size else (int(old * given), given)
        if mode.startswith("nearest"):
            centres = np.arange(new) + (mode == "nearest-exact") / 2
            x = np.take(x, (centres / scale + 1e-9).astype(int), axis)
            continue
        centres = (np.arange(new) + 0.5) / scale - 0.5
        at = np.linspace(0, old - 1, new) if align_corners else centres
        x = np.apply_along_axis(lambda v, at: np.interp(at, range(len(v)), v), axis, x, at)
    return x


def block_channels(depth, block, order):
    """For each pixel of a block, the deep image's channels that it has."""
    count, channels = block * block, np.arange(depth)
    for pixel in range(count):
        mine = np.split(channels, count)[pixel] if order == "DCR" else channels[pixel::count]
        yield *divmod(pixel, block), mine


def depth_to_space(x, block, order="DCR"):
    y = np.empty((len(x), x.shape[1] * block, x.shape[2] * block, x.shape[3] // block**2))
    for row, column, channels in block_channels(x.shape[3], block, order):
        y[:, row::block, column::block] = x[..., channels]
    return y


def space_to_depth(x, block, order="DCR"):
    y = np.empty((len(x), x.shape[1] // block, x.shape[2] // block, x.shape[3] * block**2))
    for row, column, channels in block_channels(y.shape[3], block, order):
        y[..., channels] = x[:, row::block, column::block]
    return y


def recurrent(cell, x, w_ih, w_hh, b_ih=0, b_hh=0, state=None, lengths=None, reverse=False):
    """Runs each row by itself. The state is an array of `(parts, batch, units)`."""
    outputs = np.zeros((*x.shape[:2], len(w_hh)))
    for row, length in enumerate([x.shape[1]] * len(x) if lengths is None else lengths):
        for t in sorted(range(length), reverse=reverse):
            now = state[:, row]
            now[:] = cell(x[row, t] @ w_ih + b_ih, now[0] @ w_hh + b_hh, now[-1])
            outputs[row, t] = now[0]
    return outputs, *state


def lstm(x, w_ih, w_hh, *biases, state=None, **settings):
    def cell(from_x, from_h, c):
        i, f, g, o = np.split(from_x + from_h, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c

    state = np.zeros((2, len(x), len(w_hh))) if state is None else np.array(state)
    return recurrent(cell, x, w_ih, w_hh, *biases, state=state, **settings)


def gru(x, w_ih, w_hh, *biases, state=None, **settings):
    def cell(from_x, from_h, h):
        r, z, _ = np.split(sigmoid(from_x + from_h), 3)
        return (1 - z) * np.tanh(np.split(from_x, 3)[2] + r * np.split(from_h, 3)[2]) + z * h

    state = np.zeros((1, len(x), len(w_hh))) if state is None else np.array([state])
    return recurrent(cell, x, w_ih, w_hh, *biases, state=state, **settings)


def flat_lstm(*arguments, **settings):
    outputs, (h, c) = nn.lstm(*arguments, **settings)
    return outputs, h, c


def recurrent_cases(gates, state):
    def small(*shape):
        return floats(*shape, low=-0.6, high=0.7)

    arrays = floats(3, 4, 5), small(5, 2 * gates), small(2, 2 * gates)
    biases, lengths = (small(2 * gates),) * 2, np.int32([4, 0, 2])
    return [Case(*arrays, *biases, state=state, lengths=lengths, reverse=True)]


def activation(function, oracle, **settings):
    """One case with the defaults, and one with `settings` if there are any."""
    wide = floats(3, 7, low=-7, high=8)
    return Record(function, oracle, [Case(wide), *([Case(wide, **settings)] if settings else [])])


HALVES = floats(3, 8, dtype="float16")
ROWS = [
    Case(floats(3, 5)),
    Case(floats(5, 2, 3), axis=0),
    Case(HALVES).values_only(),
    Case(np.float32([[1000, 0, -np.inf], [-1000, -1001, -1002]])).values_only(),
]
RUNNING = floats(4), floats(4, low=0.5)

RECORDS = [
    activation(nn.relu, lambda x: np.maximum(x, 0)),
    activation(nn.relu6, lambda x: np.clip(x, 0, 6)),
    activation(nn.logsigmoid, lambda x: -softplus(-x)),
    activation(nn.hardsigmoid, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    activation(nn.hardswish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    activation(
        nn.hardtanh, lambda x, min_val=-1, max_val=1: np.clip(x, min_val, max_val), min_val=-3
    ),
    activation(
        nn.leaky_relu,
        lambda x, negative_slope=0.01: np.maximum(x, negative_slope * x),
        negative_slope=0.2,
    ),
    activation(nn.elu, elu, alpha=0.5),
    activation(nn.celu, lambda x, alpha=1: alpha * elu(x / alpha), alpha=2.0),
    activation(nn.selu, lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    activation(nn.softplus, softplus, beta=2.0, threshold=3.0),
    activation(nn.mish, lambda x: x * np.tanh(softplus(x))),
    activation(nn.softsign, lambda x: x / (1 + abs(x))),
    activation(nn.tanhshrink, lambda x: x - np.tanh(x)),
    activation(nn.hardshrink, lambda x, lambd=0.5: x * (abs(x) > lambd), lambd=2.0),
    activation(nn.softshrink, lambda x, lambd=0.5: x - np.clip(x, -lambd, lambd), lambd=2.0),
    activation(nn.silu, lambda x: x * sigmoid(x)),
    activation(nn.gelu, gelu, approximate="tanh"),
    Record(nn.threshold, lambda x, t, v: np.where(x > t, x, v), [Case(floats(9), 0.5, -3)]),
    Record(nn.glu, glu, [Case(floats(3, 8)), Case(floats(2, 3), axis=0)]),
    Record(
        nn.prelu,
        prelu,
        [Case(floats(2, 3, 4), floats(3), axis=1), Case(floats(3, 5), floats(1))],
    ),
    # What these two draw is tested in `tests/ops/nn/test_activations.py`.
    Record(nn.rrelu, lambda x, a, b: np.maximum(x, x * (a + b) / 2), [Case(floats(9), 0.1, 0.3)]),
    Record(
        nn.gumbel_softmax,
        lambda x, hard: x == 0,
        [Case(np.float32([[-np.inf, 0, -99], [0, -99, -99]]), hard=True).values_only()],
    ),
    Record(nn.softmax, softmax, ROWS),
    Record(nn.log_softmax, log_softmax, ROWS),
    Record(nn.softmin, lambda x, axis=-1: softmax(-x, axis), ROWS[:1]),
    Record(
        nn.layer_norm,
        layer_norm,
        [
            Case(floats(3, 5), floats(5), floats(5)),
            Case(floats(3, 2, 4), floats(3, 4), axis=(0, 2), eps=0.1),
            Case(floats(3, 8, low=200, high=900, dtype="float16")).values_only(),
            Case(floats(0, 3)),
        ],
    ),
    Record(
        nn.rms_norm,
        rms_norm,
        [
            Case(floats(3, 5), floats(5)),
            Case(floats(3, 2, 4), axis=(1, 2), eps=0.1),
            Case(floats(3, 8, low=200, high=900, dtype="float16")).values_only(),
        ],
    ),
    Record(
        nn.group_norm,
        group_norm,
        [Case(floats(2, 3, 5, 6), 2, floats(6), floats(6)), Case(floats(2, 6, 5), 3, axis=1)],
    ),
    Record(
        nn.instance_norm,
        instance_norm,
        [Case(floats(2, 3, 5, 4), floats(4), floats(4)), Case(floats(2, 3, 5), axis=1, eps=0.1)],
    ),
    Record(
        nn.batch_norm,
        batch_norm,
        [
            Case(floats(2, 3, 4), *RUNNING, floats(4), floats(4), training=True),
            Case(floats(3, 4, 2), *RUNNING, floats(4), floats(4), axis=1, eps=0.1),
            Case(floats(6, 4)),
        ],
    ),
    Record(
        nn.normalize,
        normalize,
        [
            Case(floats(3, 5)),
            Case(floats(3, 5), 1, 0),
            Case(floats(3, 5), 2.5),
            Case(floats(3, 5), np.inf, eps=2.0),
        ],
    ),
    Record(nn.cosine_similarity, cosine_similarity, [Case(floats(3, 1, 5), floats(2, 5))]),
    Record(
        nn.linear,
        lambda x, w, b=0: x @ w + b,
        [Case(floats(2, 3, 4), floats(4, 5), floats(5)), Case(floats(4), floats(4, 2))],
    ),
    Record(
        nn.embedding,
        lambda indices, table, padding_idx=None: table[indices],
        [
            Case(ints(2, 6, low=-5, high=5), floats(5, 3)),
            Case(ints(4, low=0, high=5, dtype="int64"), floats(5, 3), padding_idx=-2).values_only(),
        ],
    ),
    Record(
        nn.rotary_embedding,
        rotary_embedding,
        [
            Case(floats(2, 5, 8)),
            Case(floats(2, 3, 5, 7), ints(2, 1, 5), base=50.0, interleaved=True, width=4),
        ],
        symbolic=False,
    ),
    Record(
        nn.interpolate,
        interpolate,
        [
            Case(floats(2, 3, 5, 2), scale_factor=2),
            Case(floats(1, 3, 5, 2), (7, 2), mode="bilinear"),
            Case(floats(2, 5, 3), 8, mode="linear", align_corners=True),
            Case(ints(1, 5, 4, 2, dtype="uint8", low=0), (3, 7)),
            Case(floats(2, 7, 1), scale_factor=1.5, mode="nearest-exact").values_only(),
        ],
    ),
    Record(nn.lstm, lstm, recurrent_cases(4, (floats(3, 2), floats(3, 2))), build=flat_lstm),
    Record(nn.gru, gru, recurrent_cases(3, floats(3, 2))),
    Record(nn.depth_to_space, depth_to_space, [Case(floats(2, 3, 5, 12), 2)]),
    Record(nn.space_to_depth, space_to_depth, [Case(floats(2, 3, 6, 2), 3)]),
    Record(
        nn.pixel_shuffle, lambda x, n: depth_to_space(x, n, "CRD"), [Case(floats(2, 3, 5, 12), 2)]
    ),
    Record(
        nn.pixel_unshuffle, lambda x, n: space_to_depth(x, n, "CRD"), [Case(floats(2, 3, 6, 2), 3)]
    ),
]
