"""What a kernel is: a template, the values that it reads, and the epilogue that it stores.

A kernel is described once, on symbolic sizes. Given a class of sizes it chooses a schedule, which
is plain data, and the schedule alone decides the text of its shaders.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Size
from sdgraph.base.dtypes import int32
from sdgraph.base.size_class import SizeClass
from sdgraph.kernels.codegen.index import unflatten
from sdgraph.kernels.codegen.scalars import Expr
from sdgraph.kernels.codegen.values import Result, Tensor, Value

if TYPE_CHECKING:
    from sdgraph.kernels.codegen.shader_builder import Code

#: The most loop iterations that one invocation may run, over all of its loops together. Some
#: drivers end every loop, with no error, at 65,535.
MAX_ITERATIONS = 60_000

#: The word in which a failed check leaves its number. It stays set until the host has read it.
STATUS = Tensor((), int32, "status")

Schedule = TypeVar("Schedule", bound=Hashable)


@dataclass(frozen=True)
class Launch:
    """One shader with its arguments, on symbolic sizes.

    Attributes:
        reads, writes: the storage bindings, numbered in this order, with a tensor once for each
            of its segments. One that is no input or output of the kernel is scratch memory.
        uniforms: the `i32` fields of one more binding, if there are any.
        workgroups: their number, which the planner folds into a grid; or the grid itself.
        part: what this launch does, if its kernel has several.
        work: a rough count of arithmetic operations, or of the elements that it goes through.
        operations_per_work: what each of those costs, with the ops that are fused in.
    """

    source: str
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    uniforms: tuple[Size, ...]
    workgroups: Size | tuple[int, int, int]
    workgroup_size: tuple[int, int, int]
    part: str = ""
    work: Size = 0
    operations_per_work: int = 32


@dataclass(frozen=True)
class Epilogue:
    """A kernel's final stores: pairs of a tensor and the value written to it, all of one size."""

    stores: tuple[tuple[Tensor, Value], ...]

    def write(self, code: Code, address: Size, lanes: Sequence[Mapping[Result, Expr]]) -> None:
        """Store one element of each tensor at `address`, or four in a row.

        `lanes` has the template's results for each. Every load comes before the first store,
        since a tensor may be updated in place.
        """
        for tensor, _ in self.stores:
            code.will_store(tensor, len(lanes))
        elements = []
        for lane, results in enumerate(lanes):
            code.results.update(results)
            elements.append(
                [value.at(code, unflatten(address + lane, value.shape)) for _, value in self.stores]
            )
        for (tensor, _), values in zip(self.stores, zip(*elements, strict=True), strict=True):
            code.store(tensor, address, values)


class Kernel(ABC, Generic[Schedule]):
    """The work of one shader, or of a few where it has to be split."""

    @abstractmethod
    def schedule(self, device: DeviceInfo, sizes: SizeClass) -> Schedule:
        """Choose how to do the work. Few choices should differ in text, since each is compiled."""

    def candidates(self, device: DeviceInfo, sizes: SizeClass) -> Sequence[Schedule]:
        """Other schedules that are valid for this class of sizes, for a tuner to try."""
        return ()

    @abstractmethod
    def launches(self, schedule: Schedule) -> list[Launch]:
        """The shaders to run, in order."""
