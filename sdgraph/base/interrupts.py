"""Holds Ctrl-C back while stopping would do harm.

Python raises `KeyboardInterrupt` between any two steps of a program. In an import, that leaves a
module half made. In a finaliser, it is swallowed. And between a submission and the host's note of
it, the two would disagree.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Self


class Uninterrupted:
    """A block that delivers a Ctrl-C only when it ends, or sooner if it calls `deliver`.

    A second Ctrl-C is delivered at once, so a driver that hangs can still be left.

    Attributes:
        pending: whether one is being held.
    """

    def __init__(self) -> None:
        self.pending = False
        self._handler: Callable[[int, FrameType | None], Any] | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)
        return self

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
        self.deliver()

    def deliver(self) -> None:
        """Pass a held Ctrl-C on to the handler from before the block, which usually raises."""
        if self.pending and self._handler is not None:
            self.pending = False
            self._handler(signal.SIGINT, None)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if self.pending and self._handler is not None:
            outer = getattr(self._handler, "__self__", None)
            if isinstance(outer, Uninterrupted):  # for it, too, this is the second
                outer.pending = True
            self.deliver()
        else:
            self.pending = True
