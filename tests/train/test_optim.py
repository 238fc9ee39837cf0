import numpy as np
import pytest
from numpy.testing import assert_allclose

import sdgraph as sd
from tests.train.networks import make_data, make_trainer, weights

DEFAULTS = ["SGD", "Adam", "AdamW", "Adamax", "NAdam", "RMSprop", "Adagrad", "Adadelta"]
OTHERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adam", {"lr": 0.01, "betas": (0.0, 0.5), "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.5}),
    ("Adamax", {"betas": (0.5, 0.8), "weight_decay": 0.1}),
    ("NAdam", {"momentum_decay": 0.5, "weight_decay": 0.1}),
    ("NAdam", {"weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.1, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.5, "weight_decay": 0.1}),
]


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "settings", "device"),
    [(name, {}, "wgpu") for name in DEFAULTS] + [(*case, "numpy") for case in OTHERS],
)
def test_twenty_steps_match_pytorch(name, settings, device):
    import torch

    trainer = make_trainer(getattr(sd.optim, name)(**settings), device=device)
    tensors = [torch.tensor(w.value, requires_grad=True) for w in trainer.parameters]
    optimizer = getattr(torch.optim, name)(tensors, **settings)
    w1, b1, w2, b2 = tensors
    for seed in range(20):
        data = make_data(seed=seed)
        logits = torch.tanh(torch.tensor(data["x"]) @ w1 + b1) @ w2 + b2
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(data["y"]).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert trainer.step(data) == pytest.approx(loss.item(), abs=1e-5)
    expected = np.concatenate([tensor.detach().numpy().ravel() for tensor in tensors])
    assert_allclose(weights(trainer), expected, rtol=0, atol=1e-5)


@pytest.mark.kernels
def test_every_optimiser_gives_the_same_on_the_device_as_with_numpy():
    def train(device):
        g = sd.Graph()
        x = g.placeholder("x", (5,))
        groups = [
            (g.parameter(f"w{n}", value=np.linspace(-1, 1, 5)), getattr(sd.optim, name)(**settings))
            for n, (name, settings) in enumerate(OTHERS)
        ]
        loss = sd.sum(sd.square(sum(g.parameters) - x))
        trainer = sd.Trainer(loss, groups, device=device)
        for feed in np.random.default_rng(0).normal(size=(5, 5)):
            trainer.step({x: feed})
        return [w.value for w in g.parameters]

    assert_allclose(train("wgpu"), train("numpy"), rtol=0, atol=1e-5)


@pytest.mark.kernels
def test_adams_first_steps_have_the_size_of_its_rate(g):
    w = g.parameter("w", value=0.0)
    trainer = sd.Trainer(3 * w, sd.optim.Adam(1.0))
    for count in (1, 2, 3):
        trainer.step()
        assert w.value == pytest.approx(-count, rel=2e-6)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: sd.optim.SGD(-1), "lr"),
        (lambda: sd.optim.SGD(float("nan")), "lr"),
        (lambda: sd.optim.SGD("fast"), "lr"),
        (lambda: sd.optim.SGD(nesterov=True), "nesterov"),
        (lambda: sd.optim.Adam(betas=(0.9, 1)), "betas"),
        (lambda: sd.optim.AdamW(weight_decay=-1), "weight_decay"),
        (lambda: sd.schedules.Cosine(0.1, 0), "steps"),
        (lambda: sd.schedules.Step(0.1, 1, gamma=0), "gamma"),
    ],
)
def test_a_bad_field_is_named(make, field):
    with pytest.raises(sd.ConfigError, match=field):
        make()


SCHEDULES = {
    sd.schedules.Step(1, 3, 0.5): [1, 1, 1, 0.5, 0.5, 0.5, 0.25],
    sd.schedules.Exponential(1, 0.25, steps=2): [0.5**n for n in range(7)],
    sd.schedules.Cosine(1, 3, final=0.2): [1, 0.8, 0.4, 0.2, 0.2, 0.2, 0.2],
    sd.schedules.Warmup(1, 4): [0.25, 0.5, 0.75, 1, 1, 1, 1],
    sd.schedules.Warmup(sd.schedules.Cosine(1, 2), 2): [0.5, 1, 1, 0.5, 0, 0, 0],
    sd.schedules.OneCycle(1, 6, 0.5, 2, 2.5): [0.5, 0.75, 1, 0.8, 0.4, 0.2, 0.2],
}


@pytest.mark.kernels
def test_schedules_change_the_rate_with_no_recompile(g):
    groups = [(g.parameter(f"w{n}", value=0.0), sd.optim.SGD(lr)) for n, lr in enumerate(SCHEDULES)]
    trainer = sd.Trainer(-sum(g.parameters), groups)
    rates, pipelines = [], set()
    for _ in range(7):
        trainer.step()
        rates.append([w.value for w in g.parameters])
        pipelines.add(trainer.device.stats.pipelines)
    assert len(pipelines) == 1
    assert_allclose(np.diff(rates, axis=0, prepend=0).T, list(SCHEDULES.values()), atol=2e-6)


def test_a_schedule_can_be_called():
    for schedule, rates in SCHEDULES.items():
        assert_allclose([schedule(n) for n in range(7)], rates, atol=1e-12)


@pytest.mark.peers
@pytest.mark.parametrize("total", [3, 25])
def test_one_cycle_matches_pytorch(total):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total)
    for count in range(total):
        assert sd.schedules.OneCycle(0.1, total)(count) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
