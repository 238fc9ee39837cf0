"""Opening and replacing files. A path holds its old content or all of its new, never a part."""

import errno
import os
import secrets
import stat
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from sdgraph.base.errors import ConfigError, FormatError
from sdgraph.base.user_location import user_location

PathLike: TypeAlias = str | os.PathLike[str]

#: The seconds between attempts to replace a file. A virus scanner or an indexer soon lets go.
_PAUSES = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)
_WRITERS = {".sdg": "sd.save", ".onnx": "sd.onnx.save", ".npz": "sd.save_weights"}


class FileInUseError(PermissionError):
    """A file was written, but could not take the place of one that another program has open."""


def as_path(path: PathLike, *, folder: bool = False) -> Path:
    """`path`, checked to be no pipe or device, and no folder unless `folder` allows one."""
    try:
        found = Path(os.fsdecode(path))
    except TypeError:
        raise ConfigError(f"path must be a string or a Path, got {path!r:.80}") from None
    if "\0" in str(found):
        raise ConfigError(f"a path cannot hold a null character, got {path!r}")
    if found.is_dir() and not folder:
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(found))
    if found.exists() and not (found.is_file() or found.is_dir()):
        raise ConfigError(f"{found} is a pipe or a device; give the path of a regular file")
    return found


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Give a temporary path to write to, which replaces `path` if the block ends cleanly.

    As with `open`, a link is followed, an old file's mode is kept, and a new one's follows the
    umask.
    """
    target = Path(os.path.realpath(as_path(path)))
    temporary = target.with_name(f".sdgraph-{secrets.token_hex(8)}.tmp")
    try:
        try:
            temporary.touch(exist_ok=False)
            mode = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.chmod(mode)
            _replace(temporary, target)
        finally:
            with suppress(OSError):  # which would hide why the save failed
                temporary.chmod(stat.S_IWRITE)  # Windows deletes no read-only file
            with suppress(OSError):
                temporary.unlink()
    except OSError as error:
        if error.errno is None:
            raise
        kind = FileInUseError if isinstance(error, FileInUseError) else OSError
        raise kind(error.errno, error.strerror, os.fspath(path)) from None


def _replace(temporary: Path, target: Path) -> None:
    for pause in _PAUSES:
        with suppress(PermissionError):
            temporary.replace(target)
            return
        time.sleep(pause)
    try:
        temporary.replace(target)
    except PermissionError as error:
        reason = f"{error.strerror} (another program may have the file open)"
        raise FileInUseError(errno.EACCES, reason) from None


def warn_of_suffix(path: Path, written: str) -> None:
    """Warn if `path` has the suffix of another format than the one that is `written` there."""
    if (suffix := path.suffix.lower()) in _WRITERS and suffix != written:
        message = (
            f"{path} gets the {written} format, whatever its name says; {suffix} files are "
            f"written by {_WRITERS[suffix]}"
        )
        warnings.warn_explicit(message, UserWarning, *user_location())


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    start = b"version https://git-lfs."
    with path.open("rb") as file:
        if file.read(len(start)) == start:
            raise FormatError(
                f"{path.name} is only a Git LFS pointer; fetch the file with `git lfs pull`"
            )
