"""Heat spreading over a ring-shaped plate, as a chain of user shaders in one submission.

python examples/heat.py

A graph measures the plate between the dispatches, on the same arrays.
"""

import numpy as np

import sdgraph as sd

DIFFUSE = """
struct Plate { width: u32, height: u32, rate: f32 }

@group(0) @binding(0) var<storage, read> before: array<f32>;
@group(0) @binding(1) var<storage, read_write> after: array<f32>;
@group(0) @binding(2) var<uniform> plate: Plate;

// The left and right edges are joined. The top and bottom are insulated.
fn at(x: u32, y: i32) -> f32 {
    return before[u32(clamp(y, 0, i32(plate.height) - 1)) * plate.width + x % plate.width];
}

@compute @workgroup_size(8, 8)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if (id.x >= plate.width || id.y >= plate.height) { return; }
    let x = id.x + plate.width;
    let y = i32(id.y);
    let around = at(x - 1u, y) + at(x + 1u, y) + at(x, y - 1) + at(x, y + 1);
    after[id.y * plate.width + id.x] = at(x, y) + plate.rate * (around - 4.0 * at(x, y));
}
"""
PLATE = np.dtype([("width", "u4"), ("height", "u4"), ("rate", "f4")])


def simulate(start, steps, rate=0.2, every=250):
    """The temperatures after `steps` steps, and the peak after every `every` of them."""
    device = sd.Device("wgpu")
    diffuse = device.kernel(DIFFUSE, name="diffuse")
    height, width = start.shape
    plate = np.array((width, height, rate), PLATE)
    before, after = device.array(start), device.zeros(start.shape)

    temperatures = sd.Graph().placeholder("temperatures", start.shape)
    measure = sd.Executor(sd.max(temperatures), device=device)

    peaks = []
    with device.context() as ctx:
        for step in range(1, steps + 1):
            ctx.dispatch(diffuse, [before, after, plate], threads=(width, height))
            ctx.barrier(before, after)
            before, after = after, before
            if step % every == 0:
                peaks.append(ctx.run(measure, {temperatures: before}))
    return before.numpy(), [float(peak) for peak in peaks]


def main():
    start = np.zeros((36, 90), np.float32)
    start[4:16, 2:14] = 100
    end, peaks = simulate(start, steps=1000)
    for row in end[::3]:
        print("".join(" .:-=+*#%@"[int(9.99 * cell / end.max())] for cell in row))
    print("peaks:", ", ".join(f"{peak:.1f}" for peak in peaks))
    print(f"heat: {start.sum():.0f} before, {end.sum():.0f} after")


if __name__ == "__main__":
    main()
