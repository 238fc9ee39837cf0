"""The `sdgraph` command. It reaches graphs, plans and devices only by the public interface."""

from sdgraph.cli.command import main

__all__ = ["main"]
