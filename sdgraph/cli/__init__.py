"""The `sdgraph` command. It only wraps what a Python program can do with the library."""

from sdgraph.cli.command import main

__all__ = ["main"]
