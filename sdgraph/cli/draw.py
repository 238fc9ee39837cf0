"""Draws a graph or a plan into a file, whose suffix chooses the format."""

import argparse
import shutil
import subprocess
from pathlib import Path

import sdgraph as sd
from sdgraph.serialization.atomic_files import replacing

_PICTURES = (".svg", ".png", ".pdf", ".dot")


def add_picture_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--picture`, the file for `draw`."""
    parser.add_argument(
        "--picture", type=Path, metavar="FILE", help=f"draw it, as one of {', '.join(_PICTURES)}"
    )


def draw(subject: sd.Graph | sd.Plan, path: Path) -> None:
    """Write a picture of `subject` to `path`. Every format but `.dot` needs Graphviz."""
    suffix, picture = path.suffix.lower(), subject.to_dot().encode()
    if suffix not in _PICTURES:
        raise sd.ConfigError(f"a picture must end in one of {', '.join(_PICTURES)}, got {path}")
    if suffix != ".dot":
        if not (program := shutil.which("dot")):
            raise sd.UnsupportedError(
                f"a {suffix} picture needs Graphviz's dot program; install it, or ask for .dot"
            )
        drawn = subprocess.run([program, f"-T{suffix[1:]}"], input=picture, capture_output=True)
        if drawn.returncode:
            reason = drawn.stderr.decode(errors="replace").strip()
            raise sd.UnsupportedError(f"Graphviz could not draw it: {reason}")
        picture = drawn.stdout
    with replacing(path) as temporary:
        temporary.write_bytes(picture)
