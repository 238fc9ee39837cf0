"""The sort template: a stable merge sort of each row of a matrix of int32 or int64 keys.

The first dispatch sorts short runs by counting, for each element, those that go before it. Each
later one merges pairs of runs: an invocation finds by bisection where its piece of the merged run
begins in both, and merges just that piece. The width of the runs is a uniform, so all merges share
a shader. Where only the first few of a row are wanted, no run keeps more than that.
"""

from dataclasses import dataclass
from typing import NamedTuple

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, ceil_divide
from sdgraph.base.dtypes import int32
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import flatten, setting, unflatten
from sdgraph.kernels.codegen.kernel import Kernel, Launch
from sdgraph.kernels.codegen.scalars import Expr, apply_formula
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.values import Tensor, Value
from sdgraph.kernels.schedules.common import choose_workgroup_size

#: The length of the first runs, and of an invocation's piece, which divides twice that.
_RUN_AND_PIECE = {"cpu": (16, 32), "gpu": (32, 8)}
_LESS = {"int64": "less_i64({0}, {1})", "other": "({0} < {1})"}


@dataclass(frozen=True)
class SortSchedule:
    """`merges` is the number of times that the runs double."""

    workgroup_size: int
    run: int
    piece: int
    merges: int


class _Runs(NamedTuple):
    """Sorted runs: their elements' first positions, and their keys if another merge needs them."""

    positions: Tensor
    keys: Tensor | None

    def store(self, code: Code, row: Size, column: Size, position: str, key: str) -> None:
        address = flatten((row, column), self.positions.shape)
        code.store(self.positions, address, [position])
        if self.keys is not None:
            code.store(self.keys, address, [key])


@dataclass(eq=False)
class Sort(Kernel[SortSchedule]):
    """Stores the positions of each row's least keys, in order. `output` has room for so many."""

    keys: Value
    output: Tensor

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> SortSchedule:
        run, piece = _RUN_AND_PIECE[device.schedule]
        merges = ((sizes.most(self.keys.shape[1]) - 1) // run).bit_length()
        return SortSchedule(choose_workgroup_size(device, gpu=128, cpu=32), run, piece, merges)

    def launches(self, schedule: SortSchedule) -> list[Launch]:
        shape, dtype = self.keys.shape, self.keys.dtype
        scratch = [
            _Runs(Tensor(shape, int32, "sorted positions"), Tensor(shape, dtype, "sorted keys"))
            for _ in range(2)
        ]
        stages = [scratch[merge % 2] for merge in range(schedule.merges)]
        stages.append(_Runs(self.output, None))
        merges = (self._merge(schedule, n, *stages[n : n + 2]) for n in range(schedule.merges))
        return [self._count(schedule, stages[0]), *merges]

    def _count(self, schedule: SortSchedule, target: _Runs) -> Launch:
        code, keys = Code(schedule.workgroup_size), self.keys
        length = keys.shape[1]
        with code.main():
            row, column = unflatten(code.own_position(keys.size), keys.shape)
            key, place = keys.at(code, (row, column)), code.index(column)
            code.line(f"let start = {place} & {-schedule.run};\nvar rank = 0;")
            stop = f"min(start + {schedule.run}, {code.index(length)})"
            with code.loop("other", length, "start", stop) as other:
                rival = keys.at(code, (row, other))
                ahead = f"select_bool({_less(rival, key)}, !{_less(key, rival)}, other < {place})"
                code.line(f"rank += i32({ahead});")
            with code.block(f"if (rank < {code.index(self.output.shape[1])})"):
                slot = code.counter("slot", "start + rank", length)
                target.store(code, row, slot, place, key)
        workgroups = ceil_divide(keys.size, schedule.workgroup_size)
        return code.finish(workgroups, part="runs", work=keys.size * schedule.run)

    def _merge(self, schedule: SortSchedule, number: int, source: _Runs, target: _Runs) -> Launch:
        code, piece, (rows, length) = Code(schedule.workgroup_size), schedule.piece, self.keys.shape
        pieces = ceil_divide(length, piece)
        keys = source.keys
        assert keys is not None

        def key_at(name: str, column: str) -> Expr:
            return keys.at(code, (row, code.counter(name, column, length)))

        with code.main():
            row, share = unflatten(code.own_position(rows * pieces), (rows, pieces))
            width = code.index(setting("width", schedule.run << number))
            wanted, size = code.index(self.output.shape[1]), code.index(length)
            first = code.index(share * piece)
            code.line(f"""
                let done = {first} & ({width} - 1 + {width});
                let left = {first} - done;
                let right = left + {width};
                let left_count = min({size} - left, min({width}, {wanted}));
                let right_count = clamp({size} - right, 0, min({width}, {wanted}));
                let stop = min(done + {piece}, min(left_count + right_count, {wanted}));
                if (done >= stop) {{ return; }}
                var taken = max(done - right_count, 0);
                var most = min(done, left_count);
            """)
            with code.block("while (taken < most)"):
                code.line("let middle = (taken + most) >> 1u;")
                a, b = key_at("a", "left + middle"), key_at("b", "right + done - 1 - middle")
                code.line(f"if {_less(b, a)} {{ most = middle; }} else {{ taken = middle + 1; }}")
            with code.block("for (var made = done; made < stop; made += 1)"):
                a, b = key_at("c", "left + taken"), key_at("d", "right + made - taken")
                code.line(f"""
                    let beaten = made - taken < right_count && {_less(b, a)};
                    let from_left = taken < left_count && !beaten;
                    let chosen = select(right + made - taken, left + taken, from_left);
                    taken += i32(from_left);
                """)
                position = source.positions.at(code, (row, code.counter("e", "chosen", length)))
                slot = code.counter("slot", "left + made", length)
                target.store(code, row, slot, position, f"select({b}, {a}, from_left)")
        workgroups = ceil_divide(rows * pieces, schedule.workgroup_size)
        return code.finish(workgroups, part="merge", work=self.keys.size * 8)


@dataclass(eq=False)
class Bisect(Kernel[int]):
    """Stores how many of the sorted `keys` are less than each of the `queries`, or not greater."""

    keys: Value
    queries: Value
    past_equals: bool
    output: Tensor

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> int:
        return choose_workgroup_size(device, gpu=128, cpu=32)

    def launches(self, schedule: int) -> list[Launch]:
        code, (length,) = Code(schedule), self.keys.shape
        with code.main():
            index = unflatten(code.own_position(self.queries.size), self.queries.shape)
            query = self.queries.at(code, index)
            code.line(f"var low = 0;\nvar high = {code.index(length)};")
            with code.block("while (low < high)"):
                key = self.keys.at(
                    code, (code.counter("middle", "low + (high - low) / 2", length),)
                )
                below = f"!{_less(query, key)}" if self.past_equals else _less(key, query)
                code.line(f"if {below} {{ low = middle + 1; }} else {{ high = middle; }}")
            code.store(self.output, flatten(index, self.output.shape), ["low"])
        return [code.finish(ceil_divide(self.output.size, schedule), work=self.output.size * 32)]


def _less(a: Expr, b: Expr) -> str:
    return apply_formula(_LESS, a.dtype, a, b)
