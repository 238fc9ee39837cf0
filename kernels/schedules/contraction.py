"""Chooses how a contraction is cut into tiles, for each family of device.

A GPU wants large tiles staged in workgroup memory. A software adapter runs a subgroup as the lanes
of one vector instruction, pays about a dozen multiply-adds for each load, and is slowed by
barriers; it wants large tiles in registers, with the left operand loaded once for a subgroup.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.errors import LimitError
from sdgraph.kernels.codegen.kernel import MAX_ITERATIONS
from sdgraph.kernels.schedules.common import BUSY, choose_workgroup_size, power_of_two

#: The most steps of four products that one invocation adds up.
_MAX_STEPS = 4096
#: Below this many multiply-adds, compiling a large tile takes longer than it will ever save.
_SMALL_WORK = 1 << 20
#: The cost of a load and of a subgroup broadcast on a software adapter, in multiply-adds.
_LOAD_COST, _BROADCAST_COST = 14, 2
#: The steps of four that a workgroup stages at a time.
DEPTH = 4


class Problem(NamedTuple):
    """The concrete sizes of a batch of matrix products."""

    batch: int
    rows: int
    columns: int
    length: int


@dataclass(frozen=True)
class Tiling:
    """The schedule of a contraction.

    Attributes:
        rows, columns: the outputs of one invocation.
        team_rows, team_columns: the invocations that share the loads of one tile.
        sharing: how they share: `"none"`, by `"subgroup"` broadcast, or in `"workgroup"` memory.
        parts: the pieces of the reduced axis, which a second dispatch adds up.
        rolled: whether the driver is kept from unrolling short loops.
    """

    workgroup_size: int
    rows: int
    columns: int
    team_rows: int = 1
    team_columns: int = 1
    sharing: str = "none"
    parts: int = 1
    rolled: bool = False

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and columns of output that one team computes."""
        return self.rows * self.team_rows, self.columns * self.team_columns

    def invocations(self, problem: Problem) -> int:
        """The invocations for each part."""
        rows, columns = self.tile
        tiles = problem.batch * -(-problem.rows // rows) * -(-problem.columns // columns)
        return tiles * self.team_rows * self.team_columns


def choose_tiling(device: DeviceInfo, problem: Problem) -> Tiling:
    """The tile that the rules of the device's family give."""
    return _for_gpu(device, problem) if device.schedule == "gpu" else _for_cpu(device, problem)


def other_tilings(device: DeviceInfo, problem: Problem) -> list[Tiling]:
    """A handful of tiles that win on some devices."""
    if device.schedule == "cpu":
        return _register_tilings(device, problem)[:4]
    teams = [(4, 8, 8), (4, 16, 16), (8, 8, 8), (8, 8, 16), (8, 16, 16), (8, 8, 32), (16, 8, 16)]
    staged = [Tiling(a * b, rows, 4, a, b, "workgroup") for rows, a, b in teams]
    plain = [Tiling(device.workgroup_size or 64, *shape) for shape in ((1, 4), (4, 4), (8, 8))]
    return [tiling for tiling in staged + plain if _fits(tiling, device)]


def split(tiling: Tiling, device: DeviceInfo, actual: Problem) -> Tiling:
    """`tiling`, with the reduced axis cut up if it is too long, or the tiles are too few."""
    steps = -(-actual.length // 4)
    parts = -(-steps // _MAX_STEPS)
    if parts > MAX_ITERATIONS:
        raise LimitError(f"cannot add {actual.length:,} products at once; multiply in pieces")
    idle = BUSY[device.schedule] // max(tiling.invocations(actual), 1)
    if idle >= 4 and actual.length >= 1024 and math.prod(actual) >= _SMALL_WORK:
        parts = max(parts, min(idle, steps // 64))
    return replace(tiling, parts=max(parts, 1))


def _for_gpu(device: DeviceInfo, problem: Problem) -> Tiling:
    size = choose_workgroup_size(device)
    if problem.rows == 1:
        return Tiling(choose_workgroup_size(device, gpu=64), 1, 4)
    rows = 8 if problem.rows >= 512 and problem.columns >= 64 else 4
    team_columns = math.gcd(size, min(16, power_of_two(-(-problem.columns // 4))))
    team_rows = size // team_columns
    if not device.workgroup_size:
        team_rows = min(
            team_rows, 32, max(power_of_two(-(-problem.rows // rows)), 32 // team_columns)
        )
    tiling = Tiling(team_rows * team_columns, rows, 4, team_rows, team_columns, "workgroup")
    return tiling if _fits(tiling, device) else Tiling(size, rows, 4)


def _fits(tiling: Tiling, device: DeviceInfo) -> bool:
    staged = sum(tiling.tile) * DEPTH * 16 if tiling.sharing == "workgroup" else 0
    return (
        staged <= device.max_workgroup_bytes
        and tiling.workgroup_size <= device.max_workgroup_size
        and device.workgroup_size in (None, tiling.workgroup_size)
    )


def _for_cpu(device: DeviceInfo, problem: Problem) -> Tiling:
    best = _register_tilings(device, problem)[0]
    small = math.prod(problem) < _SMALL_WORK
    plain = Tiling(best.workgroup_size, 1 if problem.rows == 1 else 4, 4, rolled=True)
    return plain if small else best


def _register_tilings(device: DeviceInfo, problem: Problem) -> list[Tiling]:
    """The tiles for a software adapter, cheapest first."""
    lanes = device.subgroup_size
    size = device.workgroup_size or max(lanes, 8)
    shapes = [(1, 4), (1, 16), (4, 4), (4, 8), (8, 4), (4, 16), (16, 4), (8, 8), (8, 12)]
    candidates = [Tiling(size, rows, columns) for rows, columns in shapes]
    if 0 < lanes <= 16 and size % lanes == 0:
        candidates += [Tiling(size, 4 * lanes, n, 1, lanes, "subgroup") for n in (4, 8)]

    def cost(tiling: Tiling) -> int:
        loads = tiling.rows // tiling.team_columns + tiling.columns
        broadcasts = tiling.rows if tiling.sharing == "subgroup" else 0
        step = tiling.rows * tiling.columns + loads * _LOAD_COST + broadcasts * _BROADCAST_COST
        return step * tiling.invocations(problem)

    return [replace(tiling, rolled=True) for tiling in sorted(candidates, key=cost)]
