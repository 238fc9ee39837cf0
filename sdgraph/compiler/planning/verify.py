"""Checks that a plan's barriers are enough. It shares no code with what places them."""

from collections.abc import Iterable

from sdgraph.base.errors import HazardError
from sdgraph.compiler.plan import Barrier, Buffer, Dispatch, Loop, Plan, Step


def verify_plan(steps: Iterable[Step] | Plan) -> None:
    """Raise `HazardError` where two dispatches conflict with no barrier between them."""
    read: dict[Buffer, Dispatch | Loop] = {}
    written: dict[Buffer, Dispatch | Loop] = {}
    for step in steps.steps if isinstance(steps, Plan) else steps:
        if isinstance(step, Barrier):
            read, written = {}, {}
            continue
        if isinstance(step, Loop):
            verify_plan(step.steps)
        exclusive = [buffer for buffer in step.writes if buffer.role != "status"]
        for buffers, earlier, hazard in (
            (step.needs, written, "read-after-write"),
            (step.writes, read, "write-after-read"),
            (exclusive, written, "write-after-write"),
        ):
            for buffer in buffers:
                if buffer in earlier:
                    raise HazardError(
                        f"{step.name!r} has a {hazard} hazard with {earlier[buffer].name!r} on the "
                        f"buffer {buffer}, and there is no barrier between them"
                    )
        read.update(dict.fromkeys(step.needs, step))
        written.update(dict.fromkeys(step.writes, step))
