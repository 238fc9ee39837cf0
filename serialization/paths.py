"""Opening and replacing files. A path holds its old content or all of its new, never a part."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from sdgraph.base.errors import ConfigError, FormatError

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """`path`, which if it exists is a regular file: never a folder, a pipe or a device."""
    try:
        found = Path(os.fsdecode(path))
    except TypeError:
        raise ConfigError(f"path must be a string or a Path, got {path!r:.80}") from None
    if "\0" in str(found):
        raise ConfigError(f"a path cannot hold a null character, got {path!r}")
    if found.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(found))
    if found.exists() and not found.is_file():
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
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    start = b"version https://git-lfs."
    with path.open("rb") as file:
        if file.read(len(start)) == start:
            raise FormatError(
                f"{path.name} is only a Git LFS pointer; fetch the file with `git lfs pull`"
            )
