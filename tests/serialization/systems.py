"""What differs between the systems that the tests of files run on."""

import errno
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(WINDOWS, reason="modes, links, pipes and size limits are POSIX's")


@contextmanager
def open_elsewhere(path, monkeypatch):
    """Keeps a file open. Windows then refuses to replace it, and other systems are made to."""

    def refusing(source, target):
        if Path(target) == path.resolve():
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    replace = os.replace
    with path.open("rb"), monkeypatch.context() as patch:
        if not WINDOWS:
            patch.setattr(os, "replace", refusing)
        yield
