"""The cumulate template: a prefix scan along the middle axis of `(outer, length, inner)`.

A long line is cut into chunks. One dispatch reduces each chunk, those totals are cumulated in the
same way, and one more dispatch runs through each chunk from the total of all before it. So the
work is linear, every loop is short, and rounding error grows with a chunk and not with the line.

A total may be several numbers, as that of a linear recurrence is. The last of them is the result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, ceil_divide
from sdgraph.base.dtypes import accumulator
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import flatten, unflatten
from sdgraph.kernels.codegen.kernel import Kernel, Launch
from sdgraph.kernels.codegen.scalars import Expr, Formula, apply_formula, select, wrap
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.values import Tensor, Value
from sdgraph.kernels.schedules.common import choose_workgroup_size

#: The elements of a chunk. A CPU's is no power of two, or its lanes would share cache sets.
_CHUNK = {"cpu": 500, "gpu": 32}
#: The longest line that one invocation takes whole, when there are few lines and when many.
_WHOLE = {"cpu": (1024, 1024), "gpu": (128, 1024)}
#: The lines that keep a GPU busy.
_MANY = 1 << 14


@dataclass(frozen=True)
class CumulateSchedule:
    """The lines are cut into chunks `levels` times over, until their totals are few."""

    workgroup_size: int
    chunk: int
    levels: int


@dataclass(eq=False)
class Cumulate(Kernel[CumulateSchedule]):
    """Stores, for each position, the combination of the elements up to and including it.

    Attributes:
        operands: an array for each number of a total.
        combine: a formula for each, over the numbers of the earlier total and then the later.
    """

    operands: Sequence[Value]
    combine: Sequence[Formula]
    output: Tensor

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> CumulateSchedule:
        outer, length, inner = sizes.largest(self.output.shape)
        chunk, levels = _CHUNK[device.schedule], 0
        while length > _WHOLE[device.schedule][outer * inner >= _MANY]:
            length, levels = -(-length // chunk), levels + 1
        return CumulateSchedule(choose_workgroup_size(device, gpu=64, cpu=16), chunk, levels)

    def launches(self, schedule: CumulateSchedule) -> list[Launch]:
        return self._level(schedule, schedule.levels, self.operands, [self.output])

    def _level(
        self,
        schedule: CumulateSchedule,
        levels: int,
        sources: Sequence[Value],
        targets: Sequence[Tensor],
    ) -> list[Launch]:
        outer, length, inner = sources[0].shape
        if not levels:
            return [self._walk(schedule, length, 1, sources, running=targets)]
        count, dtype = ceil_divide(length, schedule.chunk), accumulator(self.output.dtype)
        totals, carries = (
            [Tensor((outer, count, inner), dtype, name) for _ in sources]
            for name in ("chunk totals", "running totals")
        )
        return [
            self._walk(schedule, schedule.chunk, count, sources, totals=totals),
            *self._level(schedule, levels - 1, totals, carries),
            self._walk(schedule, schedule.chunk, count, sources, running=targets, carries=carries),
        ]

    def _walk(
        self,
        schedule: CumulateSchedule,
        chunk: Size,
        count: Size,
        sources: Sequence[Value],
        *,
        running: Sequence[Tensor] = (),
        totals: Sequence[Tensor] = (),
        carries: Sequence[Tensor] = (),
    ) -> Launch:
        """Scan each chunk. Store its `running` totals, offset by `carries`, or only its total."""
        code, dtype = Code(schedule.workgroup_size), accumulator(self.output.dtype)
        outer, length, inner = sources[0].shape
        invocations = outer * count * inner

        def store(tensors: Sequence[Tensor], position: Size, total: Sequence[Expr]) -> None:
            for tensor, number in zip(tensors, total[len(total) - len(tensors) :], strict=True):
                address = flatten((item, position, column), tensor.shape)
                code.store(tensor, address, [wrap(number, tensor.dtype)])

        def combined(earlier: Sequence[Expr], later: Sequence[Expr], alone: str) -> list[Expr]:
            """Combine two totals, or take `later` where `alone` holds, so no identity is needed."""
            both = (apply_formula(formula, dtype, *earlier, *later) for formula in self.combine)
            choices = zip(both, later, strict=True)
            return [code.snapshot(select(b, own, alone), dtype) for b, own in choices]

        with code.main():
            item, part, column = unflatten(code.own_position(invocations), (outer, count, inner))
            before = [carry.at(code, (item, part - 1, column)) for carry in carries]
            total = [Expr(f"total{number}", dtype) for number in range(len(sources))]
            for name in total:
                code.variable(name, code.zero(dtype))
            start = code.index(part * chunk)
            stop = f"min({start} + {code.index(chunk)}, {code.index(length)})"
            with code.loop("position", length, start, stop) as position:
                elements = [x.at(code, (item, position, column)) for x in sources]
                new = combined(total, elements, f"position == {start}")
                for name, number in zip(total, new, strict=True):
                    code.line(f"{name} = {number};")
                store(running, position, combined(before, new, f"{start} == 0") if before else new)
            store(totals, part, total)
        return code.finish(
            ceil_divide(invocations, schedule.workgroup_size),
            part="totals" if totals else "",
            work=sources[0].size,
        )
