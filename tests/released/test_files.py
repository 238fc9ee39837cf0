"""What a release saved still opens whole, and a seed still means what it meant."""

from pathlib import Path

import numpy as np
import pytest

import sdgraph as sd
from tests.released import models

FOLDER = Path(__file__).with_name("files") / "version1"


def expected(prefix):
    with np.load(FOLDER / "expected.npz") as archive:
        return {name.removeprefix(prefix): archive[name] for name in archive if prefix in name}


@pytest.mark.parametrize("name", models.CHECKPOINTS)
def test_a_checkpoint_goes_on_as_its_trainer_did(name):
    trainer = sd.Trainer.load(FOLDER / name, device="numpy")
    assert (trainer.epoch, trainer.steps) == (1, 9)
    found, wanted = models.go_on(trainer), expected(f"{name}/")
    assert found.keys() == wanted.keys()
    for key, array in wanted.items():
        np.testing.assert_allclose(found[key], array, rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", models.WEIGHT_FILES)
def test_weights_give_the_results_that_they_gave(name):
    g = models.build(seed=99)
    assert sd.load_weights(g, FOLDER / name, **models.WEIGHT_FILES[name]) == ([], [])
    logits = sd.run(g["logits"], models.data(), device="numpy")
    np.testing.assert_allclose(logits, expected("logits")[""], rtol=1e-5, atol=1e-6)


def test_a_seed_gives_the_bits_that_it_gave():
    found, wanted = models.draws(), expected("draws/")
    assert len(wanted) > 10
    for name, array in wanted.items():
        assert found[f"draws/{name}"].tobytes() == array.tobytes(), name
