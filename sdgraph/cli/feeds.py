"""The feeds of a model: arrays from a file, or shapes from `--size`. No size is ever guessed."""

import argparse
import shlex
from collections.abc import Iterable
from pathlib import Path

import sdgraph as sd
from sdgraph.base.dtypes import Array
from sdgraph.serialization.limits import reading
from sdgraph.serialization.npz import open_archive
from sdgraph.serialization.paths import as_path


def add_feed_arguments(parser: argparse.ArgumentParser) -> None:
    """A file of inputs, or else their sizes."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--inputs", type=Path, metavar="FILE.npz", help="an array for each input")
    group.add_argument(
        "--size",
        action="append",
        default=[],
        type=_named_size,
        metavar="NAME=N",
        help="the value of a symbolic size, as in batch=32; may be repeated",
    )


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an `.npz` file."""
    if path.suffix.lower() != ".npz":
        raise sd.FormatError(
            f"inputs must be an .npz file, as from np.savez(path, name=array), got {path}"
        )
    with reading(path), open_archive(as_path(path)) as archive:
        for name in archive.names:
            archive.shape(name)  # refuses an array that does not hold numbers
        return {name: archive.read(name) for name in archive.names}


def used_inputs(graph: sd.Graph, outputs: Iterable[sd.Variable]) -> list[sd.Variable]:
    """The placeholders that `outputs` are computed from."""
    used = set(outputs)
    for node in reversed(graph.nodes):
        if not used.isdisjoint(node.outputs):
            used.update(node.inputs)
    return [x for x in graph.placeholders if x in used]


def sized_inputs(
    graph: sd.Graph, outputs: Iterable[sd.Variable], sizes: dict[str, int]
) -> dict[sd.Variable, tuple[int, ...]]:
    """The shape of each placeholder that `sizes` decides, which must be all that `outputs` use."""
    symbols = _symbols(graph.placeholders)
    for name in sizes:
        if name not in symbols:
            raise sd.FeedError(f"the model has no size named {name!r}; its sizes are {symbols}")
    used = used_inputs(graph, outputs)
    if missing := [name for name in _symbols(used) if name not in sizes]:
        shapes = ", ".join(f"{x.name} is {x.shape}" for x in used if _symbols([x]))
        flags = " ".join(f"--size {shlex.quote(f'{name}=N')}" for name in missing)
        raise sd.FeedError(f"the model has symbolic sizes: {shapes}; give --inputs, or {flags}")
    return {
        x: tuple(size if isinstance(size, int) else sizes[str(size)] for size in x.shape)
        for x in graph.placeholders
        if sizes.keys() >= set(_symbols([x]))
    }


def _symbols(placeholders: Iterable[sd.Variable]) -> list[str]:
    sizes = (size for x in placeholders for size in x.shape if isinstance(size, sd.Dim))
    return list(dict.fromkeys(map(str, sizes)))


def _named_size(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not name or not number.isdecimal():
        raise argparse.ArgumentTypeError(f"must be like batch=32, got {text!r}")
    return name, int(number)
