"""Solves Poisson's equation on a square by conjugate gradients, in a loop on the device.

The loop is compiled once for any grid, and the device itself decides when it has converged.
"""

import numpy as np

import sdgraph as sd


def laplacian(xp, u):
    """Minus the five-point Laplacian, with zeros outside the grid."""
    around = xp.pad(u, 1)
    return 4 * u - around[:-2, 1:-1] - around[2:, 1:-1] - around[1:-1, :-2] - around[1:-1, 2:]


def solve(b, tolerance):
    def unconverged(state):
        return state[3] > tolerance**2 * start

    def step(state):
        u, residual, direction, size, count = state
        image = laplacian(sd, direction)
        length = size / sd.sum(direction * image)
        residual = residual - length * image
        new_size = sd.sum(residual * residual)
        turned = residual + new_size / size * direction
        return u + length * direction, residual, turned, new_size, count + 1

    start = sd.sum(b * b)
    u, *_, count = sd.while_loop(unconverged, step, (sd.zeros_like(b), b, b, start, 0))
    return u, count


def main():
    b = sd.Graph().placeholder("b", ("rows", "columns"))
    solver = sd.Executor(solve(b, tolerance=1e-5))
    for size in (16, 48):
        source = np.random.default_rng(0).normal(size=(size, size))
        u, count = solver.run({b: source})
        residual = np.linalg.norm(laplacian(np, u) - source) / np.linalg.norm(source)
        print(f"{size} x {size}: {count} iterations, relative residual {residual:.1e}")


if __name__ == "__main__":
    main()
