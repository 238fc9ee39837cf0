"""Gives each tensor a buffer. Temporaries whose lifetimes do not overlap share one.

They share whole buffers, and there is no arena, because wgpu refuses to bind one buffer both
read-only and read-write in a dispatch, even at different offsets.
"""

import bisect
from collections.abc import Iterator, Mapping, Sequence

from sdgraph.base.dims import Sizes
from sdgraph.compiler.fusion.fuse import Fused
from sdgraph.compiler.plan import Buffer, Memory
from sdgraph.compiler.planning.schedule import Scheduled, Work, launches_in, tensor_bytes
from sdgraph.kernels.codegen.kernel import STATUS
from sdgraph.kernels.codegen.values import Tensor

#: A free buffer is reused only for a tensor within this factor of its size.
_SLACK = 2


def assign_buffers(fused: Fused, work: Work, sizes: Sizes) -> dict[Tensor, Buffer]:
    """The buffer of every leaf, every output and every tensor that a launch binds."""
    buffers = {STATUS: Buffer(STATUS.name, 4, "status")}
    for leaf, tensor in fused.leaves.items():
        fed = leaf.kind == "placeholder"
        buffers[tensor] = Buffer(
            leaf.name, tensor_bytes(tensor, sizes), "feed" if fed else "weight"
        )

    uses = [*_uses(work), fused.outputs]
    last_use = {tensor: time for time, tensors in enumerate(uses) for tensor in tensors}
    free: list[Buffer] = []  # by size, and among equals the longest free first
    count = 0
    for time, tensors in enumerate(uses):
        for tensor in tensors:
            if tensor not in buffers:
                needed = tensor_bytes(tensor, sizes)
                reused = _take(free, needed)
                buffers[tensor] = reused or Buffer(f"t{count}", needed, "temporary")
                count += reused is None
        for tensor in dict.fromkeys(tensors):
            if last_use[tensor] == time and buffers[tensor].role == "temporary":
                bisect.insort(free, buffers[tensor], key=lambda buffer: buffer.nbytes)
    return buffers


def _uses(work: Work) -> Iterator[Sequence[Tensor]]:
    """The tensors in use at each moment. What a loop holds is in use at both of its ends."""
    for item in work:
        if isinstance(item, Scheduled):
            yield item.launch.reads + item.launch.writes
        else:
            held = [*item.task.held, *(item.opening.launch.writes if item.opening else ())]
            yield from (held, *_uses(item.body), held)


def _take(free: list[Buffer], needed: int) -> Buffer | None:
    """The smallest free buffer that is large enough, or else a slightly smaller one, enlarged."""
    place = bisect.bisect_left(free, needed, key=lambda buffer: buffer.nbytes)
    if place < len(free) and free[place].nbytes <= needed * _SLACK:
        return free.pop(place)
    if place > 0 and free[place - 1].nbytes * _SLACK >= needed:
        free[place - 1].nbytes = needed
        return free.pop(place - 1)
    return None


def measure(work: Work, buffers: Mapping[Tensor, Buffer], sizes: Sizes) -> Memory:
    """How much of the buffers' memory is weights, reserve and workspace."""
    launches = list(launches_in(work))
    forward = {t for item in launches if item.task.phase == "forward" for t in item.launch.writes}
    kept: dict[Buffer, int] = {}
    for item in launches:
        for tensor in item.launch.reads if item.task.phase != "forward" else ():
            buffer = buffers[tensor]
            if tensor in forward and buffer.role == "temporary":
                kept[buffer] = max(kept.get(buffer, 0), tensor_bytes(tensor, sizes))
    distinct = set(buffers.values())
    weights = sum(buffer.nbytes for buffer in distinct if buffer.role == "weight")
    others = sum(buffer.nbytes for buffer in distinct if buffer.role in ("feed", "temporary"))
    return Memory(weights, sum(kept.values()), others - sum(kept.values()))
