"""A lock that threads get in turn. With a plain one, a loop that takes it again starves others."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class FairLock:
    """Re-entrant. A thread that lets go cannot take it again before one that was waiting."""

    def __init__(self) -> None:
        self._lock, self._next = threading.RLock(), threading.RLock()
        self._thread = threading.local()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold it for a block."""
        if getattr(self._thread, "holds", False):
            yield
            return
        try:
            with self._next:
                self._lock.acquire()
            self._thread.holds = True
            yield
        finally:
            self._thread.holds = False
            with suppress(RuntimeError):  # Ctrl-C may have ended the wait
                self._lock.release()
