import runpy
from pathlib import Path

import numpy as np

import sdgraph as sd

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "heat.py"))


def test_the_plate_matches_numpy_after_one_submission(rng):
    plate = rng.uniform(0, 100, (11, 19))
    device = sd.Device("wgpu")
    submits = device.stats.submits
    end, peaks = EXAMPLE["simulate"](plate, steps=15, rate=0.2, every=5)
    assert device.stats.submits - submits == 1 + 4  # and one for each array that is read

    history = []
    for _ in range(15):
        padded = np.pad(plate, ((1, 1), (0, 0)), mode="edge")
        around = padded[:-2] + padded[2:] + np.roll(plate, 1, 1) + np.roll(plate, -1, 1)
        plate = plate + 0.2 * (around - 4 * plate)
        history.append(plate.max())
    np.testing.assert_allclose(end, plate, rtol=1e-5)
    np.testing.assert_allclose(peaks, history[4::5], rtol=1e-5)


def test_the_example_keeps_its_heat(capsys):
    EXAMPLE["main"]()
    assert "14400 before, 14400 after" in capsys.readouterr().out
