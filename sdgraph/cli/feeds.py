"""The feeds of a model: arrays from a file, or shapes from `--size`. No size is ever guessed."""

import argparse
import shlex
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np

import sdgraph as sd
from sdgraph.base.dtypes import Array
from sdgraph.serialization.atomic_files import as_path
from sdgraph.serialization.npz import Member, open_members


def add_feed_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--inputs` and `--size`, of which only one may be given."""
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


def open_arrays(path: Path) -> AbstractContextManager[dict[str, Member]]:
    """Open an `.npz` file without reading its arrays, which may unpack to any size."""
    if path.suffix.lower() != ".npz":
        raise sd.FormatError(
            f"inputs must be an .npz file, as from np.savez(path, name=array), got {path}"
        )
    return open_members(as_path(path))


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """The shapes of the arrays of an `.npz` file."""
    with open_arrays(path) as arrays:
        return {name: array.shape for name, array in arrays.items()}


def read_inputs(
    path: Path, executor: sd.Executor, outputs: Iterable[sd.Variable]
) -> dict[str, Array]:
    """The feeds for an executor. An array is read only if it is used, and all the shapes fit."""
    graph = executor.graph
    with open_arrays(path) as arrays:
        # Planning checks the shapes first. What it may then find is no limit to NumPy.
        with suppress(*((sd.UnsupportedError, sd.LimitError) if executor.device.is_numpy else ())):
            executor.plan({name: array.shape for name, array in arrays.items()})
        used = {x.name for x in used_inputs(graph, outputs)}
        return {
            name: np.asarray(array) if name in used else _stand_in(array.shape, graph[name])
            for name, array in arrays.items()
        }


def _stand_in(shape: tuple[int, ...], x: sd.Variable) -> Array:
    """Zeros that take no memory, for an input of which at most a size is needed."""
    return np.broadcast_to(np.zeros((), x.dtype), shape)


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
