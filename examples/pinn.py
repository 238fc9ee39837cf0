"""A physics-informed network: it learns a damped oscillator from its equation alone.

    u'' + 2 * DAMPING * u' + STIFFNESS * u = 0,    u(0) = 1,    u'(0) = 0

The loss holds the network's first and second derivatives, so training differentiates three times.
"""

import argparse

import numpy as np

import sdgraph as sd

DAMPING, STIFFNESS, END = 0.5, 9.0, 2.0


def exact(t):
    frequency = np.sqrt(STIFFNESS - DAMPING**2)
    wave = np.cos(frequency * t) + DAMPING / frequency * np.sin(frequency * t)
    return np.exp(-DAMPING * t) * wave


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps

    g = sd.Graph(seed=0)
    t = g.placeholder("t", ("points", 1))
    spread = sd.init.normal(std=1.5)
    hidden = sd.tanh(sd.layers.dense(t - END / 2, 32, init=spread, bias_init=spread))
    u = 1 + t * t * sd.layers.dense(hidden, 1)  # meets both initial conditions by its form

    # Each point's u depends on its own t alone, so the gradient of the sum is every derivative.
    du = sd.grad(sd.sum(u), t)
    ddu = sd.grad(sd.sum(du), t)
    loss = sd.mean(sd.square(ddu + 2 * DAMPING * du + STIFFNESS * u))

    trainer = sd.Trainer(loss, sd.optim.Adam(sd.schedules.Cosine(0.03, steps), betas=(0.9, 0.99)))
    for _ in range(steps):
        residual = trainer.step({t: np.linspace(0, END, 64)[:, None]})

    unseen = np.linspace(0, END, 301)[:, None]
    error = np.abs(sd.run(u, {t: unseen}) - exact(unseen)).max()
    print(
        f"mean squared residual {residual:.1e}; largest error from the exact solution {error:.1e}"
    )


if __name__ == "__main__":
    main()
