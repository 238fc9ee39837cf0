"""Whole shaders that users write, as kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.errors import ConfigError
from sdgraph.base.shapes import ArrayType
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.kernel import Kernel, Launch
from sdgraph.kernels.codegen.values import Tensor
from sdgraph.kernels.parse_user_wgsl import read_declarations

#: What a plan shows for a workgroup size that only the WGSL compiler can work out.
_UNKNOWN = (0, 0, 0)


@dataclass(frozen=True)
class Shader:
    """A compute shader in WGSL, and the workgroups to run it with.

    Its entry point is `main`. Its bindings are in group 0: the op's inputs as `read` storage, then
    its outputs as `read_write` storage. The outputs start with arbitrary contents, so it must write
    every element.
    """

    source: str
    workgroups: tuple[int, int, int]

    def __post_init__(self) -> None:
        if not isinstance(self.source, str):
            raise ConfigError(f"source must be WGSL text, got {self.source!r}")
        object.__setattr__(self, "workgroups", as_grid(self.workgroups))


def as_grid(workgroups: int | Sequence[int], what: str = "workgroups") -> tuple[int, int, int]:
    """One to three counts, as three."""
    counts = list(workgroups) if isinstance(workgroups, Sequence) else [workgroups]
    if not 1 <= len(counts) <= 3 or not all(isinstance(n, Integral) and n >= 0 for n in counts):
        raise ConfigError(f"{what} must be one to three counts, got {workgroups!r}")
    x, y, z, *_ = (*map(int, counts), 1, 1)
    return x, y, z


@dataclass(eq=False)
class UserKernel(Kernel[Shader]):
    """Asks `write` for a shader whenever the sizes change."""

    name: str
    write: Callable[[list[ArrayType], list[ArrayType]], Shader]
    input_types: Sequence[ArrayType]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> Shader:
        inputs, outputs = (
            [ArrayType(tuple(map(sizes.exactly, array.shape)), array.dtype) for array in arrays]
            for arrays in (self.input_types, self.outputs)
        )
        shader = self.write(inputs, outputs)
        if not isinstance(shader, Shader):
            raise ConfigError(f"{self.name}: shader() must return an sd.Shader, got {shader!r:.80}")
        return shader

    def launches(self, schedule: Shader) -> list[Launch]:
        reads, writes = tuple(self.inputs), tuple(self.outputs)
        buffers, size = read_declarations(schedule.source)
        for buffer in buffers:
            number = buffer.binding
            access = "read" if number < len(reads) else "read_write"
            if buffer.group or number >= len(reads + writes) or buffer.access != access:
                raise ConfigError(
                    f"the shader of {self.name} must bind, in group 0, its {len(reads)} inputs as "
                    f"`read` storage and then its {len(writes)} outputs as `read_write` storage, "
                    f"but {buffer} of group {buffer.group} is `{buffer.access}`"
                )
            buffer.require_dtype((reads + writes)[number].dtype, self.name)
        return [Launch(schedule.source, reads, writes, (), schedule.workgroups, size or _UNKNOWN)]
