"""A device's limits and preferences as plain data: all that the compiler knows of it."""

from dataclasses import dataclass

from sdgraph.base.errors import ConfigError


@dataclass(frozen=True)
class DeviceInfo:
    """What a plan is compiled for. The defaults are WebGPU's, which every adapter meets.

    Attributes:
        schedule: the family of kernels, `"gpu"` or `"cpu"`.
        workgroup_size: the invocations of every generated workgroup, or None to choose by kernel.
        subgroup_size: the invocations that run in lockstep, or 0 where that is not fixed.
    """

    name: str = "WebGPU defaults"
    schedule: str = "gpu"
    workgroup_size: int | None = None
    subgroup_size: int = 0
    max_storage_buffers: int = 8
    max_binding_bytes: int = 128 << 20
    max_workgroup_bytes: int = 16 << 10
    max_workgroup_size: int = 256
    max_workgroups: int = 65535

    def __post_init__(self) -> None:
        if self.schedule not in ("gpu", "cpu"):
            raise ConfigError(f"schedule must be 'gpu' or 'cpu', got {self.schedule!r}")
        size = self.workgroup_size
        if size is not None and (type(size) is not int or not 1 <= size <= self.max_workgroup_size):
            raise ConfigError(
                f"workgroup_size must be an int from 1 to {self.max_workgroup_size}, got {size!r}"
            )
