"""Chooses how the rows of a reduction are shared out among invocations.

On a GPU a team works along each row, so that neighbours read neighbours. On a software adapter
barriers are dear, so each invocation has rows to itself. Where it is the rows that are neighbours
in memory, as in a depthwise convolution, both families take several rows at once.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size, evaluate
from sdgraph.base.errors import LimitError
from sdgraph.base.shapes import Shape, size_of
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.kernel import MAX_ITERATIONS
from sdgraph.kernels.schedules.common import BUSY, choose_workgroup_size, power_of_two, vector_width

#: Rows up to this long are printed with no loop, which turns their index arithmetic to constants.
_UNROLLED_LENGTH = 25
#: Mesa unrolls loops of up to this many steps. Longer ones run faster for knowing their count.
_DRIVER_UNROLLS = 32
#: The most elements that are printed for one step, or for all of an unrolled row.
_MAX_PRINTED = 300
#: The most steps that an invocation adds to one total. It also bounds the rounding error.
_MAX_STEPS = 4096
#: Below this many elements, a second dispatch or a longer shader costs more than it gains.
_LARGE = 1 << 17


class RowProblem(NamedTuple):
    """The properties of a reduction that decide its schedule.

    Attributes:
        kept: the axes that the rows are made of.
        run: the size of the last reduced axis.
        contiguous: whether a row's elements are neighbours in memory.
        overlapping: whether nearby rows load some of the same elements.
    """

    kept: Shape
    length: Size
    run: Size
    reductions: int
    contiguous: bool
    overlapping: bool


@dataclass(frozen=True)
class RowSchedule:
    """The schedule of a reduction.

    Attributes:
        team: the invocations that work on one row together, a power of two.
        along: the elements of a row that an invocation takes in one step.
        across: the neighbouring rows that it works on at once.
        blocks: the sets of `across` rows that it works on at once, one last axis apart.
        loop: whether a row is printed with none, with a plain one, or with one that the driver
            must not unroll.
        parts: the pieces of each row, which go to different teams.
    """

    workgroup_size: int
    team: int = 1
    along: int = 1
    across: int = 1
    blocks: int = 1
    loop: Literal["none", "plain", "rolled"] = "plain"
    parts: int = 1


def choose_row_schedule(device: DeviceInfo, problem: RowProblem, sizes: SizeClass) -> RowSchedule:
    """Choose a schedule. All but `parts` follows typical sizes, so the shader seldom changes."""
    gpu, length = device.schedule == "gpu", problem.length
    size = choose_workgroup_size(device, cpu=16)
    unrolled = isinstance(length, int) and length * problem.reductions <= _UNROLLED_LENGTH
    schedule, rows = RowSchedule(size, loop="none" if unrolled else "plain"), size_of(problem.kept)
    if problem.contiguous:
        along = vector_width(length)
        team = math.gcd(size, _team(problem, along, sizes)) if gpu and not unrolled else 1
        schedule = replace(schedule, along=along, team=team)
    elif problem.overlapping and sizes.typical(rows * length) > 8 * _LARGE:
        schedule = _blocked(schedule, problem, 4 if gpu else 8)
    else:
        schedule = replace(schedule, across=vector_width(rows))
    if unrolled:
        return schedule
    rolled = not gpu and isinstance(length, int) and length <= _DRIVER_UNROLLS * schedule.along
    parts = _parts(device, problem, schedule, sizes)
    return replace(schedule, loop="rolled" if rolled else "plain", parts=parts)


def _team(problem: RowProblem, along: int, sizes: SizeClass) -> int:
    """The invocations that a GPU wants on one row, each with at least two steps to take."""
    if isinstance(problem.length, int):
        return power_of_two(problem.length // along // 2)
    many = sizes.most(size_of(problem.kept)) >= BUSY["gpu"]
    return 1 if many and sizes.most(problem.length) <= _UNROLLED_LENGTH else 64


def _blocked(schedule: RowSchedule, problem: RowProblem, most: int) -> RowSchedule:
    """Register blocking: reduce several overlapping rows at once, to reuse their loads."""
    *outer, last = problem.kept
    across = vector_width(last)
    if schedule.loop == "none":
        most = min(most, _MAX_PRINTED // (across * max(evaluate(problem.length, {}), 1)))
        return replace(schedule, across=across, blocks=_divisor(outer[-1], most))
    whole = size_of(outer)
    blocks = whole if isinstance(whole, int) and whole <= 9 else _divisor(outer[-1], most)
    along = _divisor(problem.run, min(most, _MAX_PRINTED // (across * blocks)))
    return replace(schedule, across=across, blocks=blocks, along=along)


def _divisor(size: Size, most: int) -> int:
    """The greatest number up to `most` that is sure to divide `size`."""
    return max(n for n in range(1, most + 1) if size % n == 0)


def _parts(device: DeviceInfo, problem: RowProblem, schedule: RowSchedule, sizes: SizeClass) -> int:
    rows, length = sizes.most(size_of(problem.kept)), sizes.most(problem.length)
    team = schedule.team
    steps = -(-length // (schedule.along * team))
    limit = min(_MAX_STEPS, MAX_ITERATIONS // (problem.reductions + 2))
    parts = max(-(-steps // limit), 1)
    if rows * length >= _LARGE:
        idle = BUSY[device.schedule] // (rows // (schedule.across * schedule.blocks) * team)
        if idle > 8:
            parts = max(parts, min(idle, math.isqrt(steps) * team, steps // 16))
    if parts * problem.reductions // team + limit > MAX_ITERATIONS:
        raise LimitError(f"cannot reduce {length} elements at once; reduce in two steps")
    return parts
