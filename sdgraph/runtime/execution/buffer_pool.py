"""The buffers that all the plans of one executor share, since they run one at a time."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from sdgraph.compiler.plan import Buffer, Dispatch
from sdgraph.runtime.device.gpu import ALIGNMENT, Gpu
from sdgraph.runtime.device.memory import Handle


@dataclass(eq=False)
class Derived:
    """The results of a plan's `once` dispatches by name, and the weights' versions behind them."""

    handles: dict[str, Handle] = field(default_factory=dict)
    versions: Sequence[int] | None = None


class Pool:
    """A buffer lasts as long as a plan uses it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._handles: WeakValueDictionary[tuple[int, int], Handle] = WeakValueDictionary()
        self._derived: WeakValueDictionary[Hashable, Derived] = WeakValueDictionary()

    def derived(self, once: Sequence[Dispatch]) -> Derived:
        """The results that plans share if they have the same `once` dispatches."""
        lasting = ([b.name for b in x.reads + x.writes if b.role != "temporary"] for x in once)
        key = tuple((x.wgsl, x.uniforms, *names) for x, names in zip(once, lasting, strict=True))
        return self._derived.setdefault(key, Derived())

    def take(
        self, buffers: Sequence[Buffer], derived: Derived, besides: int
    ) -> dict[Buffer, Handle]:
        """Memory for all but a plan's weights. It raises unless `besides` bytes more fit too."""
        gpu, slots = self._gpu, _slots([b for b in buffers if b.role in ("feed", "temporary")])
        kept = [buffer for buffer in buffers if buffer.role == "derived"]
        new = [slot[0] for slot in slots.values() if slot not in self._handles]
        new += [buffer.nbytes for buffer in kept if buffer.name not in derived.handles]
        gpu.memory.reserve(sum(new) + besides, "the plan")
        handles = {}
        for buffer, slot in slots.items():
            handles[buffer] = self._handles[slot] = self._handles.get(slot) or gpu.allocate(slot[0])
        for buffer in kept:
            found = derived.handles.get(buffer.name) or gpu.allocate(buffer.nbytes)
            handles[buffer] = derived.handles[buffer.name] = found
        return handles


def _slots(buffers: Sequence[Buffer]) -> dict[Buffer, tuple[int, int]]:
    """A size and a number for each buffer. Sizes are rounded up, so that near ones coincide."""
    taken: Counter[int] = Counter()
    slots = {}
    for buffer in buffers:
        step = max(2 ** buffer.nbytes.bit_length() // 8, ALIGNMENT)  # wastes at most a quarter
        size = -(-buffer.nbytes // step) * step
        slots[buffer] = size, taken[size]
        taken[size] += 1
    return slots
