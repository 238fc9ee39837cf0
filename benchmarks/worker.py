"""Times one workload on several engines, each in a process of its own.

The engines take turns, in short rounds, and only one runs at a time. A machine's speed drifts with
its temperature and its other tenants, and so the drift falls on all of them alike.
"""

import faulthandler
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.engines import Engine
from benchmarks.workloads import WORKLOADS

#: The calls whose results are compared. In a training step, each depends on the updates before it.
_CHECKED_CALLS = 4
_SECONDS_PER_TURN = 0.25
_TIME_LIMIT = 900

#: In a worker's process, what it runs.
_engine: Engine


@dataclass
class Report:
    """What one engine did. Times are in seconds.

    Attributes:
        first: the time of the first call, building and compiling included.
        results: those of the first and the last checked call.
        times: the median of each turn. Pooled, the calls of quiet turns would outnumber the rest.
        dispatches, kernels: for sdgraph, their number, and the least time that the device took.
    """

    first: float
    results: list[Any]
    times: list[float] = field(default_factory=list)
    dispatches: int = 0
    kernels: float = float("inf")

    @property
    def median(self) -> float:
        """The time of a warm call."""
        return statistics.median(self.times)


def race(
    workload: str, engines: list[str], *, cold: bool = False, rounds: int = 11
) -> dict[str, Report]:
    """The reports of those engines that have the workload.

    `"ours:gpu"` forces a family of schedules on sdgraph. `cold` starts with empty shader caches.
    """
    with ExitStack() as stack:
        workers = {name: _Worker(name, stack, cold) for name in engines}
        started = {name: worker.call(_start, name, workload) for name, worker in workers.items()}
        reports = {name: report for name, report in started.items() if report}
        for _ in range(rounds):
            for name, report in reports.items():
                seconds, report.dispatches, kernels = workers[name].call(_take_turn)
                report.times.append(seconds)
                report.kernels = min(report.kernels, kernels)
        return reports


def median_seconds(call: Callable[[], object]) -> float:
    """The median time of one turn's calls, of which there is at least one."""
    times: list[float] = []
    while sum(times) < _SECONDS_PER_TURN:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class _Worker:
    """A process, which ends with `stack`."""

    def __init__(self, name: str, stack: ExitStack, cold: bool) -> None:
        self.name, settings = name, {"BENCHMARK_SCHEDULE": name.partition(":")[2]}
        if cold:
            hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            settings |= {"XDG_CACHE_HOME": cache, "HF_HOME": hub}
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up, (settings,))
        self._pool = stack.enter_context(pool)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except Exception as error:
            advice = "" if self.name.startswith("ours") else "\n--engines can leave it out"
            raise SystemExit(f"{self.name} failed: {error!r}{advice}") from None


def _set_up(settings: Mapping[str, str]) -> None:
    os.environ.update(settings)
    faulthandler.dump_traceback_later(_TIME_LIMIT, exit=True)


def _start(name: str, workload: str) -> Report | None:
    global _engine
    module = importlib.import_module(f"benchmarks.engines.{name.partition(':')[0]}")
    build = getattr(module, WORKLOADS[workload].kind, None)
    if build is None:
        return None
    weights, inputs = WORKLOADS[workload].make()
    start = time.perf_counter()
    _engine = build(weights, inputs)
    results = _engine.to_common(_engine.call())
    first = time.perf_counter() - start
    for _ in range(_CHECKED_CALLS - 1):
        later = _engine.to_common(_engine.call())
    return Report(first, [*results, *later])


def _take_turn() -> tuple[float, int, float]:
    return median_seconds(_engine.call), *(_engine.inspect() if _engine.inspect else (0, 0.0))
