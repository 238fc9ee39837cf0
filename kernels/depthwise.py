"""The depthwise templates: sums of products in which no channel meets another.

There is no matrix to tile, so the only loads to save are those that neighbouring windows share.
An invocation takes a block of positions with every tap unrolled, and the printer names each load
once. `patches` has the shape `(images, height, width, taps, channels)`, and is read through a view.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, Sizes, ceil_divide, evaluate
from sdgraph.base.dtypes import float32
from sdgraph.base.shapes import size_of
from sdgraph.kernels.code import Code
from sdgraph.kernels.index import Index, counter, flatten, setting, unflatten
from sdgraph.kernels.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.row_schedules import RowSchedule
from sdgraph.kernels.rows import Reduction, Rows
from sdgraph.kernels.rules import BUSY, vector_width
from sdgraph.kernels.scalars import wrap
from sdgraph.kernels.values import Result, Tensor, Value

#: The most taps that are unrolled.
MAX_TAPS = 49
#: Below this many multiply-adds, compiling a block takes longer than it will ever save.
_SMALL_WORK = 1 << 19
#: The most blocks that an invocation adds to one total. It also bounds the rounding error.
_MAX_STEPS = 512


class Blocking(NamedTuple):
    """The positions that an invocation takes at a time."""

    workgroup_size: int
    height: int
    width: int


@dataclass(eq=False)
class _Depthwise:
    """What the two templates share: the blocks, and vectors of channels."""

    patches: Value
    other: Value
    result: Result
    epilogue: Epilogue

    def __post_init__(self) -> None:
        self.image, self.channels = self.patches.shape[:3], self.patches.shape[4]
        self.taps, self.lanes = evaluate(self.patches.shape[3], {}), vector_width(self.channels)
        self.type = "f32" if self.lanes == 1 else "vec4<f32>"

    def _blocking(self, device: DeviceInfo, sizes: Sizes) -> Blocking:
        gpu = device.schedule == "gpu"
        size = device.workgroup_size or min(64 if gpu else 16, device.max_workgroup_size)
        if evaluate(self.patches.size, sizes) < _SMALL_WORK:
            return Blocking(size, 1, 1)
        return Blocking(size, 1 if self.image[1] == 1 else 2, 4 if self.taps <= 25 else 2)

    def _grid(self, blocking: Blocking) -> Index:
        images, height, width = self.image
        return images, ceil_divide(height, blocking.height), ceil_divide(width, blocking.width)

    def _positions(
        self, code: Code, blocking: Blocking, block: Size
    ) -> Iterator[tuple[Index, str]]:
        """Each position in a block, and the condition that it lies in the image."""
        grid = self._grid(blocking)
        image, down, across = (
            code.counter(name, code.index(index), extent)
            for name, index, extent in zip(
                ("image", "down", "across"), unflatten(block, grid), grid, strict=True
            )
        )
        for row, column in itertools.product(range(blocking.height), range(blocking.width)):
            y, x = down * blocking.height + row, across * blocking.width + column
            margins = (self.image[1] - 1 - y if row else 0, self.image[2] - 1 - x if column else 0)
            yield (image, y, x), code.nonnegative(*margins)

    def _split(self, code: Code, name: str, count: Size) -> tuple[Size, Size]:
        """Which of `count` pieces of work this invocation has, and its first channel."""
        vectors = self.channels // self.lanes
        code.line(f"if (invocation >= {code.index(count * vectors)}) {{ return; }}")
        piece = code.counter(name, f"invocation / {code.index(vectors)}", count)
        vector = code.counter("channels", f"invocation % {code.index(vectors)}", vectors)
        return piece, vector * self.lanes

    def _vector(self, code: Code, value: Value, index: Index, channel: Size) -> str:
        elements = (value.at(code, (*index, channel + lane)) for lane in range(self.lanes))
        return code.let(f"{self.type}({', '.join(elements)})", float32)

    def _components(self, vector: str) -> list[str]:
        return [vector] if self.lanes == 1 else [f"{vector}.{lane}" for lane in "xyzw"]

    def _finish(self, code: Code, count: Size, part: str = "") -> Launch:
        workgroups = ceil_divide(count * (self.channels // self.lanes), code.workgroup_size)
        return code.finish(workgroups, part=part, work=2 * self.patches.size)


class SumOverTaps(_Depthwise, Kernel[Blocking]):
    """Gives `(images, height, width, channels)`, where `other` is `(taps, channels)`."""

    def schedule(self, device: DeviceInfo, sizes: Sizes) -> Blocking:
        return self._blocking(device, sizes)

    def launches(self, schedule: Blocking) -> list[Launch]:
        code, result = Code(schedule.workgroup_size, vectorise=self.lanes > 1), self.result
        with code.function(f"fn store(position: i32, sum: {self.type})"):
            sums = (code.let(wrap(x, result.dtype), result.dtype) for x in self._components("sum"))
            address = counter("position", result.size // self.lanes) * self.lanes
            self.epilogue.write(code, address, [{result: total} for total in sums])
        blocks = size_of(self._grid(schedule))
        with code.main():
            block, channel = self._split(code, "block", blocks)
            for position, exists in self._positions(code, schedule, block):
                total = f"{self.type}()"
                for tap in range(self.taps):
                    x = self._vector(code, self.patches, (*position, tap), channel)
                    w = self._vector(code, self.other, (tap,), channel)
                    total = code.let(f"fma({x}, {w}, {total})", float32)
                address = flatten(position, self.image) * self.channels + channel
                store = f"store({code.index(address // self.lanes)}, {total});"
                code.line(store if exists == "true" else f"if ({exists}) {{ {store} }}")
        return [self._finish(code, blocks)]


class StripSchedule(NamedTuple):
    """The blocks are cut into strips, whose sums a reduction then adds up."""

    blocking: Blocking
    strips: int
    total: RowSchedule


class SumOverPositions(_Depthwise, Kernel[StripSchedule]):
    """Gives `(taps, channels)`, where `other` is `(images, height, width, channels)`."""

    def schedule(self, device: DeviceInfo, sizes: Sizes) -> StripSchedule:
        blocking = self._blocking(device, sizes)
        blocks = evaluate(size_of(self._grid(blocking)), sizes)
        idle = BUSY[device.schedule] // max(evaluate(self.channels, sizes) // self.lanes, 1)
        count = max(-(-blocks // _MAX_STEPS), min(idle, blocks // 8), 1)
        return StripSchedule(blocking, count, self._total(count)[1].schedule(device, sizes))

    def launches(self, schedule: StripSchedule) -> list[Launch]:
        blocking, (partials, total) = schedule.blocking, self._total(schedule.strips)
        code = Code(blocking.workgroup_size, vectorise=self.lanes > 1)
        strips, blocks = partials.shape[0], size_of(self._grid(blocking))
        share, sums = ceil_divide(blocks, strips), [f"sum{tap}" for tap in range(self.taps)]
        with code.main():
            strip, channel = self._split(code, "strip", strips)
            code.line("\n".join(f"var {name} = {self.type}();" for name in sums))
            stop = f"min({code.index((strip + 1) * share)}, {code.index(blocks)})"
            with code.loop("block", blocks, code.index(strip * share), stop) as block:
                for position, exists in self._positions(code, blocking, block):
                    g = self._vector(code, self.other, position, channel)
                    for tap, name in enumerate(sums):
                        x = self._vector(code, self.patches, (*position, tap), channel)
                        added = f"fma({x}, {g}, {name})"
                        kept = added if exists == "true" else f"select({name}, {added}, {exists})"
                        code.line(f"{name} = {kept};")
            for tap, name in enumerate(sums):
                address = (strip * self.taps + tap) * self.channels + channel
                code.store(partials, address, self._components(name))
        return [self._finish(code, strips, "partial"), *total.launches(schedule.total)]

    def _total(self, count: int) -> tuple[Tensor, Rows]:
        """The sums of the strips, and the kernel that adds them up."""
        partials = Tensor((setting("strips", count), self.result.size), float32, "partial sums")
        reduction = Reduction(partials.permute((1, 0)), "{0} + {1}", 0, self.result, False)
        return partials, Rows([reduction], self.epilogue, Epilogue(()))
