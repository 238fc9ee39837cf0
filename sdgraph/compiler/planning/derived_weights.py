"""Finds the work that depends only on weights that the program does not update.

Examples are the scale of a batch norm at inference, or a masked matrix. Its results get buffers of
their own, and a run skips it unless one of those weights has changed.
"""

from collections import Counter, defaultdict

from sdgraph.base.dims import evaluate, symbols
from sdgraph.compiler.fusion.fuse import Fused, LoopTask, Task
from sdgraph.compiler.planning.choose_schedules import Work, launches_in
from sdgraph.kernels.codegen.kernel import STATUS
from sdgraph.kernels.codegen.values import Tensor

#: The most bytes that one program derives in advance. Past this it computes them in every run.
MAX_BYTES = 256 << 20


def find_derived(fused: Fused, work: Work) -> tuple[set[Task | LoopTask], set[Tensor]]:
    """The tasks that need run only once, and those of their results that other tasks read."""
    reads: defaultdict[Task | LoopTask, set[Tensor]] = defaultdict(set)
    writes: defaultdict[Task | LoopTask, set[Tensor]] = defaultdict(set)
    varying: set[Task | LoopTask] = set()
    for item in work:  # a loop counts as one task
        for launch in (scheduled.launch for scheduled in launches_in([item])):
            reads[item.task].update(launch.reads)
            writes[item.task].update(launch.writes)
            sizes = [*launch.uniforms, *(tensor.size for tensor in launch.writes)]
            if isinstance(item.task, LoopTask) or any(any(symbols(size)) for size in sizes):
                varying.add(item.task)

    writers = Counter(tensor for written in writes.values() for tensor in written)
    lasting = {STATUS, *fused.leaves.values()}
    weights = (tensor for leaf, tensor in fused.leaves.items() if leaf.kind != "placeholder")
    # To keep what is made of a packed weight would undo the packing.
    fixed = {tensor for tensor in weights if not writers[tensor] and not tensor.format.packed}
    candidates, room = set(), MAX_BYTES
    for task, written in writes.items():
        inputs = reads[task] - written
        own = all(writers[tensor] == 1 and tensor not in lasting for tensor in written)
        if inputs and inputs <= fixed and own and task not in varying:
            nbytes = sum(evaluate(tensor.nbytes, {}) for tensor in written)
            if nbytes <= room:
                candidates.add(task)
                fixed |= written
                room -= nbytes

    # What leads only to outputs is what the caller asked for, and is not worth keeping.
    needed = {tensor for task in reads if task not in candidates for tensor in reads[task]}
    once = set()
    for task in reversed(writes):
        if task in candidates and not needed.isdisjoint(writes[task]):
            once.add(task)
            needed |= reads[task]
    used = {*fused.outputs, *(t for task in reads if task not in once for t in reads[task])}
    return once, {tensor for task in once for tensor in writes[task] & used}
