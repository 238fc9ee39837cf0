"""Values and gradients of activations, norms, resizing, losses and recurrence, by PyTorch."""

from functools import partial

import numpy as np
import pytest

import sdgraph as sd
from tests.ops.record import Built, Case, Record, all_records, assert_close, floats

pytestmark = pytest.mark.peers

RECORDS = {r.name: r for family in ("nn", "losses") for r in all_records()[family]}
KINKS = Case(np.float32([-6, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 20, -100, 100]))

ACTIVATIONS = [
    "relu",
    "relu6",
    "logsigmoid",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "elu",
    "celu",
    "selu",
    "softplus",
    "mish",
    "softsign",
    "tanhshrink",
    "hardshrink",
    "softshrink",
    "silu",
    "gelu",
]
ALONG_AN_AXIS = ["glu", "softmax", "log_softmax", "softmin", "cosine_similarity"]


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def compare(torch, function, theirs, case, device="wgpu"):
    """The outputs, and the gradients of their weighted sum for every float argument."""
    built, leaves = Built(Record(function, theirs, [case]), case), []
    outputs = built.with_gradients()
    ours = sd.run(outputs, built.feeds, device=device)

    def tensor(array):
        if array.dtype.kind != "f":
            return torch.tensor(array.astype("int64"))
        leaves.append(torch.tensor(array.astype("float64"), requires_grad=True))
        return leaves[-1]

    expected = case.call(theirs, tensor)
    if built.differentiable:
        weights = [torch.tensor(v) for name, v in built.feeds.items() if name.startswith("weight")]
        expected += torch.autograd.grad(expected, leaves, weights)
    for result, wanted in zip(ours, expected, strict=True):
        assert_close(result, wanted.detach().numpy())


def channels_first(function):
    return lambda x, *args, **kwargs: function(x.movedim(-1, 1), *args, **kwargs).movedim(1, -1)


@pytest.mark.parametrize("name", [*ACTIVATIONS, "threshold"])
def test_activations(torch, name):
    record = RECORDS[name]
    for case in [record.cases[-1], *([KINKS] if name in ACTIVATIONS else [])]:
        compare(torch, record.function, getattr(torch.nn.functional, name), case)


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_functions_along_an_axis(torch, name):
    record, theirs = RECORDS[name], getattr(torch.nn.functional, name)
    compare(torch, record.function, lambda *arrays: theirs(*arrays, dim=-1), record.cases[0])


IMAGE, CHANNELS, TABLE = floats(2, 5, 7, 4), floats(4), floats(6, 4)
ON_IMAGES = [
    ("prelu", Case(IMAGE, CHANNELS)),
    ("group_norm", Case(IMAGE, 2, CHANNELS, CHANNELS)),
    ("instance_norm", Case(IMAGE, weight=CHANNELS, bias=CHANNELS)),
    ("batch_norm", Case(IMAGE, None, None, CHANNELS, CHANNELS, training=True)),
    ("normalize", Case(IMAGE, 3.0)),
    ("pixel_shuffle", Case(floats(2, 3, 5, 12), 2)),
    ("pixel_unshuffle", Case(floats(2, 4, 6, 3), 2)),
]
RESIZES = [
    *(
        Case(IMAGE, mode=mode, **target)
        for mode in ("nearest", "nearest-exact", "bilinear")
        for target in ({"size": (8, 3)}, {"scale_factor": (1.5, 0.75)}, {"scale_factor": 3})
    ),
    Case(IMAGE, (1, 9), mode="bilinear", align_corners=True),
    Case(IMAGE, scale_factor=1.5, mode="bilinear", align_corners=True),
    Case(IMAGE, scale_factor=(1.125, 1.5), mode="bilinear"),
    Case(floats(1, 2, 3, 4, 2), (3, 2, 7), mode="trilinear"),
]


@pytest.mark.parametrize(("name", "case"), ON_IMAGES, ids=[name for name, _ in ON_IMAGES])
def test_functions_of_images(torch, name, case):
    compare(torch, getattr(sd.nn, name), channels_first(getattr(torch.nn.functional, name)), case)


@pytest.mark.parametrize("case", RESIZES)
def test_interpolate(torch, case):
    theirs = channels_first(torch.nn.functional.interpolate)
    compare(torch, sd.nn.interpolate, theirs, case, device="numpy")


def test_functions_of_rows(torch):
    functional = torch.nn.functional
    for ours, theirs, case in (
        (
            sd.nn.layer_norm,
            lambda x, *affine: functional.layer_norm(x, (4,), *affine),
            Case(IMAGE, CHANNELS, CHANNELS),
        ),
        (sd.nn.rms_norm, lambda x, w: functional.rms_norm(x, (4,), w), Case(IMAGE, CHANNELS)),
        (sd.nn.embedding, functional.embedding, Case(np.int32([1, 5, 1, 2]), TABLE, padding_idx=2)),
    ):
        compare(torch, ours, theirs, case)


