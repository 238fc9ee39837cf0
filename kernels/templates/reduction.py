"""The reduction template: several reductions over the same rows, then an epilogue.

Each reduction may use the results of those before it, so a softmax or a layer norm is one
dispatch. A team of invocations shares a row. A long row is cut into parts, and then each reduction
takes a dispatch that leaves one total for each part, and the epilogue takes one more.

The order of every sum is fixed by the schedule, so the same data gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import TypeVar

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, ceil_divide, evaluate
from sdgraph.base.dtypes import DType, accumulator, float32
from sdgraph.base.errors import ConfigError, LimitError
from sdgraph.base.shapes import Shape, require_rank
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import counter, setting, unflatten
from sdgraph.kernels.codegen.kernel import Epilogue, Kernel, Launch
from sdgraph.kernels.codegen.scalars import Expr, Formula, apply_formula, wgsl_type, wrap
from sdgraph.kernels.codegen.shader_builder import Code
from sdgraph.kernels.codegen.summation import PLAIN_TERMS
from sdgraph.kernels.codegen.values import Result, Tensor, Value
from sdgraph.kernels.schedules.common import workgroup_sizes
from sdgraph.kernels.schedules.reduction import RowProblem, RowSchedule, choose_row_schedule

_Item = TypeVar("_Item")
#: Calls a function with the first column of each step.
_Walk = Callable[[Callable[[Size], None]], None]


@dataclass(frozen=True)
class Reduction:
    """Combines each row of `operand`, a matrix, into one element of `result`.

    `contiguous` says that a row's elements are neighbours in memory, and `run` is the size of the
    last of the axes that a row is made of. With `is_sum`, long rows of floats are compensated.
    """

    operand: Value
    combine: Formula
    identity: float
    result: Result
    contiguous: bool
    run: Size = 1
    is_sum: bool = False

    def __post_init__(self) -> None:
        require_rank(self.operand.shape, 2, "the operand of a Reduction")
        if not isinstance(self.combine, str | Mapping):
            raise ConfigError(f'combine must be WGSL, like "{{0}} + {{1}}", got {self.combine!r}')

    @property
    def dtype(self) -> DType:
        """The dtype of the running total."""
        return accumulator(self.operand.dtype)

    def combined(self, a: str, b: str) -> str:
        """WGSL for the combination of two totals."""
        return apply_formula(self.combine, self.dtype, a, b)


def sum_of_parts(partials: Tensor, result: Result, epilogue: Epilogue) -> Rows:
    """The kernel that finishes a split sum, whose `partials` have one row for each part."""
    terms = partials.permute((1, 0))
    total = Reduction(terms, "{0} + {1}", 0, result, contiguous=False, is_sum=True)
    return Rows([total], epilogue, Epilogue(()))


@dataclass(eq=False)
class Rows(Kernel[RowSchedule]):
    """Runs `reductions` in order, then stores values for each row and for each element."""

    reductions: Sequence[Reduction]
    per_row: Epilogue
    per_element: Epilogue

    @property
    def shape(self) -> tuple[Size, Size]:
        """The number of rows and their length."""
        rows, length = self.reductions[0].operand.shape
        return rows, length

    @cached_property
    def problem(self) -> RowProblem:
        """What its schedule depends on."""
        first = self.reductions[0]
        kept = tuple(size for size in first.result.shape if size != 1)
        overlapping = not first.contiguous and len(kept) > 1 and _rows_overlap(first.operand, kept)
        return RowProblem(
            kept, self.shape[1], first.run, len(self.reductions), first.contiguous, overlapping
        )

    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> RowSchedule:
        return choose_row_schedule(device, self.problem, sizes)

    def candidates(self, device: DeviceInfo, sizes: SizeClass) -> list[RowSchedule]:
        found = []
        for family in ("gpu", "cpu"):
            for size in workgroup_sizes(device):
                other = replace(device, schedule=family, workgroup_size=size)
                with suppress(LimitError):  # a row may be too long for some of them
                    found.append(self.schedule(other, sizes))
        return found

    def launches(self, schedule: RowSchedule) -> list[Launch]:
        if schedule.parts == 1:
            return [_Printer(self, schedule, [], None).launch()]
        parts = setting("parts", schedule.parts)
        partials = [
            Tensor((schedule.parts, self.shape[0]), reduction.dtype, "partial totals")
            for reduction in self.reductions
        ]
        stages = [*range(len(self.reductions)), None]
        return [_Printer(self, schedule, partials, stage, parts).launch() for stage in stages]


@dataclass
class _Printer:
    """Prints one shader: the partial totals of reduction `stage`, or with None the epilogue."""

    kernel: Rows
    schedule: RowSchedule
    partials: Sequence[Tensor]
    stage: int | None
    parts: Size = 1
    shared: set[str] = field(default_factory=set)

    @cached_property
    def code(self) -> Code:
        schedule = self.schedule
        width = schedule.along if self.kernel.problem.contiguous else schedule.across
        return Code(schedule.workgroup_size, vectorise=width > 1, rolled=schedule.loop == "rolled")

    def launch(self) -> Launch:
        code, kernel, schedule = self.code, self.kernel, self.schedule
        rows, length = kernel.shape
        scans_rows = self.stage is not None or bool(kernel.per_element.stores)
        teams = rows // (schedule.across * schedule.blocks) * (self.parts if scans_rows else 1)
        with code.main():
            self._find_position(teams)
            lanes = self._reduce()
            if self.stage is None:
                self._store(lanes)
        return code.finish(
            ceil_divide(teams * schedule.team, schedule.workgroup_size),
            part="" if self.stage is None else "partial",
            work=rows * (length if scans_rows or not self.partials else self.parts),
            printed=len(self.rows)
            * (max(evaluate(length, {}), 1) if schedule.loop == "none" else schedule.along),
        )

    def _find_position(self, teams: Size) -> None:
        code, schedule = self.code, self.schedule
        groups = self.kernel.shape[0] // (schedule.across * schedule.blocks)
        if schedule.team == 1:
            team = code.own_position(teams)
        else:
            # Spare teams must reach the barriers too, so they repeat the last one's work.
            code.line(f"let live = invocation / {schedule.team} < {code.index(teams)};")
            code.line(f"let member = local % {schedule.team};")
            last = code.index(teams - 1)
            team = code.counter("team", f"min(invocation / {schedule.team}, {last})", teams)
        self.part = code.counter("part", code.index(team // groups), self.parts)
        stride = self.kernel.problem.kept[-1] if schedule.blocks > 1 else self.kernel.shape[0]
        grid = (self.kernel.shape[0] // stride // schedule.blocks, stride // schedule.across)
        outer, inner = unflatten(code.counter("group", code.index(team % groups), groups), grid)
        outer = code.counter("outer", code.index(outer), grid[0]) * schedule.blocks
        inner = code.counter("inner", code.index(inner), grid[1]) * schedule.across
        self.rows = [
            (outer + block) * stride + inner + lane
            for block in range(schedule.blocks)
            for lane in range(schedule.across)
        ]

    def _by_block(self, items: Sequence[_Item]) -> list[tuple[Size, Sequence[_Item]]]:
        """Group one item for each row by block, as pairs of the first row and the items."""
        across = self.schedule.across
        return [(self.rows[n], items[n : n + across]) for n in range(0, len(items), across)]

    def _reduce(self) -> list[dict[Result, Expr]]:
        """Print the reductions that this shader needs, and give their results for each row."""
        code = self.code
        lanes: list[dict[Result, Expr]] = [{} for _ in self.rows]
        for number, reduction in enumerate(self.kernel.reductions):
            if self.partials and number != self.stage:
                totals = self._total(number, self.partials[number].permute((1, 0)), self._parts)
            else:
                totals = self._total(number, reduction.operand, self._columns)
            if number == self.stage:
                with self._only_if("live", "member == 0"):
                    for row, values in self._by_block(totals):
                        address = self.part * self.kernel.shape[0] + row
                        code.store(self.partials[number], address, values)
                break
            dtype = reduction.result.dtype
            for results, total in zip(lanes, totals, strict=True):
                results[reduction.result] = code.let(wrap(total, dtype), dtype)
            code.results.update(lanes[0])  # several reductions never go with several rows
        return lanes

    def _total(self, number: int, matrix: Value, walk: _Walk) -> list[Expr]:
        """Combine the columns that `walk` visits, for each of this invocation's rows."""
        code, reduction = self.code, self.kernel.reductions[number]
        width = self.schedule.along if walk == self._columns else 1
        if reduction.is_sum and reduction.dtype.kind == "f" and self._is_long(matrix.shape[1]):
            return self._compensated_total(number, matrix, walk, width)
        # Neighbours in a row get a total each, which shortens the chains of additions.
        own = [n * self.kernel.problem.contiguous for n in range(width)]
        names = [[f"total{number}_{row}_{n}" for n in own] for row in range(len(self.rows))]
        for name in dict.fromkeys(name for row in names for name in row):
            code.variable(name, code.constant(reduction.identity, reduction.dtype))

        def step(first: Size) -> None:
            for row, totals in zip(self.rows, names, strict=True):
                for lane, name in enumerate(totals):
                    element = matrix.at(code, (row, first + lane))
                    code.line(f"{name} = {reduction.combined(name, element)};")

        walk(step)
        distinct = map(dict.fromkeys, names)
        totals = (reduce(lambda a, b: f"({reduction.combined(a, b)})", row) for row in distinct)
        return [self._team_total(number, code.snapshot(total, reduction.dtype)) for total in totals]

    def _is_long(self, length: Size) -> bool:
        """Whether one total may get more terms of a row than can be added plainly."""
        totals = self.schedule.team * (self.schedule.along if self.kernel.problem.contiguous else 1)
        return bool(self.partials) or not isinstance(length, int) or length > PLAIN_TERMS * totals

    def _compensated_total(self, number: int, matrix: Value, walk: _Walk, width: int) -> list[Expr]:
        """`_total` for a long sum. The elements of a step go in as one term."""
        code, names = self.code, [f"total{number}_{row}" for row in range(len(self.rows))]
        for name in names:
            code.line(f"var {name} = vec2({code.zero(float32)});")

        def step(first: Size) -> None:
            for row, name in zip(self.rows, names, strict=True):
                term = " + ".join(matrix.at(code, (row, first + lane)) for lane in range(width))
                code.line(f"{name} = add_compensated({name}, {term});")

        walk(step)
        return [self._team_total(number, code.snapshot(f"{name}.x", float32)) for name in names]

    def _columns(self, step: Callable[[Size], None]) -> None:
        """Visit this invocation's share of its part of the row."""
        code, schedule = self.code, self.schedule
        steps = self.kernel.shape[1] // schedule.along
        if schedule.loop == "none":
            for position in range(evaluate(steps, {})):
                step(position * schedule.along)
            return
        share = ceil_divide(steps, self.parts)
        start, stop = code.index(self.part * share), code.index(steps)
        if self.partials:
            stop = f"min({code.index((self.part + 1) * share)}, {stop})"
        else:
            stop = code.bound(steps)
        start += " + member" if schedule.team > 1 else ""
        with code.loop("column", steps, start, stop, schedule.team) as column:
            step(column * schedule.along)

    def _parts(self, step: Callable[[Size], None]) -> None:
        """Visit this invocation's share of the partial totals."""
        code, team = self.code, self.schedule.team
        start = "member" if team > 1 else "0"
        with code.loop("piece", self.parts, start, code.bound(self.parts), team) as piece:
            step(piece)

    def _team_total(self, number: int, total: Expr) -> Expr:
        """Combine the totals of a team's members, and give the result to all of them."""
        code, team = self.code, self.schedule.team
        if team == 1:
            return total
        # One array for each dtype serves all the reductions, however many there are.
        shared, size = f"shared_{total.dtype}", self.schedule.workgroup_size
        if shared in self.shared:
            code.line("workgroupBarrier();")
        else:
            code.declare(f"var<workgroup> {shared}: array<{wgsl_type(total.dtype)}, {size}>;")
            self.shared.add(shared)
        pair = self.kernel.reductions[number].combined(f"{shared}[local]", f"{shared}[local + gap]")
        code.line(f"""
            {shared}[local] = {total};
            workgroupBarrier();
            for (var gap = {team // 2}; gap > 0; gap /= 2) {{
                if (member < gap) {{ {shared}[local] = {pair}; }}
                workgroupBarrier();
            }}
        """)
        return code.snapshot(f"{shared}[local - member]", total.dtype)

    def _store(self, lanes: list[dict[Result, Expr]]) -> None:
        code, kernel = self.code, self.kernel
        if kernel.per_row.stores:
            with self._only_if("live", "member == 0", "part == 0"):
                for row, results in self._by_block(lanes):
                    kernel.per_row.write(code, row, results)
        if kernel.per_element.stores:
            start = self.rows[0] * kernel.shape[1]
            lanes = lanes * self.schedule.along
            with self._only_if("live"):
                self._columns(lambda column: kernel.per_element.write(code, start + column, lanes))

    def _only_if(self, *conditions: str) -> AbstractContextManager[None]:
        """An `if` on `conditions`, less those that always hold with this schedule."""
        open_ = {"live": self.schedule.team > 1, "member == 0": self.schedule.team > 1}
        tested = [text for text in conditions if open_.get(text, bool(self.partials))]
        return self.code.block(f"if ({' && '.join(tested)})") if tested else nullcontext()


def _rows_overlap(matrix: Value, kept: Shape) -> bool:
    """Whether two rows that are one last axis apart load anything in common."""
    loads = []
    for rows in (1, 2):
        code = Code(1)
        with code.main():
            for row in range(rows):
                matrix.at(code, (row * kept[-1], counter("column", matrix.shape[1])))
        loads.append({(tensor, address) for tensor, address in code.loads if tensor.size != 1})
    return len(loads[1]) < 2 * len(loads[0])
