"""The passes, in order. `lower` and `fuse` run once for an executor, `make_plan` for each size."""

from collections.abc import Mapping
from functools import partial

from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Sizes, evaluate
from sdgraph.compiler.fusion.fuse import Fused
from sdgraph.compiler.passes.cse import share
from sdgraph.compiler.passes.expand import expand
from sdgraph.compiler.passes.fold import fold
from sdgraph.compiler.passes.lower_loops import nest
from sdgraph.compiler.passes.nan_checks import check_for_nan
from sdgraph.compiler.passes.prune import prune
from sdgraph.compiler.plan import Buffer, Dispatch, Loop, Plan, Step
from sdgraph.compiler.planning.barriers import place_barriers
from sdgraph.compiler.planning.buffers import assign_buffers, measure
from sdgraph.compiler.planning.schedule import (
    Choice,
    Scheduled,
    ScheduledLoop,
    Work,
    bound_ranges,
    schedule,
)
from sdgraph.compiler.planning.verify import verify_plan
from sdgraph.compiler.program import Program
from sdgraph.kernels.codegen.kernel import STATUS
from sdgraph.kernels.codegen.values import Tensor


def lower(
    program: Program, *, training: bool, for_numpy: bool = False, check_nan: bool = False
) -> Program:
    """The same program in primitives, with nothing computed twice or in vain."""
    program = check_for_nan(program) if check_nan else program
    program = expand(program, for_numpy=for_numpy)
    program = fold(program, training=training)
    program = share(program)
    lower_body = partial(lower, training=training, for_numpy=for_numpy, check_nan=check_nan)
    return prune(nest(program, lower_body))


def make_plan(fused: Fused, device: DeviceInfo, sizes: Sizes, choose: Choice | None = None) -> Plan:
    """Schedule the kernels, assign buffers, place barriers, and verify the result."""
    work = schedule(fused, device, sizes, choose)
    buffers = assign_buffers(fused, work, sizes)
    steps = _steps(work, buffers, sizes)
    verify_plan(steps)
    return Plan(
        steps,
        measure(work, buffers, sizes),
        {leaf: buffers[tensor] for leaf, tensor in fused.leaves.items()},
        [buffers[tensor] for tensor in fused.outputs],
    )


def _steps(work: Work, buffers: Mapping[Tensor, Buffer], sizes: Sizes) -> list[Step]:
    def dispatch(item: Scheduled) -> Dispatch:
        task, launch = item.task, item.launch
        offsets, nbytes = zip(*bound_ranges(launch, sizes), strict=True)
        return Dispatch(
            name=f"{task.name} ({launch.part})" if launch.part else task.name,
            phase=task.phase,
            reads=tuple(buffers[tensor] for tensor in launch.reads),
            writes=tuple(buffers[tensor] for tensor in launch.writes),
            wgsl=launch.source,
            workgroups=item.grid,
            workgroup_size=launch.workgroup_size,
            uniforms=tuple(evaluate(value, sizes) for value in launch.uniforms),
            gate=item.gate and (buffers[item.gate[0]], item.gate[1]),
            binding_bytes=nbytes,
            binding_offsets=offsets,
            work=evaluate(launch.work, sizes),
            traffic=item.traffic,
            cost=item.cost(sizes),
        )

    def loop(item: ScheduledLoop) -> Loop:
        body = _steps([item.opening, *item.body] if item.opening else item.body, buffers, sizes)
        gate = buffers[item.opening.launch.writes[0]] if item.opening else None
        return Loop(item.task.name, item.task.phase, body, item.count, gate, buffers[STATUS])

    return place_barriers([dispatch(x) if isinstance(x, Scheduled) else loop(x) for x in work])
