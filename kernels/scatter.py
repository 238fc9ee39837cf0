"""The scatter template: combines rows of updates into a copy of an array, at given positions.

There are no float atomics. Every output element belongs to one invocation, which reads all the
positions in order and applies those that are its own. So repeats combine in a fixed order.
"""

from dataclasses import dataclass

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Sizes, ceil_divide, evaluate
from sdgraph.base.shapes import evaluate_shape
from sdgraph.kernels.code import Code
from sdgraph.kernels.index import flatten, setting, unflatten
from sdgraph.kernels.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.pointwise import Pointwise, PointwiseSchedule
from sdgraph.kernels.rules import power_of_two, vector_width
from sdgraph.kernels.scalars import Formula, apply_formula, wrap
from sdgraph.kernels.values import Tensor, Value

#: The positions that one dispatch goes through.
_CHUNK = 1 << 14


@dataclass(frozen=True)
class ScatterSchedule:
    """`owners` invocations, a power of two, divide the rows of each column between them."""

    workgroup_size: int
    width: int
    owners: int
    chunks: int


@dataclass(eq=False)
class Scatter(Kernel[ScatterSchedule]):
    """`output[a, positions[a, m], c]` is combined with `updates[a, m, c]`, starting from `base`.

    With `in_place`, `output` holds `base` already.
    """

    base: Value
    positions: Value
    updates: Value
    combine: Formula
    output: Tensor
    in_place: bool = False

    def schedule(self, device: DeviceInfo, sizes: Sizes) -> ScatterSchedule:
        gpu = device.schedule == "gpu"
        batch, count, columns = evaluate_shape(self.updates.shape, sizes)
        width = vector_width(self.updates.shape[2])
        wanted = (1 << 14 if gpu else 32) // max(batch * columns // width, 1)
        owners = power_of_two(min(wanted, evaluate(self.base.shape[1], sizes)))
        size = device.workgroup_size or (64 if gpu else 8)
        return ScatterSchedule(size, width, owners, -(-count // _CHUNK))

    def launches(self, schedule: ScatterSchedule) -> list[Launch]:
        edits = [self._apply(schedule, chunk * _CHUNK) for chunk in range(schedule.chunks)]
        if self.in_place:
            return edits
        copy = Pointwise(self.output.size, Epilogue(((self.output, self.base),)))
        return copy.launches(PointwiseSchedule(schedule.workgroup_size, schedule.width)) + edits

    def _apply(self, schedule: ScatterSchedule, first: int) -> Launch:
        code, width = Code(schedule.workgroup_size, vectorise=schedule.width > 1), schedule.width
        batch, count, columns = self.updates.shape
        owners, dtype = setting("owners", schedule.owners), self.output.dtype
        total = batch * owners * (columns // width)
        with code.main():
            code.will_store(self.output, width)
            own = code.own_position(total)
            item, owner, column = unflatten(own, (batch, owners, columns // width))
            start = code.index(setting("first", first))
            stop = f"min({start} + {_CHUNK}, {code.index(count)})"
            with code.loop("update", count, start, stop) as update:
                position = self.positions.at(code, (item, update))
                mine = f"({position} & {code.index(owners - 1)}) == {code.index(owner)}"
                with code.block(f"if ({mine})"):
                    row = code.counter("row", position, self.base.shape[1])
                    address = flatten((item, row, column * width), self.base.shape)
                    step = code.counter("step", code.index(update), count)  # keeps loads in here
                    values = []
                    for lane in range(width):
                        old = code.reload(self.output, address + lane)
                        new = self.updates.at(code, (item, step, column * width + lane))
                        values.append(wrap(apply_formula(self.combine, dtype, old, new), dtype))
                    code.store(self.output, address, values)
        return code.finish(ceil_divide(total, schedule.workgroup_size), work=total * count)
