"""sdgraph beside its peers, on one adapter in one run. Start it with `python -m benchmarks`."""
