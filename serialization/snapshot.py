"""Lets a saver read all of a graph's values as one step left them, while another thread trains."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from sdgraph.graph.graph import Graph


class Follower(Protocol):
    """A record on the host that lags the runs on a device."""

    def catch_up(self) -> None:
        """Wait for those runs and record them. The error of one is kept for whoever started it."""


def followers(graph: Graph) -> weakref.WeakSet[Follower]:
    """The graph's own set of those that a snapshot brings up to date."""
    found: weakref.WeakSet[Follower] = graph.attachments.setdefault(Follower, weakref.WeakSet())
    return found


@contextmanager
def snapshot(graph: Graph) -> Iterator[None]:
    """A block in which no run changes the graph. What its cells give stays so: write it after."""
    with graph._lock.held():
        for follower in followers(graph):
            follower.catch_up()
        yield
