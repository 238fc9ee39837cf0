"""Lets a saver read all of a graph's values as one step left them, while another thread trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

from sdgraph.graph.graph import Graph


class Follower(Protocol):
    """A record on the host that lags the runs on a device, as a trainer's log of steps does."""

    def catch_up(self) -> None:
        """Wait for those runs and record them. The error of one is kept for whoever started it."""


_followers: WeakKeyDictionary[Graph, WeakSet[Follower]] = WeakKeyDictionary()


def follow(graph: Graph, follower: Follower) -> None:
    """Have each snapshot of `graph` bring `follower` up to date, for as long as that lives."""
    with graph._lock.held():
        _followers.setdefault(graph, WeakSet()).add(follower)


@contextmanager
def snapshot(graph: Graph) -> Iterator[None]:
    """A block in which no run changes the graph. Arrays read in it can be written out after it."""
    with graph._lock.held():
        for follower in _followers.get(graph, ()):
            follower.catch_up()
        yield
