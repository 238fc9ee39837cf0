"""The depthwise convolution templates, in which each channel is filtered by itself.

There is no matrix to tile, so the only loads to save are those that neighbouring windows share.
An invocation takes a block of positions with every tap unrolled, and the printer names each load
once. A software adapter pays most for loads and for long shaders, so there a block is a long strip,
along which one column of windows slides and keeps the elements that the next column reuses.

A *tap* is one element of the filter. `patches` is an im2col view, whose shape is
`(images, height, width, taps, channels)`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, ceil_divide, evaluate
from sdgraph.base.dtypes import float32
from sdgraph.base.shapes import size_of
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import Index, counter, flatten, setting, unflatten
from sdgraph.kernels.codegen.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.codegen.scalars import wrap
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.values import Result, Tensor, Value
from sdgraph.kernels.schedules.common import BUSY, choose_workgroup_size, vector_width
from sdgraph.kernels.schedules.reduction import RowSchedule
from sdgraph.kernels.templates.reduction import Rows, sum_of_parts

#: The most taps that are unrolled.
MAX_TAPS = 49
#: Below this many multiply-adds, compiling a block takes longer than it will ever save.
_SMALL_WORK = 1 << 19
#: The most positions that an invocation adds to one total. It also bounds the rounding error.
_MAX_TERMS = 4096

#: A row of a block, and a tap.
_Slot = tuple[int, int]


class Blocking(NamedTuple):
    """The positions that an invocation takes at a time, and whether it loops along their width."""

    workgroup_size: int
    height: int
    width: int
    slides: bool = False


class _Window(NamedTuple):
    """A position, the condition that it lies in the image, and a vector for each of its taps."""

    position: Index
    exists: str
    taps: Iterable[str]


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

    def _blocking(self, device: DeviceInfo, sizes: SizeClass) -> Blocking:
        size = choose_workgroup_size(device, gpu=64, cpu=16)
        if sizes.most(self.patches.size) < _SMALL_WORK:
            return Blocking(size, 1, 1)
        few, height = self.taps <= 25, 1 if self.image[1] == 1 else 2
        if device.schedule == "gpu" or self.image[2] == 1:
            return Blocking(size, height, 4 if few else 2)
        return Blocking(size, 1 if self.image[1] == 1 else 4 if few else 2, 64, slides=True)

    def _code(self, blocking: Blocking) -> Code:
        return Code(blocking.workgroup_size, vectorise=self.lanes > 1, rolled=blocking.slides)

    def _grid(self, blocking: Blocking) -> Index:
        images, height, width = self.image
        return images, ceil_divide(height, blocking.height), ceil_divide(width, blocking.width)

    def _windows(
        self, code: Code, blocking: Blocking, block: Size, channel: Size
    ) -> Iterator[_Window]:
        """Yield the window of each position in a block, unrolled or inside a loop over columns."""
        grid = self._grid(blocking)
        image, down, across = (
            code.counter(name, code.index(index), extent)
            for name, index, extent in zip(
                ("image", "down", "across"), unflatten(block, grid), grid, strict=True
            )
        )
        top, left, width = down * blocking.height, across * blocking.width, self.image[2]
        slots = list(itertools.product(range(blocking.height), range(self.taps)))

        def load(slot: _Slot, x: Size) -> str:
            return self._vector(code, self.patches, (image, top + slot[0], x, slot[1]), channel)

        def window(row: int, x: Size, taps: Iterable[str], margin: Size) -> _Window:
            exists = code.nonnegative(self.image[1] - 1 - top - row if row else 0, margin)
            return _Window((image, top + row, x), exists, taps)

        if not blocking.slides:
            for row, column in itertools.product(range(blocking.height), range(blocking.width)):
                x = left + column
                taps = (load((row, tap), x) for tap in range(self.taps))
                yield window(row, x, taps, width - 1 - x if column else 0)
            return
        sources = self._reusable_loads(blocking, slots)
        # Slots share a variable if they start equal, and are then handed the same element.
        histories = {slot: (load(slot, left), source) for slot, source in sources.items()}
        names = {history: f"kept{n}" for n, history in enumerate(dict.fromkeys(histories.values()))}
        for (first, _), name in names.items():
            code.line(f"var {name} = {first};")
        stop = code.bound(f"min({code.index(left + blocking.width)}, {code.index(width)})")
        with code.loop("column", width, code.index(left), stop) as x:
            kept = {history: code.snapshot(name, float32) for history, name in names.items()}
            now = {
                slot: kept[histories[slot]] if slot in sources else load(slot, x) for slot in slots
            }
            for row in range(blocking.height):
                yield window(row, x, [now[row, tap] for tap in range(self.taps)], 0)
            for (_, source), name in names.items():
                code.line(f"{name} = {now[source]};")

    def _reusable_loads(self, blocking: Blocking, slots: list[_Slot]) -> dict[_Slot, _Slot]:
        """Maps each slot to the one that held the same element one column earlier, if any.

        Two elements are sure to be equal if the printer gives them one name.
        """
        code, (images, downs, _) = Code(1), self._grid(blocking)
        with code.main():
            image, top = counter("image", images), counter("down", downs) * blocking.height
            left, channel = counter("left", self.image[2] - 1), counter("channel", self.channels)
            before, after = (
                [self.patches.at(code, (image, top + row, x, tap, channel)) for row, tap in slots]
                for x in (left, left + 1)
            )
        holders = dict(zip(before, slots, strict=True))
        return {slot: holders[x] for slot, x in zip(slots, after, strict=True) if x in holders}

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
        return code.finish(workgroups, part=part, work=2 * self.patches.size, dense=True)


class SumOverTaps(_Depthwise, Kernel[Blocking]):
    """The convolution, `(images, height, width, channels)`. `other` is `(taps, channels)`."""

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> Blocking:
        return self._blocking(device, sizes)

    def launches(self, schedule: Blocking) -> list[Launch]:
        code, result = self._code(schedule), self.result
        with code.function(f"fn store(position: i32, sum: {self.type})"):
            sums = (code.let(wrap(x, result.dtype), result.dtype) for x in self._components("sum"))
            address = counter("position", result.size // self.lanes) * self.lanes
            self.epilogue.write(code, address, [{result: total} for total in sums])
        blocks = size_of(self._grid(schedule))
        with code.main():
            block, channel = self._split(code, "block", blocks)
            for position, exists, taps in self._windows(code, schedule, block, channel):
                total = f"{self.type}()"
                for tap, x in enumerate(taps):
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
    """The weight gradient, `(taps, channels)`. `other` is `(images, height, width, channels)`."""

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> StripSchedule:
        blocking = self._blocking(device, sizes)
        blocks = sizes.most(size_of(self._grid(blocking)))
        idle = BUSY[device.schedule] // max(sizes.most(self.channels) // self.lanes, 1)
        terms = blocks * blocking.height * blocking.width
        count = max(-(-terms // _MAX_TERMS), min(idle, blocks, terms // 64), 1)
        return StripSchedule(blocking, count, self._total(count)[1].schedule(device, sizes))

    def launches(self, schedule: StripSchedule) -> list[Launch]:
        blocking, (partials, total) = schedule.blocking, self._total(schedule.strips)
        code = self._code(blocking)
        strips, blocks = partials.shape[0], size_of(self._grid(blocking))
        share, sums = ceil_divide(blocks, strips), [f"sum{tap}" for tap in range(self.taps)]
        with code.main():
            strip, channel = self._split(code, "strip", strips)
            code.line("\n".join(f"var {name} = {self.type}();" for name in sums))
            stop = f"min({code.index((strip + 1) * share)}, {code.index(blocks)})"
            with code.loop("block", blocks, code.index(strip * share), stop) as block:
                for position, exists, taps in self._windows(code, blocking, block, channel):
                    g = self._vector(code, self.other, position, channel)
                    for name, x in zip(sums, taps, strict=True):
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
        return partials, sum_of_parts(partials, self.result, self.epilogue)
