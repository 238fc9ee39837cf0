"""Times one workload on one engine, in a process of its own."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import WORKLOADS

#: The calls whose results are compared. In a training step, each depends on the updates before it.
_CHECKED_CALLS = 4
_SECONDS, _LEAST_CALLS, _MOST_CALLS = 1.5, 5, 300
_TIME_LIMIT = 600


def run(
    engine: str, workload: str, *, cold: bool = False, schedule: str = ""
) -> dict[str, Any] | None:
    """One engine's report on one workload, or None if it has no such workload.

    `cold` empties the shader caches, and `schedule` forces a family on sdgraph.
    """
    with tempfile.TemporaryDirectory() as folder:
        settings = {"BENCHMARK_SCHEDULE": schedule}
        if cold:
            hub = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
            settings |= {"XDG_CACHE_HOME": folder, "HF_HOME": hub}
        command = [sys.executable, "-m", "benchmarks.worker", engine, workload, folder]
        options = {"capture_output": True, "text": True, "env": os.environ | settings}
        try:
            subprocess.run(command, check=True, timeout=_TIME_LIMIT, **options)
        except subprocess.SubprocessError as error:
            reason = (getattr(error, "stderr", None) or str(error)).strip().splitlines()[-1]
            advice = "" if engine == "ours" else "\n--engines can leave it out"
            raise SystemExit(f"{engine} failed on {workload}: {reason}{advice}") from None
        if not Path(folder, "report.json").exists():
            return None
        results = list(np.load(Path(folder, "results.npz")).values())
        return json.loads(Path(folder, "report.json").read_text()) | {"results": results}


def median_seconds(call: Callable[[], object]) -> float:
    """The median time of a call that is already warm."""
    times: list[float] = []
    while len(times) < _LEAST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(engine_name: str, workload_name: str, folder: str) -> None:
    """The child's side of `run`, which leaves its report in `folder`."""
    workload = WORKLOADS[workload_name]
    build = getattr(
        importlib.import_module(f"benchmarks.engines.{engine_name}"), workload.kind, None
    )
    if build is None:
        return
    weights, inputs = workload.make()
    start = time.perf_counter()
    engine = build(weights, inputs)
    results = engine.to_common(engine.call())
    report = {"first": time.perf_counter() - start}
    for _ in range(_CHECKED_CALLS - 1):
        later = engine.to_common(engine.call())
    np.savez(Path(folder, "results.npz"), *results, *later)
    report["median"] = median_seconds(engine.call)
    if engine.inspect:
        report["dispatches"], report["kernels"] = engine.inspect()
    Path(folder, "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
