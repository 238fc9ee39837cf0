"""One custom op of each kind, checked, trained with, saved and loaded.

python examples/custom_ops.py
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import sdgraph as sd


@dataclass(frozen=True)
class SoftClipConfig(sd.Config):
    limit: float = 1.0

    def __post_init__(self):
        super().__post_init__()
        self.require("limit", self.limit > 0, "positive")


@sd.register_op("example.soft_clip")
class SoftClip(sd.Op):
    """A composite. Its dtypes, its shapes and its gradient follow from the expansion."""

    config: SoftClipConfig

    def expand(self, x):
        return [self.config.limit * sd.tanh(x / self.config.limit)]


@dataclass(frozen=True)
class SquareplusConfig(sd.Config):
    bend: float = 4.0


@sd.register_op("example.squareplus")
class Squareplus(sd.ElementwiseOp):
    """A WGSL expression, which fuses with its neighbours. It is a smooth ReLU."""

    config: SquareplusConfig

    def expression(self, x):
        return f"0.5 * ({x} + sqrt({x} * {x} + {self.config.bend}))"

    def reference(self, x):
        return [0.5 * (x + np.sqrt(x * x + self.config.bend))]

    def gradient(self, inputs, outputs, cotangents):
        (x,), (y,), (dy,) = inputs, outputs, cotangents
        return [dy * y / (2 * y - x)]


@dataclass(frozen=True)
class RowDistanceConfig(sd.Config):
    epsilon: float = 1e-6


@sd.register_op("example.row_distance")
class RowDistance(sd.Op):
    """A whole shader: the distance from each row of `b` to that of `a`, and the direction."""

    config: RowDistanceConfig

    def infer_dtypes(self, a, b):
        if not a == b == np.float32:
            raise sd.DTypeError(f"both inputs must be float32, got {a} and {b}")
        return [a, a]

    def infer_shapes(self, a, b):
        if not len(a) == len(b) == 2:
            raise sd.ShapeError(f"both inputs must be matrices, got shapes {a} and {b}")
        rows = sd.require_equal(a[0], b[0], "the inputs' rows")
        columns = sd.require_equal(a[1], b[1], "the inputs' columns")
        return [(rows, 1), (rows, columns)]

    def shader(self, inputs, outputs):
        rows, columns = inputs[0].shape
        # The text does not mention the rows, so a new batch size compiles nothing.
        source = f"""
            @group(0) @binding(0) var<storage, read> a: array<f32>;
            @group(0) @binding(1) var<storage, read> b: array<f32>;
            @group(0) @binding(2) var<storage, read_write> distances: array<f32>;
            @group(0) @binding(3) var<storage, read_write> directions: array<f32>;

            @compute @workgroup_size(64)
            fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
                if (id.x >= arrayLength(&distances)) {{ return; }}
                let start = id.x * {columns}u;
                var total = f32({self.config.epsilon});
                for (var i = start; i < start + {columns}u; i++) {{
                    total += (a[i] - b[i]) * (a[i] - b[i]);
                }}
                distances[id.x] = sqrt(total);
                for (var i = start; i < start + {columns}u; i++) {{
                    directions[i] = (a[i] - b[i]) / sqrt(total);
                }}
            }}
        """
        return sd.Shader(source, workgroups=((rows + 63) // 64, 1, 1))

    def reference(self, a, b):
        distances = np.sqrt(np.sum((a - b) ** 2, axis=1, keepdims=True) + self.config.epsilon)
        return [distances, (a - b) / distances]

    def gradient(self, inputs, outputs, cotangents):
        (distances, directions), (d_distances, d_directions) = outputs, cotangents
        along = sd.sum(d_directions * directions, axis=1, keepdims=True)
        d_a = d_distances * directions + (d_directions - along * directions) / distances
        return [d_a, -d_a]


def main():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 64, 2)).astype(np.float32)
    sd.testing.check_op(SoftClip(limit=2.0), a)
    sd.testing.check_op(Squareplus(bend=1.0), a)
    sd.testing.check_op(RowDistance(), a, b)

    g = sd.Graph(seed=0)
    x, target = g.placeholder("x", ("batch", 2)), g.placeholder("target", ("batch", 2))
    hidden = Squareplus(bend=1.0)(x @ g.parameter("w1", (2, 16)))
    y = g.apply("example.soft_clip", hidden @ g.parameter("w2", (16, 2)), limit=4.0)
    distances, _ = RowDistance()(y, target)
    loss = sd.mean(distances).rename("loss")

    gradients = sd.grad(loss, {w: w for w in g.parameters})
    step = sd.Executor(loss, updates={w: w - 0.05 * dw for w, dw in gradients.items()})
    feeds = {"x": a, "target": a[:, ::-1] * [1, -1]}  # a quarter turn
    first, last = step.run(feeds), step.run(feeds, repeat=200)
    print(f"the mean distance fell from {first:.3f} to {last:.3f}")

    with tempfile.TemporaryDirectory() as folder:
        sd.save(g, Path(folder) / "turn.sdg")
        loaded = sd.run(sd.load(Path(folder) / "turn.sdg")["loss"], feeds)
    print(f"saved and loaded, it is {loaded:.3f}")
    return first, sd.run(loss, feeds), loaded


if __name__ == "__main__":
    main()
