"""Whole shaders that users write, as kernels."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Sizes
from sdgraph.base.errors import ConfigError
from sdgraph.base.shapes import ArrayType, evaluate_shape
from sdgraph.kernels.kernel import Kernel, Launch
from sdgraph.kernels.values import Tensor


@dataclass(frozen=True)
class Shader:
    """A compute shader in WGSL, and the workgroups to run it with.

    Its entry point is `main`. Its bindings are in group 0: the op's inputs as `read` storage, then
    its outputs as `read_write` storage.
    """

    source: str
    workgroups: tuple[int, int, int]

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            raise ConfigError(f"source must be WGSL text, got {self.source!r}")
        object.__setattr__(self, "workgroups", as_grid(self.workgroups))


def as_grid(workgroups: int | Sequence[int]) -> tuple[int, int, int]:
    """One to three counts of workgroups, as three."""
    counts = list(workgroups) if isinstance(workgroups, Sequence) else [workgroups]
    if not 1 <= len(counts) <= 3 or not all(isinstance(n, Integral) and n >= 0 for n in counts):
        raise ConfigError(f"workgroups must be one to three counts, got {workgroups!r}")
    x, y, z, *_ = (*map(int, counts), 1, 1)
    return x, y, z


def declared_workgroup_size(source: str) -> tuple[int, int, int]:
    """The sizes in a shader's `@workgroup_size`."""
    match = re.search(r"@workgroup_size\(([^)]*)\)", source)
    return as_grid([int(n) for n in re.findall(r"\d+", match[1])] or [1] if match else [1])


@dataclass(eq=False)
class UserKernel(Kernel[Shader]):
    """Asks `write` for a shader whenever the sizes change."""

    write: Callable[[list[ArrayType], list[ArrayType]], Shader]
    input_types: Sequence[ArrayType]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def schedule(self, device: DeviceInfo, sizes: Sizes) -> Shader:
        inputs, outputs = (
            [ArrayType(evaluate_shape(array.shape, sizes), array.dtype) for array in arrays]
            for arrays in (self.input_types, self.outputs)
        )
        shader = self.write(inputs, outputs)
        if not isinstance(shader, Shader):
            raise ConfigError(f"an op's shader() must return an sd.Shader, got {shader!r}")
        return shader

    def launches(self, schedule: Shader) -> list[Launch]:
        size = declared_workgroup_size(schedule.source)
        reads, writes = tuple(self.inputs), tuple(self.outputs)
        return [Launch(schedule.source, reads, writes, (), schedule.workgroups, size)]
