"""Times every workload in both families of schedules, to show whether the default is the faster."""

import argparse

import sdgraph as sd
from benchmarks.worker import race
from benchmarks.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    names = parser.parse_args().workloads or WORKLOADS
    device = sd.Device("wgpu")
    default = device.info.schedule
    other = "cpu" if default == "gpu" else "gpu"
    print(f"{device.name}\n\n| workload | {default}, ms | {other}, ms | the default's lead |")
    print("|---" * 4 + "|")
    for name in names:
        reports = race(name, [f"ours:{default}", f"ours:{other}"], rounds=3)
        first, second = (report.median for report in reports.values())
        print(
            f"| {name} | {first * 1e3:.4g} | {second * 1e3:.4g} | {second / first:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
