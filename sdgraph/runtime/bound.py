"""A plan bound to a device: its buffers, pipelines and bind groups, made once.

A command buffer cannot be submitted twice, so every run encodes again, and encoding is kept to a
loop over what is made here.
"""

from collections import Counter
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple

import numpy as np

from sdgraph.compiler.plan import Buffer, Dispatch, Plan
from sdgraph.runtime.commands import Commands, Status
from sdgraph.runtime.gpu import Access, Binding, Gpu, Handle, Pipeline
from sdgraph.runtime.residence import Weight

#: The buffers of an executor's plans, by size and number. Plans run one at a time, and share them.
Pool = MutableMapping[tuple[int, int], Handle]

#: WebGPU's default alignment for the offset of a binding.
_ALIGNMENT = 256


class _Call(NamedTuple):
    pipeline: Pipeline
    group: Handle
    grid: tuple[int, int, int]
    work: int


class BoundPlan:
    """Everything that a plan needs on a device, which the caller must hold."""

    def __init__(self, plan: Plan, gpu: Gpu, pool: Pool, status: Status) -> None:
        self.plan, self._gpu = plan, gpu
        used = [b for step in plan.dispatches for b in step.reads + step.writes]
        buffers = list(dict.fromkeys([*plan.leaves.values(), *plan.outputs, *used]))
        slots = _slots([buffer for buffer in buffers if buffer.role in ("feed", "temporary")])
        held = {leaf: buffer for leaf, buffer in plan.leaves.items() if buffer.role == "weight"}
        new = [b.nbytes for leaf, b in held.items() if not Weight.existing(leaf, gpu)]
        gpu.reserve(
            sum(new) + sum(slot[0] for slot in slots.values() if slot not in pool), "the plan"
        )

        self.weights = {leaf: Weight.of(leaf, gpu) for leaf in held}
        self.handles = {buffer: self.weights[leaf].stored.buffer for leaf, buffer in held.items()}
        self.handles |= {
            buffer: status.word.buffer for buffer in buffers if buffer.role == "status"
        }
        for buffer, slot in slots.items():
            self.handles[buffer] = pool[slot] = pool.get(slot) or gpu.allocate(slot[0])
        self._uniforms = self._upload_uniforms(plan.dispatches)
        self._calls = [self._bind(s) if isinstance(s, Dispatch) else None for s in plan.steps]

    def encode(self, commands: Commands) -> None:
        """Add one run of the plan to `commands`."""
        for call in self._calls:
            if call is None:
                commands.barrier()
            else:
                commands.dispatch(*call)
        commands.barrier()

    def _upload_uniforms(self, dispatches: Sequence[Dispatch]) -> Mapping[tuple[int, ...], Binding]:
        """One buffer with each distinct set of sizes."""
        distinct = list(dict.fromkeys(step.uniforms for step in dispatches if step.uniforms))
        if not distinct:
            return {}
        stride = -(-4 * max(map(len, distinct)) // _ALIGNMENT) * _ALIGNMENT
        table = np.zeros((len(distinct), stride // 4), np.int32)
        for row, values in zip(table, distinct, strict=True):
            row[: len(values)] = values
        buffer = self._gpu.allocate(table.nbytes, "uniform")
        self._gpu.write(buffer, table)
        return {values: Binding(buffer, stride, n * stride) for n, values in enumerate(distinct)}

    def _bind(self, step: Dispatch) -> _Call:
        accesses: list[Access] = ["read-only-storage" for _ in step.reads]
        accesses += ["storage" for _ in step.writes]
        handles = [self.handles[buffer] for buffer in step.reads + step.writes]
        bindings = list(map(Binding, handles, step.binding_bytes))
        if step.uniforms:
            accesses.append("uniform")
            bindings.append(self._uniforms[step.uniforms])
        pipeline = self._gpu.pipeline(step.wgsl, tuple(accesses), step.name)
        return _Call(pipeline, self._gpu.bind(pipeline, bindings), step.workgroups, step.work)


def _slots(buffers: Sequence[Buffer]) -> dict[Buffer, tuple[int, int]]:
    """A place in the pool for each buffer. Sizes are rounded up, so that near ones coincide."""
    taken: Counter[int] = Counter()
    slots = {}
    for buffer in buffers:
        step = max(1 << buffer.nbytes.bit_length() >> 3, _ALIGNMENT)
        size = -(-buffer.nbytes // step) * step
        slots[buffer] = size, taken[size]
        taken[size] += 1
    return slots
