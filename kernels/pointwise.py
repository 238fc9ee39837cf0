"""The template with no anchor: every invocation computes one element, or four."""

from dataclasses import dataclass

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, Sizes, ceil_divide
from sdgraph.kernels.code import Code
from sdgraph.kernels.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.storage import VECTOR


@dataclass(frozen=True)
class PointwiseSchedule:
    """`width` is the number of elements for each invocation."""

    workgroup_size: int
    width: int


def vector_width(extent: Size) -> int:
    """The elements to take at a time along an axis: four, if that is sure to leave none over."""
    return VECTOR if extent % VECTOR == 0 else 1


def typical_sizes(sizes: Sizes) -> Sizes:
    """Stand-ins for symbolic sizes. What is chosen for these seldom needs a new shader."""
    return {name: 1 if size == 1 else 64 for name, size in sizes.items()}


def default_workgroup_size(device: DeviceInfo) -> int:
    """A workgroup size for invocations that do not cooperate."""
    return device.workgroup_size or min(256, device.max_workgroup_size)


def workgroup_sizes(device: DeviceInfo) -> list[int]:
    """The workgroup sizes that are worth trying."""
    sizes = [device.workgroup_size] if device.workgroup_size else [16, 64, 256, 1024]
    return [size for size in sizes if size <= device.max_workgroup_size]


@dataclass(eq=False)
class Pointwise(Kernel[PointwiseSchedule]):
    """Stores arrays of `size` elements that are computed independently of one another."""

    size: Size
    epilogue: Epilogue

    def schedule(self, device: DeviceInfo, sizes: Sizes) -> PointwiseSchedule:
        return PointwiseSchedule(default_workgroup_size(device), vector_width(self.size))

    def candidates(self, device: DeviceInfo, sizes: Sizes) -> list[PointwiseSchedule]:
        return [
            PointwiseSchedule(size, vector_width(self.size)) for size in workgroup_sizes(device)
        ]

    def launches(self, schedule: PointwiseSchedule) -> list[Launch]:
        code = Code(schedule.workgroup_size, vectorise=schedule.width > 1)
        count = self.size // schedule.width
        with code.main():
            code.line(f"if (invocation >= {code.index(count)}) {{ return; }}")
            position = code.counter("position", "invocation", count)
            self.epilogue.write(code, position * schedule.width, [{}] * schedule.width)
        return [code.finish(ceil_divide(count, schedule.workgroup_size), work=self.size)]
