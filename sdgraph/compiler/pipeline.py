"""The passes, in order. `lower` and `fuse` run once for an executor, `make_plan` for each size."""

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Sizes, evaluate
from sdgraph.compiler.barriers import place_barriers
from sdgraph.compiler.buffers import assign_buffers, measure
from sdgraph.compiler.expand import expand
from sdgraph.compiler.fold import fold
from sdgraph.compiler.fuse import Fused
from sdgraph.compiler.plan import Dispatch, Plan
from sdgraph.compiler.program import Program
from sdgraph.compiler.prune import prune
from sdgraph.compiler.schedule import schedule, tensor_bytes
from sdgraph.compiler.share import share
from sdgraph.compiler.verify import verify_plan


def lower(program: Program, *, training: bool, for_numpy: bool = False) -> Program:
    """The same program in primitives, with nothing computed twice or in vain."""
    program = expand(program, for_numpy=for_numpy)
    program = fold(program, training=training)
    program = share(program)
    return prune(program)


def make_plan(fused: Fused, device: DeviceInfo, sizes: Sizes) -> Plan:
    """Schedule the kernels, assign buffers, place barriers, and verify the result."""
    work = schedule(fused, device, sizes)
    buffers = assign_buffers(fused, work, sizes)
    dispatches = [
        Dispatch(
            name=f"{task.name} ({launch.part})" if launch.part else task.name,
            phase=task.phase,
            reads=tuple(buffers[tensor] for tensor in launch.reads),
            writes=tuple(buffers[tensor] for tensor in launch.writes),
            wgsl=launch.source,
            workgroups=grid,
            workgroup_size=launch.workgroup_size,
            uniforms=tuple(evaluate(value, sizes) for value in launch.uniforms),
            binding_bytes=tuple(tensor_bytes(t, sizes) for t in launch.reads + launch.writes),
            work=evaluate(launch.work, sizes),
        )
        for task, launch, grid in work
    ]
    steps = place_barriers(dispatches)
    verify_plan(steps)
    return Plan(
        steps,
        measure(work, buffers, sizes),
        {leaf: buffers[tensor] for leaf, tensor in fused.leaves.items()},
        [buffers[tensor] for tensor in fused.outputs],
    )
