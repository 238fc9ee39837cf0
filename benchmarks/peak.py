"""The adapter's own limits, from two hand-written shaders: multiply-adds, and a copy."""

import time
from typing import NamedTuple

import sdgraph as sd

_INVOCATIONS, _ROUNDS, _CHAINS = 1 << 16, 512, 12
_MULTIPLY_ADD = f"""
@group(0) @binding(0) var<storage, read_write> data: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
    let x = data[id.x];
    {" ".join(f"var a{n} = x + {n}.0;" for n in range(_CHAINS))}
    for (var round = 0; round < {_ROUNDS // 8}; round++) {{
        {" ".join(f"a{n} = fma(a{n}, x, x);" for n in list(range(_CHAINS)) * 8)}
    }}
    data[id.x] = {" * ".join(f"a{n}" for n in range(_CHAINS))};
}}"""
_COPIED = 1 << 23
_COPY = """
@group(0) @binding(0) var<storage, read> source: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read_write> copy: array<vec4<f32>>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) { copy[id.x] = source[id.x]; }"""


class Peak(NamedTuple):
    """An adapter's FLOP/s and bytes/s, and the bytes/s of a fused elementwise chain on it."""

    flops: float
    bandwidth: float
    chain: float


def measure() -> Peak:
    """The best of a few runs of each shader."""
    device = sd.Device("wgpu")
    marker = device.zeros(1)

    def best(source: str, arrays: list[sd.DeviceArray], threads: int) -> float:
        kernel, times = device.kernel(source), []
        for _ in range(8):
            start = time.perf_counter()
            with device.context(auto_barriers=True) as context:
                for _ in range(4):
                    context.dispatch(kernel, arrays, threads=threads)
            marker.numpy()
            times.append((time.perf_counter() - start) / 4)
        return min(times)

    g = sd.Graph()
    x = g.parameter("x", (_COPIED,))
    (chain,) = sd.Executor(sd.nn.relu(x * 2 + 1) * x - 3, device=device).plan().dispatches
    arithmetic = best(_MULTIPLY_ADD, [device.zeros(_INVOCATIONS)], _INVOCATIONS)
    arrays = [device.zeros(_COPIED), device.zeros(_COPIED)]
    copying, chaining = (best(source, arrays, _COPIED // 4) for source in (_COPY, chain.wgsl))
    flops = 2 * _INVOCATIONS * _ROUNDS * _CHAINS
    return Peak(flops / arithmetic, 8 * _COPIED / copying, 8 * _COPIED / chaining)
