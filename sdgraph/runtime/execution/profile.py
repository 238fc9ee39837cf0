"""Times each dispatch of a plan."""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from sdgraph.base.dtypes import int64
from sdgraph.base.text_tables import table
from sdgraph.compiler.plan import Dispatch
from sdgraph.runtime.device.commands import Commands, Stored
from sdgraph.runtime.device.gpu import Gpu
from sdgraph.runtime.device.wgpu_internals import timestamp_period
from sdgraph.runtime.execution.bound_plan import BoundPlan

#: WebGPU's limit on the queries of one set.
_MAX_QUERIES = 4096


@dataclass(frozen=True)
class Timing:
    """The time of one dispatch. In a loop, it is that of one round."""

    dispatch: Dispatch
    seconds: float

    @property
    def gflops(self) -> float:
        """Billions of operations a second, by a rough count."""
        return self.dispatch.work / max(self.seconds, 1e-9) / 1e9

    @property
    def gigabytes_per_second(self) -> float:
        """The rate if each byte that it reads or writes were moved once."""
        return self.dispatch.traffic / max(self.seconds, 1e-9) / 1e9


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of each dispatch, in the plan's order. Print it for a table.

    `clock` is `"timestamps"` where the device timed itself. Where it cannot, or its timestamps are
    all zero, it is `"host"`, and each time includes a submission and a wait.
    """

    timings: Sequence[Timing]
    clock: str

    @property
    def seconds(self) -> float:
        """The sum of the times."""
        return sum(timing.seconds for timing in self.timings)

    def __repr__(self) -> str:
        rows = [
            (
                f"{timing.seconds * 1e3:.3f}",
                f"{timing.seconds / (self.seconds or 1):.1%}",
                f"{timing.gflops:.2f}",
                f"{timing.gigabytes_per_second:.2f}",
                timing.dispatch.phase,
                timing.dispatch.name,
            )
            for timing in self.timings
        ]
        total = f"{self.seconds * 1e3:.3f} ms in {len(rows)} dispatches, by {self.clock} clock"
        return table(("ms", "share", "GFLOP/s", "GB/s", "phase", "ops"), rows) + "\n" + total

    def chrome_trace(self) -> dict[str, object]:
        """The dispatches end to end, in the format of Perfetto and `chrome://tracing`."""
        starts = np.cumsum([0, *(timing.seconds for timing in self.timings)])
        events = [
            {
                "name": timing.dispatch.name,
                "cat": timing.dispatch.phase,
                "ph": "X",
                "pid": 0,
                "tid": 0,
                "ts": float(start) * 1e6,
                "dur": timing.seconds * 1e6,
                "args": {"GFLOP/s": timing.gflops, "GB/s": timing.gigabytes_per_second},
            }
            for timing, start in zip(self.timings, starts, strict=False)
        ]
        return {"traceEvents": events, "displayTimeUnit": "ms"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write `chrome_trace` as a JSON file."""
        Path(path).write_text(json.dumps(self.chrome_trace()), encoding="utf-8")


def measure(gpu: Gpu, bound: BoundPlan, rounds: int) -> Profile:
    """The least time of each dispatch over some rounds, after one that compiles and warms up."""
    dispatches = bound.plan.dispatches
    tick = timestamp_period(gpu.raw) if "timestamp-query" in gpu.raw.features else None
    clock, once = ("timestamps", partial(_by_timestamps, tick)) if tick else ("host", _by_host)
    warming = once(gpu, bound, dispatches)
    if dispatches and not any(warming):  # as on macOS 26, where every timestamp is zero
        clock, once = "host", _by_host
    times = np.min([once(gpu, bound, dispatches) for _ in range(rounds)], axis=0)
    timings = [
        Timing(step, float(seconds)) for step, seconds in zip(dispatches, times, strict=True)
    ]
    return Profile(timings, clock)


def _by_timestamps(
    tick: float, gpu: Gpu, bound: BoundPlan, dispatches: Sequence[Dispatch]
) -> list[float]:
    seconds: list[float] = []
    for start in range(0, len(dispatches), _MAX_QUERIES // 2):
        batch = dispatches[start : start + _MAX_QUERIES // 2]
        queries = gpu.raw.create_query_set(type="timestamp", count=2 * len(batch))
        ticks = Stored(gpu.allocate(16 * len(batch), "queries"), (len(batch), 2), int64)
        commands = Commands(gpu)
        for number, dispatch in enumerate(batch):
            commands.stop_if_interrupted()
            writes = {
                "query_set": queries,
                "beginning_of_pass_write_index": 2 * number,
                "end_of_pass_write_index": 2 * number + 1,
            }
            commands.timed_dispatch(*bound.call(dispatch), writes)
        commands.resolve(queries, ticks.buffer)
        seconds += list(np.diff(commands.submit([ticks])[0])[:, 0] * tick)
    return seconds


def _by_host(gpu: Gpu, bound: BoundPlan, dispatches: Sequence[Dispatch]) -> list[float]:
    marker, seconds = Stored(gpu.allocate(8), (), int64), []
    for dispatch in dispatches:
        start, commands = time.perf_counter(), Commands(gpu)
        commands.stop_if_interrupted()
        commands.dispatch(*bound.call(dispatch))
        commands.submit([marker])
        seconds.append(time.perf_counter() - start)
    return seconds
