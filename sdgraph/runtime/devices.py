"""Devices: a wgpu adapter with a choice of schedule and limits, or NumPy."""

from __future__ import annotations

import functools
import math
import os
import threading
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dtypes import DType, as_dtype, float64, to_array
from sdgraph.base.errors import ConfigError, DeviceError, ShapeError, UnsupportedError
from sdgraph.base.interrupts import Uninterrupted
from sdgraph.base.shapes import as_shape, static
from sdgraph.base.user_location import user_location
from sdgraph.compiler.planning.choose_schedules import Choice
from sdgraph.kernels.codegen.buffer_layout import stored_bytes, to_stored
from sdgraph.runtime.contexts.context import Context
from sdgraph.runtime.contexts.user_kernels import ComputeKernel
from sdgraph.runtime.device import adapters
from sdgraph.runtime.device.arrays import DeviceArray
from sdgraph.runtime.device.commands import Stored
from sdgraph.runtime.device.gpu import Gpu, Stats
from sdgraph.runtime.execution.autotuning import Tuner


class Device:
    """Where executors run. Equal arguments give the same device.

    Args:
        spec: `"wgpu"` for the best adapter; `"auto"` for the same, or NumPy if there is none;
            `"numpy"`; `"wgpu:1"` for the second of `available()`; part of an adapter's name; or an
            open `wgpu.GPUDevice`. Under MPI, the ranks of a host take its best GPUs in turn.
        schedule: `"gpu"` or `"cpu"`, the family of kernels. By default it follows the adapter.
        workgroup_size: the invocations of every generated workgroup.
        limits: `"portable"` imposes WebGPU's default limits, and uses no optional feature.
        tune: try several schedules for each large kernel, and keep the fastest on disk.
        check_nan: for debugging: the first op that gives a NaN fails the run, and is named.
        barriers: with `"explicit"`, each barrier of a plan or a context ends a compute pass, except
            inside loops. `"merged"` leaves all the waiting to wgpu, which is cheaper on the host.
        max_work: in place of `DeviceInfo.max_work`. Lower it if a watchdog kills long work.

    Attributes:
        name: the adapter, its back end and its driver.
        info: what the compiler knows of it.
    """

    _open: ClassVar[dict[Hashable, Any]] = {}
    _opening: ClassVar[threading.RLock] = threading.RLock()
    name: str
    info: DeviceInfo
    check_nan: bool
    choose_schedule: Choice | None
    _gpu: Gpu | None
    _reopen: functools.partial[Self]

    def __new__(
        cls,
        spec: Any = "auto",
        *,
        schedule: str | None = None,
        workgroup_size: int | None = None,
        limits: str | None = None,
        tune: bool = False,
        check_nan: bool = False,
        barriers: str = "explicit",
        max_work: int | None = None,
    ) -> Self:
        if limits not in (None, "portable"):
            raise ConfigError(f"limits must be None or 'portable', got {limits!r}")
        if barriers not in ("explicit", "merged"):
            raise ConfigError(f"barriers must be 'explicit' or 'merged', got {barriers!r}")
        # This refuses bad settings before an adapter is opened.
        DeviceInfo(schedule=schedule or "gpu", max_work=1 if max_work is None else max_work)
        with cls._opening, Uninterrupted():
            target = _resolve(spec)
            options: dict[str, Any] = {
                "schedule": schedule,
                "workgroup_size": workgroup_size,
                "limits": limits,
                "tune": bool(tune),
                "check_nan": bool(check_nan),
                "barriers": barriers,
                "max_work": max_work,
            }
            key = (id(target), *options.values())
            if key not in cls._open:
                self = super().__new__(cls)
                portable = limits == "portable"
                self._connect(target, schedule, workgroup_size, portable, barriers, max_work)
                tuned = tune and self._gpu is not None
                self.choose_schedule = Tuner(self.gpu, self.info).choose if tuned else None
                self.check_nan = bool(check_nan)
                self._reopen = functools.partial(cls, spec, **options)
                cls._open[key] = self
            device: Self = cls._open[key]
            return device

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is made from the arguments. Python's own would overwrite the default device."""
        return self._reopen, ()

    @staticmethod
    def available() -> list[str]:
        """The names of this machine's adapters, best first. The nth is `"wgpu:n"`, from 0."""
        return [adapters.adapter_name(adapter) for adapter in adapters.adapters()]

    def _connect(
        self,
        target: Any,
        schedule: str | None,
        workgroup_size: int | None,
        portable: bool,
        barriers: str,
        max_work: int | None,
    ) -> None:
        if target is None:
            self._gpu = None
            self.info = DeviceInfo("numpy", schedule or "gpu", workgroup_size)
        else:
            opened = hasattr(target, "queue")
            with adapters.lock_for(target.adapter if opened else target):
                raw = target if opened else adapters.open_adapter(target, portable)
                self.info = adapters.describe_device(raw, schedule, workgroup_size, portable)
            self.info = replace(self.info, max_work=max_work or self.info.max_work)
            self._gpu = Gpu(raw, self.info.max_work, explicit_barriers=barriers == "explicit")
        self.name = self.info.name

    @property
    def is_numpy(self) -> bool:
        """Whether it evaluates with NumPy, and runs no shaders."""
        return self._gpu is None

    @property
    def gpu(self) -> Gpu:
        """The runtime's side of the wgpu device. `gpu.raw` is the `wgpu.GPUDevice`."""
        if self._gpu is None:
            raise DeviceError("the NumPy device runs no shaders; use sd.Device('wgpu')")
        return self._gpu

    @property
    def stats(self) -> Stats:
        """A snapshot of the counters. On NumPy they stay at zero."""
        return Stats() if self._gpu is None else self._gpu.stats

    @property
    def memory_budget(self) -> int:
        """The most bytes that may be allocated; more raises `LimitError`. Assign to change it."""
        return self.gpu.memory.budget

    @memory_budget.setter
    def memory_budget(self, nbytes: int) -> None:
        if not isinstance(nbytes, int | float) or not 1 <= nbytes < math.inf:
            raise ConfigError(f"memory_budget must be a positive number of bytes, got {nbytes!r}")
        self.gpu.memory.budget = int(nbytes)

    def array(self, data: ArrayLike, dtype: DTypeLike | None = None) -> DeviceArray:
        """A copy of `data` on this device. With no dtype, wide numbers are narrowed to 32 bits."""
        array = to_array(data, dtype)
        if self._gpu is None:
            return DeviceArray(self, array.copy())
        with self._gpu.locked():
            result = self.zeros(array.shape, array.dtype)
            self._gpu.write(result.stored.buffer, to_stored(array))
        return result

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = "float32") -> DeviceArray:
        """An array of zeros on this device."""
        sizes, kind = as_shape(shape), as_dtype(dtype)
        if not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise ShapeError(f"the sizes of a device array must be ints of at least 0, got {sizes}")
        if self._gpu is None:
            return DeviceArray(self, np.zeros(static(sizes), kind))
        return DeviceArray(self, self._allocate(static(sizes), kind))

    def kernel(self, source: str, *, name: str = "kernel") -> ComputeKernel:
        """Compile WGSL for a context. Its entry point is `main`, and its bindings are group 0's."""
        return ComputeKernel(self, source, name)

    def context(self, *, auto_barriers: bool = False) -> Context:
        """A `with` block whose dispatches, copies and runs are submitted as it ends."""
        return Context(self, auto_barriers)

    def _allocate(self, shape: tuple[int, ...], dtype: DType) -> Stored:
        if dtype == float64:
            raise UnsupportedError("WebGPU has no float64; use float32, or the NumPy device")
        with self.gpu.locked():
            return Stored(self.gpu.allocate(stored_bytes(math.prod(shape), dtype)), shape, dtype)

    def __repr__(self) -> str:
        schedule = "" if self.is_numpy else f"; {self.info.schedule} schedule"
        given = self._reopen.keywords.items()
        options = "".join(
            f", {k}={v!r}" for k, v in given if v and k != "schedule" and v != "explicit"
        )
        return f"<Device: {self.name}{schedule}{options}>"


def as_device(device: Any) -> Device:
    """The device for a `device=` argument. None means `SDGRAPH_DEVICE`, or else `"auto"`."""
    if isinstance(device, Device):
        return device
    return Device(os.environ.get("SDGRAPH_DEVICE") or "auto" if device is None else device)


def _resolve(spec: Any) -> Any:
    """The adapter or open wgpu device that `spec` means, or None for NumPy."""
    if not isinstance(spec, str):
        if not hasattr(spec, "create_compute_pipeline"):
            raise ConfigError(f"a device's spec must be a name or a wgpu.GPUDevice, got {spec!r}")
        return spec
    if spec == "auto" and not adapters.adapters():
        _warn_of_fallback()
        return None
    return None if spec == "numpy" else adapters.find_adapter("wgpu" if spec == "auto" else spec)


@functools.cache
def _warn_of_fallback() -> None:
    message = f"wgpu found no adapter, so sdgraph runs on NumPy; {adapters.DRIVER_ADVICE}"
    warnings.warn_explicit(message, RuntimeWarning, *user_location())
