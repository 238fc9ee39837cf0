"""The scatter template: combines rows of updates into a copy of an array, at given positions.

There are no float atomics. Every output element belongs to one invocation, which reads all the
positions in order and applies those that are its own. So repeats combine in a fixed order.

A sum of many floats is compensated, in a second array like the output.
"""

from dataclasses import dataclass, replace

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, ceil_divide, maximum
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import flatten, setting, unflatten
from sdgraph.kernels.codegen.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.codegen.scalars import Expr, Formula, apply_formula, wrap
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.summation import PLAIN_TERMS
from sdgraph.kernels.codegen.values import Computed, Tensor, Value
from sdgraph.kernels.schedules.common import power_of_two, vector_width
from sdgraph.kernels.templates.pointwise import Pointwise, PointwiseSchedule

#: The positions that one dispatch goes through.
_CHUNK = 1 << 14


@dataclass(frozen=True)
class ScatterSchedule:
    """`owners` invocations, a power of two, divide the rows of each column between them."""

    workgroup_size: int
    width: int
    owners: int
    chunks: int
    compensated: bool


@dataclass(eq=False)
class Scatter(Kernel[ScatterSchedule]):
    """`output[a, positions[a, m], c]` is combined with `updates[a, m, c]`, starting from `base`.

    With `in_place`, `output` holds `base` already. `is_sum` says that `combine` adds.
    """

    base: Value
    positions: Value
    updates: Value
    combine: Formula
    output: Tensor
    is_sum: bool = False
    in_place: bool = False

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> ScatterSchedule:
        gpu = device.schedule == "gpu"
        batch, count, columns = sizes.largest(self.updates.shape)
        rows = self.base.shape[1]
        width = vector_width(self.updates.shape[2])
        wanted = (1 << 14 if gpu else 32) // max(batch * columns // width, 1)
        size = device.workgroup_size or (64 if gpu else 8)
        # An edit in place must cost no more than its updates, so it gets no larger second array.
        many = count > PLAIN_TERMS and not (self.in_place and sizes.least(rows) > count)
        segments = self.output.segments.count  # of the base and the output, and of the new array
        fits = segments == 1 or 3 * segments + 4 <= device.max_storage_buffers
        compensated = self.is_sum and self.output.dtype.kind == "f" and many and fits
        owners, chunks = power_of_two(min(wanted, sizes.most(rows))), -(-count // _CHUNK)
        return ScatterSchedule(size, width, owners, chunks, compensated)

    def launches(self, schedule: ScatterSchedule) -> list[Launch]:
        output, lost = self.output, None
        stores = [] if self.in_place else [(output, self.base)]
        if schedule.compensated:
            lost = replace(output, name="lost digits", guarded=False)
            zeros = Computed(lost.shape, lost.dtype, lambda code, _: code.zero(output.dtype))
            stores.append((lost, zeros))
        edits = [self._apply(schedule, chunk, lost) for chunk in range(schedule.chunks)]
        if not stores:
            return edits
        copy = Pointwise(output.size, Epilogue(tuple(stores)))
        return copy.launches(PointwiseSchedule(schedule.workgroup_size, schedule.width)) + edits

    def _apply(self, schedule: ScatterSchedule, chunk: int, lost: Tensor | None) -> Launch:
        code, width = Code(schedule.workgroup_size, vectorise=schedule.width > 1), schedule.width
        batch, count, columns = self.updates.shape
        owners = setting("owners", schedule.owners)
        total = batch * owners * (columns // width)
        with code.main():
            for tensor in filter(None, (self.output, lost)):
                code.will_store(tensor, width)
            own = code.own_position(total)
            item, owner, column = unflatten(own, (batch, owners, columns // width))
            start = code.index(setting("first", chunk * _CHUNK))
            stop = f"min({start} + {_CHUNK}, {code.index(count)})"
            with code.loop("update", count, start, stop) as update:
                position = self.positions.at(code, (item, update))
                mine = f"({position} & {code.index(owners - 1)}) == {code.index(owner)}"
                with code.block(f"if ({mine})"):
                    row = code.counter("row", position, self.base.shape[1])
                    address = flatten((item, row, column * width), self.base.shape)
                    step = code.counter("step", code.index(update), count)  # keeps loads in here
                    indices = [(item, step, column * width + lane) for lane in range(width)]
                    self._combine(code, address, [self.updates.at(code, i) for i in indices], lost)
        steps = _CHUNK if chunk + 1 < schedule.chunks else maximum(count - chunk * _CHUNK, 0)
        return code.finish(ceil_divide(total, schedule.workgroup_size), work=total * steps)

    def _combine(self, code: Code, address: Size, new: list[Expr], lost: Tensor | None) -> None:
        """Put the `new` elements into the output, from `address` on."""
        dtype, results = self.output.dtype, []
        for lane, element in enumerate(new):
            old = code.reload(self.output, address + lane)
            if lost:
                total = f"vec2({old}, {code.reload(lost, address + lane)})"
                results.append(code.snapshot(f"add_compensated({total}, {element})", dtype))
            else:
                results.append(
                    code.snapshot(apply_formula(self.combine, dtype, old, element), dtype)
                )
        if lost:
            code.store(lost, address, [f"{total}.y" for total in results])
        code.store(self.output, address, [wrap(f"{x}.x" if lost else x, dtype) for x in results])
