"""Schedules each kernel for concrete sizes, and checks its shaders against the device's limits."""

from collections.abc import Iterator
from typing import NamedTuple

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Sizes, evaluate
from sdgraph.base.errors import LimitError
from sdgraph.base.tables import format_bytes
from sdgraph.compiler.fuse import Fused, Task
from sdgraph.kernels.kernel import Launch
from sdgraph.kernels.storage import stored_bytes
from sdgraph.kernels.values import Tensor

#: Shaders count elements with an `i32`, and round counts up to whole tiles.
_MAX_ELEMENTS = (1 << 31) - (1 << 20)
#: The schedules whose shaders a kernel keeps.
_KEPT_SCHEDULES = 16


class Scheduled(NamedTuple):
    """A launch with its grid of workgroups."""

    task: Task
    launch: Launch
    grid: tuple[int, int, int]


def schedule(fused: Fused, device: DeviceInfo, sizes: Sizes) -> list[Scheduled]:
    """The launches that have anything to do."""
    for size, node in fused.largest.items():
        if evaluate(size, sizes) > _MAX_ELEMENTS:
            raise LimitError(
                f"{node.origin} ranges over {evaluate(size, sizes):,} elements, but a kernel can "
                f"index only {_MAX_ELEMENTS:,}; use a smaller batch\n  at {node.location}"
            )
    return [each for task in fused.tasks for each in _schedule_task(task, device, sizes)]


def tensor_bytes(tensor: Tensor, sizes: Sizes) -> int:
    """The bytes of a tensor's binding, which WebGPU does not allow to be empty."""
    return stored_bytes(evaluate(tensor.size, sizes), tensor.dtype) or 16


def _schedule_task(task: Task, device: DeviceInfo, sizes: Sizes) -> Iterator[Scheduled]:
    if not any(evaluate(tensor.size, sizes) for tensor in task.outputs):
        return
    chosen = task.kernel.schedule(device, sizes)
    launches = task.printed.get(chosen)
    if launches is None:
        if len(task.printed) >= _KEPT_SCHEDULES:
            task.printed.clear()
        launches = task.printed[chosen] = task.kernel.launches(chosen)
    for launch in launches:
        grid = _grid(launch, device, sizes)
        _check_limits(task.name, launch, grid, device, sizes)
        if all(grid):
            yield Scheduled(task, launch, grid)


def _grid(launch: Launch, device: DeviceInfo, sizes: Sizes) -> tuple[int, int, int]:
    if isinstance(launch.workgroups, tuple):
        return launch.workgroups
    count = evaluate(launch.workgroups, sizes)
    rows = max(-(-count // device.max_workgroups), 1)
    return -(-count // rows), rows, 1


def _check_limits(
    name: str, launch: Launch, grid: tuple[int, int, int], device: DeviceInfo, sizes: Sizes
) -> None:
    tensors = launch.reads + launch.writes
    if len(tensors) > device.max_storage_buffers:
        raise LimitError(
            f"{name} needs {len(tensors)} buffers in one shader, but {device.name} allows "
            f"{device.max_storage_buffers}"
        )
    if max(grid) > device.max_workgroups:
        raise LimitError(
            f"{name} needs {grid} workgroups, but {device.name} allows {device.max_workgroups} "
            "along each axis"
        )
    for tensor in tensors:
        if tensor_bytes(tensor, sizes) > device.max_binding_bytes:
            raise LimitError(
                f"{name} needs {tensor.name!r}, of {format_bytes(tensor_bytes(tensor, sizes))}, in "
                f"one binding, but {device.name} allows {format_bytes(device.max_binding_bytes)}"
            )