def test_running_statistics(torch, g, rng):
    y, module = sd.layers.batch_norm(g.placeholder("x", ("n", 3, 4))), torch.nn.BatchNorm1d(4)
    for training in (True, True, False):
        x = rng.normal(1, 2, (5, 3, 4)).astype("float32")
        expected = channels_first(module.train(training))(torch.tensor(x))
        assert_close(sd.run(y, {"x": x}, training=training), expected.detach().numpy())
    assert_close(g["batch_norm/running_var"].value, module.running_var.numpy())


SCORES, CHANCES = floats(5, 4), floats(5, 4, low=0.05, high=0.95)
LABELS, WEIGHTS = np.int32([2, 0, 1, 1, 3]), [0.5, 2.0, 0.0, 1.5]
LOSSES = [
    ("mse_loss", Case(SCORES, SCORES), {}),
    ("l1_loss", Case(SCORES, SCORES), {}),
    ("huber_loss", Case(SCORES, SCORES, delta=0.7), {}),
    ("smooth_l1_loss", Case(SCORES, SCORES, beta=0.7), {}),
    ("cosine_embedding_loss", Case(SCORES, SCORES, np.int32([1, -1, -1, 1, -1]), margin=0.1), {}),
    ("cross_entropy", Case(SCORES, LABELS), {}),
    (
        "cross_entropy",
        Case(SCORES, LABELS, ignore_index=1, label_smoothing=0.2),
        {"weight": WEIGHTS},
    ),
    ("cross_entropy", Case(SCORES, CHANCES, label_smoothing=0.2), {"weight": WEIGHTS}),
    ("nll_loss", Case(SCORES, LABELS, ignore_index=3), {"weight": WEIGHTS}),
    ("binary_cross_entropy", Case(CHANCES, CHANCES), {"weight": WEIGHTS}),
    ("binary_cross_entropy_with_logits", Case(SCORES, CHANCES), {"pos_weight": WEIGHTS}),
    ("kl_div", Case(SCORES, CHANCES), {}),
    ("kl_div", Case(SCORES, SCORES, log_target=True), {}),
]


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("name", "case", "fixed"), LOSSES, ids=[row[0] for row in LOSSES])
def test_losses(torch, name, case, fixed, reduction):
    tensors = {key: torch.tensor(value).double() for key, value in fixed.items()}
    ours = partial(getattr(sd.losses, name), reduction=reduction, **fixed)
    theirs = partial(getattr(torch.nn.functional, name), reduction=reduction, **tensors)
    compare(torch, ours, theirs, case, device="wgpu" if reduction == "mean" else "numpy")


def recurrent_module(torch, kind, *parameters, **settings):
    """PyTorch's layer as a function of its input. Each direction has the same parameters."""
    (features, _), (units, _) = parameters[0].shape, parameters[1].shape
    module = getattr(torch.nn, kind)(features, units, batch_first=True, **settings).double()
    names = [name for name, _ in module.named_parameters()]
    values = dict(zip(names, [p.t().clone() for p in parameters * 2], strict=False))
    return lambda *inputs: torch.func.functional_call(module, values, inputs)


def recurrent_parameters(gates):
    shapes = [(3, 4 * gates), (4, 4 * gates), (4 * gates,), (4 * gates,)]
    return [floats(*shape, low=-0.6, high=0.7) for shape in shapes]


def test_an_lstm_over_200_steps(torch):
    def ours(x, h, c, *parameters):
        y, state = sd.nn.lstm(x, *parameters, state=(h, c))
        return y, *state

    def theirs(x, h, c, *parameters):
        y, (h, c) = recurrent_module(torch, "LSTM", *parameters)(x, (h[None], c[None]))
        return y, h[0], c[0]

    case = Case(floats(2, 200, 3), floats(2, 4), floats(2, 4), *recurrent_parameters(4))
    compare(torch, ours, theirs, case)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_gru_with_lengths(torch, reverse):
    rnn = torch.nn.utils.rnn

    def theirs(x, *parameters, lengths, reverse):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y, h = recurrent_module(torch, "GRU", *parameters, bidirectional=True)(packed)
        return rnn.pad_packed_sequence(y, batch_first=True)[0].chunk(2, -1)[reverse], h[
            int(reverse)
        ]

    settings = {"lengths": np.int32([2, 6, 5]), "reverse": reverse}
    case = Case(floats(3, 6, 3), *recurrent_parameters(3), **settings)
    compare(torch, sd.nn.gru, theirs, case, device="numpy")
