"""Runs the workloads on sdgraph and its peers, checks that they agree, and prints the times."""

import argparse
import statistics
import sys

import numpy as np

import sdgraph as sd
from benchmarks import peak
from benchmarks.worker import Report, race
from benchmarks.workloads import MAIN, WORKLOADS

PEERS = ("tinygrad", "onnxruntime")
ENGINES = ("ours", *PEERS, "pytorch")
_COLD_STARTS = 3
_HEADER = (
    "| workload | sdgraph, ms | tinygrad | ONNX Runtime | PyTorch CPU | lead | target "
    "| first call, s: ours / peer's | dispatches | share of peak |\n" + "|---" * 10 + "|"
)

Reports = dict[str, Report]


def check_agreement(workload: str, reports: Reports) -> None:
    """Stop unless every engine gave our numbers."""
    ours = reports["ours"].results
    for engine, report in reports.items():
        for expected, found in zip(ours, report.results, strict=True):
            if not np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max():
                raise SystemExit(f"{engine} and sdgraph disagree on {workload}")


def faster_peer(reports: Reports) -> str | None:
    """The WebGPU peer whose warm calls are faster, if any ran."""
    peers = [peer for peer in PEERS if peer in reports]
    return min(peers, key=lambda peer: reports[peer].median, default=None)


def repeat_first_calls(workload: str, reports: Reports) -> None:
    """Make our first call and the faster peer's the medians of several, each in a new process."""
    firsts = {name: [reports[name].first] for name in ("ours", faster_peer(reports)) if name}
    for _ in range(_COLD_STARTS - 1):
        for name, report in race(workload, list(firsts), cold=True, rounds=0).items():
            firsts[name].append(report.first)
    for name, times in firsts.items():
        reports[name].first = statistics.median(times)


def row(name: str, reports: Reports, best: peak.Peak) -> str:
    """A line of the table."""
    workload, ours, peer = WORKLOADS[name], reports["ours"], faster_peer(reports)
    share = workload.flops / best.flops + workload.moved / best.bandwidth
    cells = [
        name,
        *(f"{reports[e].median * 1e3:.4g}" if e in reports else "" for e in ENGINES),
        f"{reports[peer].median / ours.median:.1f}x" if peer else "",
        f"{workload.target:g}x" if workload.target else "",
        f"{ours.first:.2f}" + (f" / {reports[peer].first:.2f}" if peer else ""),
        str(ours.dispatches),
        f"{share / ours.kernels:.0%}" if share else "",
    ]
    return "| " + " | ".join(cells) + " |"


def chart(leads: dict[str, float], adapter: str, path: str) -> None:
    """Draw each workload's lead, with a mark at its target."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.3 * len(leads) + 1.2), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(leads), list(leads.values()), color="#4477aa", log=True)
    axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    targets = [WORKLOADS[name].target or np.nan for name in leads]
    axes.plot(targets, list(leads), "k|", markersize=12, label="target")
    axes.set(xlabel="speed over the faster WebGPU peer", xlim=(0.5, 2 * max(leads.values())))
    axes.set_title(adapter, fontsize=9)
    axes.invert_yaxis()
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--engines", nargs="*", choices=ENGINES[1:], default=ENGINES[1:])
    parser.add_argument("--cold", action="store_true", help="time first calls with empty caches")
    parser.add_argument("--chart", metavar="FILE", help="also draw the leads")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(unknown)}")

    peaks, table, leads = [], {}, {}
    for name in arguments.workloads or WORKLOADS:
        print(f"timing {name}", file=sys.stderr)
        peaks.append(peak.measure())
        table[name] = reports = race(name, ["ours", *arguments.engines], cold=arguments.cold)
        check_agreement(name, reports)
        if arguments.cold:
            repeat_first_calls(name, reports)
        if peer := faster_peer(reports):
            leads[name] = reports[peer].median / reports["ours"].median

    # The best of the whole run, since a peak taken at a busy moment would flatter every share.
    adapter, best = sd.Device("wgpu").name, peak.Peak(*map(max, zip(*peaks, strict=True)))
    print(f"\n{adapter}: {best.flops / 1e9:.0f} GFLOP/s of multiply-adds, ", end="")
    print(f"{best.bandwidth / 1e9:.1f} GB/s copying, ", end="")
    print(f"{best.chain / best.bandwidth:.0%} of that in a fused elementwise chain\n")
    print(_HEADER, *(row(name, reports, best) for name, reports in table.items()), sep="\n")
    if set(MAIN) <= set(leads):
        mean = statistics.geometric_mean(leads[name] for name in MAIN)
        print(f"\nGeometric mean of the first {len(MAIN)} leads: {mean:.1f}x")
    if arguments.chart:
        chart(leads, adapter, arguments.chart)


if __name__ == "__main__":
    main()
