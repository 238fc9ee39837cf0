"""Users' own shaders, compiled for a device, and the checks on what they are dispatched with.

wgpu finds most bad dispatches only as it encodes, and some never. These checks find them at the
call that makes them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sdgraph.base.dims import ceil_divide
from sdgraph.base.errors import ConfigError, DTypeError, LimitError
from sdgraph.base.shapes import static
from sdgraph.kernels.parse_user_wgsl import Declared, read_declarations
from sdgraph.kernels.templates.user_shader import as_grid
from sdgraph.runtime.device.gpu import Access

if TYPE_CHECKING:
    from sdgraph.runtime.devices import Device

Counts = int | Sequence[int]

_ACCESSES: dict[str, Access] = {
    "read": "read-only-storage",
    "read_write": "storage",
    "uniform": "uniform",
}


class ComputeKernel:
    """A compiled shader, for `Context.dispatch`.

    Attributes:
        bindings: the buffers that it declares, in order. Their access gives the hazards.
        workgroup_size: that of `main`, or None if it takes a WGSL compiler to work it out.
    """

    def __init__(self, device: Device, source: str, name: str) -> None:
        if not isinstance(source, str):
            raise ConfigError(f"a kernel's source must be WGSL text, got {source!r:.80}")
        self.device, self.source, self.name = device, source, name
        self.bindings, self.workgroup_size = read_declarations(source)
        places = [(declared.group, declared.binding) for declared in self.bindings]
        if places != [(0, number) for number in range(len(places))]:
            raise ConfigError(
                f"the bindings of {name} must be 0, 1, 2... of group 0, each once, but as "
                f"(group, binding) they are {places}"
            )
        accesses = tuple(_ACCESSES[declared.access] for declared in self.bindings)
        with device.gpu.locked():
            self.pipeline = device.gpu.pipeline(source, accesses, name)

    def grid(self, threads: Counts | None, workgroups: Counts | None) -> tuple[int, int, int]:
        """The workgroups of a dispatch that is given in one of the two ways."""
        if threads is not None and workgroups is None:
            if self.workgroup_size is None:
                raise ConfigError(
                    f"the workgroup size of {self.name} is not plain integer arithmetic, so "
                    "threads= cannot be divided by it; pass workgroups="
                )
            counts = map(ceil_divide, as_grid(threads, "threads"), self.workgroup_size)
            workgroups = static(tuple(counts))
        elif threads is not None or workgroups is None:
            raise ConfigError("a dispatch needs either threads= or workgroups=, and not both")
        grid, info = as_grid(workgroups), self.device.info
        if max(grid) > info.max_workgroups:
            raise LimitError(
                f"{self.name} needs {grid} workgroups, but {info.name} allows "
                f"{info.max_workgroups} along each axis; use two axes, or larger workgroups"
            )
        return grid

    def uniform_bytes(self, declared: Declared, value: object) -> bytes:
        """A copy of the bytes of a NumPy value, padded as WGSL pads a struct."""
        if not isinstance(value, np.ndarray | np.generic):
            raise DTypeError(
                f"{declared} of {self.name} is a uniform, so it takes a NumPy value such as "
                f"np.float32(0.5), got {value!r:.80}"
            )
        if _would_be_misread(value.dtype, alone=value.size == 1):
            raise DTypeError(
                f"{declared} of {self.name} gets the raw bytes of its value, and WGSL cannot read "
                f"{value.dtype}; use float32, int32 or uint32"
            )
        if not value.dtype.names:
            declared.require_dtype(value.dtype, self.name)
        limit = self.device.gpu.raw.limits["max-uniform-buffer-binding-size"]
        if not 0 < value.nbytes <= limit:
            raise LimitError(
                f"{declared} of {self.name} must have 1 to {limit} bytes, got {value.nbytes}; "
                "use a storage binding"
            )
        return value.tobytes() + bytes(-value.nbytes % 16)

    def __repr__(self) -> str:
        return f"<ComputeKernel {self.name}: {', '.join(each.name for each in self.bindings)}>"


def _would_be_misread(dtype: np.dtype, alone: bool) -> bool:
    """NumPy's default dtypes are too wide. A lone int64 is right, as its low word comes first."""
    if dtype.names:
        return any(_would_be_misread(dtype[name].base, alone=False) for name in dtype.names)
    too_wide = dtype.itemsize > 4 and (dtype.kind == "f" or (dtype.kind in "iu" and not alone))
    return too_wide or dtype.kind in "OU" or not dtype.isnative
