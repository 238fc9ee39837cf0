"""Chooses the tiling of the attention kernel, for each family of device.

An invocation owns a few rows, and all those of a workgroup visit the same row at the same time. So
the one real choice is how they share its loads: a GPU stages it in workgroup memory, and a software
adapter has each lane of a subgroup load a piece and broadcast it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.errors import LimitError
from sdgraph.kernels.codegen.kernel import MAX_ITERATIONS

#: The widest head that a sweep takes. Its rows are held in registers, and its products unrolled.
MAX_WIDTH = 256
#: Below this many multiply-adds, compiling for more rows takes longer than it will ever save.
_SMALL_WORK = 1 << 22


class Extents(NamedTuple):
    """The concrete sizes of a sweep. Widths count blocks of four.

    Attributes:
        owned, visited: the rows of each item along the two axes of the score matrix.
        multiplied: the width of all the products that a pair of rows needs.
        carried: the width of the result.
        loaded: the width of all that is read of a visited row.
    """

    items: int
    owned: int
    visited: int
    multiplied: int
    carried: int
    loaded: int

    @property
    def work(self) -> int:
        """The multiply-adds, with no pair left out."""
        return self.items * self.owned * self.visited * 4 * (self.multiplied + self.carried)


@dataclass(frozen=True)
class SweepTiling:
    """The schedule of a sweep.

    Attributes:
        rows: the rows that an invocation owns.
        strips: the pieces of the result's width. Each has workgroups of its own.
        sharing: how the invocations share the loads of a visited row.
        span: the lanes of a subgroup, or the rows that are staged at a time.
        rolled: whether the driver is kept from unrolling short loops.
    """

    workgroup_size: int
    rows: int
    strips: int
    sharing: Literal["none", "subgroup", "workgroup"] = "none"
    span: int = 1
    rolled: bool = False


def choose_tiling(device: DeviceInfo, actual: Extents, static: bool) -> SweepTiling:
    """Unless the sizes are `static`, the shader's text does not depend on them."""
    gpu, lanes = device.schedule == "gpu", device.subgroup_size
    strips = -(-actual.carried // (16 if gpu else 32))
    sharing: Literal["none", "subgroup", "workgroup"]
    if gpu:
        size = device.workgroup_size or min(
            32 if static and actual.owned <= 32 else 64, device.max_workgroup_size
        )
        span = min(32, device.max_workgroup_bytes // (16 * actual.loaded))
        rows, sharing = 1, "workgroup" if span > 1 else "none"
    else:
        size, span = device.workgroup_size or max(lanes, 8), lanes
        sharing = "subgroup" if lanes > 1 and size % lanes == 0 else "none"
        small = static and (actual.work < _SMALL_WORK or actual.owned <= size)
        rows = 1 if small or actual.multiplied > 64 else 2
    _require_few_iterations(actual, size, span if sharing == "workgroup" else 0)
    return SweepTiling(size, rows, strips, sharing, span, rolled=not gpu)


def _require_few_iterations(actual: Extents, workgroup_size: int, staged: int) -> None:
    most = MAX_ITERATIONS
    if staged:
        ends = 6  # the outer loop's own step, and the last tests of the three inside it
        most = most // (staged + -(-staged * actual.loaded // workgroup_size) + ends) * staged
    if actual.visited > most:
        raise LimitError(
            f"attention over {actual.visited:,} steps is more than the {most:,} that one shader "
            "may loop over; attend to the sequence in pieces"
        )
