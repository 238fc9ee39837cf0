"""Times one workload on one engine, in a process of its own, and leaves the result in a file."""

import importlib
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.workloads import WORKLOADS

#: The calls whose results are compared. In a training step, each depends on the updates before it.
_CHECKED_CALLS = 4
_SECONDS, _LEAST_CALLS, _MOST_CALLS = 1.5, 5, 300


def main(engine_name: str, workload_name: str, folder: str) -> None:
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

    times: list[float] = []
    while len(times) < _LEAST_CALLS or (sum(times) < _SECONDS and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        engine.call()
        times.append(time.perf_counter() - start)
    report["median"] = statistics.median(times)
    if engine.inspect:
        report["dispatches"], report["kernels"] = engine.inspect()
    Path(folder, "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
