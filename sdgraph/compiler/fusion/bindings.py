"""Counts the bindings that values take. One too large for a binding takes several.

Its buffer is then bound in segments, and every load and store picks the segment by its address, so
no template and no op needs to know.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sdgraph.base.device_info import METAL_STORAGE_BUFFERS, DeviceInfo
from sdgraph.base.dims import Size, Sizes, evaluate
from sdgraph.base.dtypes import DType
from sdgraph.compiler.program import Program
from sdgraph.graph.kinds import AnchorOp
from sdgraph.graph.variable import Node, Variable
from sdgraph.kernels.codegen.storage import Segments, stored_bytes
from sdgraph.kernels.codegen.values import Tensor

Extent = tuple[Size, DType]


def extents_of(program: Program) -> set[Extent]:
    """The size and dtype of each value that the program could store."""
    values = [*program.leaves(), *(y for node in program.all_nodes() for y in node.outputs)]
    return {(value.size, value.dtype) for value in values}


@dataclass(frozen=True)
class Bindings:
    """All that fusion needs to know of the device and of the sizes.

    Attributes:
        room: the bindings that fusion may fill in one shader, less one for the status word. It is
            never more than Metal has, which reports more than it can bind.
        large: the segments of each extent that needs more than one.
    """

    room: int
    large: frozenset[tuple[Extent, Segments]]

    @classmethod
    def of(cls, device: DeviceInfo, extents: Iterable[Extent], sizes: Sizes) -> "Bindings":
        """For these sizes. It is the same for all sizes at which nothing is too large."""
        step = 2 ** (device.max_binding_bytes.bit_length() - 1)  # so that every offset is aligned
        needed = {(n, dtype): stored_bytes(evaluate(n, sizes), dtype) for n, dtype in extents}
        large = [
            (extent, Segments(-(-nbytes // step), step))
            for extent, nbytes in needed.items()
            if nbytes > device.max_binding_bytes
        ]
        return cls(min(device.max_storage_buffers, METAL_STORAGE_BUFFERS) - 1, frozenset(large))

    def segments(self, value: Variable) -> Segments:
        """How a value's buffer is bound."""
        found = (split for extent, split in self.large if extent == (value.size, value.dtype))
        return next(found, Segments())

    def tensor(self, value: Variable, guarded: bool = False) -> Tensor:
        """The tensor that stores a value."""
        return Tensor(value.shape, value.dtype, value.name, guarded, self.segments(value))

    def count(self, values: Iterable[Variable]) -> int:
        """The bindings that these values take."""
        return sum(self.segments(value).count for value in values)

    def besides_inputs(self, node: Node) -> int:
        """The bindings that a node's outputs and scratch memory take."""
        scratch = node.op.scratch_buffers if isinstance(node.op, AnchorOp) else 0
        return self.count(node.outputs) + scratch
