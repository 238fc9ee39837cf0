"""Weights without their graph, in npz and safetensors files. Loading is all or nothing."""

import warnings
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from sdgraph.base.dtypes import Array, to_array
from sdgraph.base.errors import ConfigError, DTypeError, FormatError, GraphError
from sdgraph.graph.cell import Cell
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.ops.random_bits import COUNTER, RANK
from sdgraph.serialization import npz, safetensors_file
from sdgraph.serialization.limits import reading
from sdgraph.serialization.paths import PathLike, as_path
from sdgraph.serialization.sdg.files import require_graph
from sdgraph.serialization.sdg.private import left_out
from sdgraph.serialization.snapshot import snapshot
from sdgraph.serialization.weights.arrangement import Arrangement, Entry, unchanged
from sdgraph.serialization.weights.torch_layout import Flattened, TorchLayout
from sdgraph.serialization.weights.torch_names import dotted_entries, is_ignored, torch_entries

Layout = Literal["native", "torch", "dotted"]
_Source = safetensors_file.TensorFile | npz.Archive


class Unmatched(NamedTuple):
    """The names, as a file would have them, that only the graph has and that only the file has."""

    missing: list[str]
    unexpected: list[str]


class _Format(NamedTuple):
    open: Callable[[Path], AbstractContextManager[_Source]]
    write: Callable[[Path, Mapping[str, Array]], None]
    takes_name: Callable[[str], bool]


_FORMATS = {
    ".npz": _Format(npz.open_archive, npz.write_archive, npz.is_member_name),
    ".safetensors": _Format(
        safetensors_file.open_tensors,
        safetensors_file.write_tensors,
        safetensors_file.is_tensor_name,
    ),
}


def save_weights(
    graph: Graph, path: PathLike, *, layout: Layout = "native", flattened: Flattened | None = None
) -> None:
    """Write the parameters and states, by name, to an `.npz` or `.safetensors` file.

    `layout` and `flattened` are those of `load_weights`.
    """
    _check_arguments(graph, layout, flattened)
    path = as_path(path)
    file_format = _format_of(path)
    with snapshot(graph):
        entries = _entries(graph, layout)
        arrangements = _arrangements(graph, entries, layout, flattened)
        values = {
            name: [_cell(x).read() for x in entry.variables] for name, entry in entries.items()
        }
    for name in entries:
        if not file_format.takes_name(name):
            raise GraphError(f"a {path.suffix} file cannot hold the name {name!r:.80}; rename it")
    file_format.write(path, {name: arrangements[name].to_file(values[name]) for name in entries})


def load_weights(
    graph: Graph,
    path: PathLike,
    *,
    strict: bool = True,
    layout: Layout = "native",
    flattened: Flattened | None = None,
) -> Unmatched:
    """Set the parameters and states from an `.npz` or `.safetensors` file, by name.

    A mismatch raises `FormatError` with every name at fault, and changes nothing.

    Args:
        strict: if False, pass over the names that only one side has. They are returned.
        layout: `"torch"` reads a `state_dict`: dots for slashes, and PyTorch's order of axes.
            `"dotted"` has the dots, but our order of axes, as GPT-2's files do.
        flattened: for `"torch"`, where the channels were when that model flattened an image for a
            dense layer: `"channels_first"`, as they usually are, or `"channels_last"`.
    """
    _check_arguments(graph, layout, flattened)
    path = as_path(path)
    with reading(path), _format_of(path).open(path) as source:
        names = set(source.names)
        entries = _entries(graph, layout, names)
        matched = {name: entry for name, entry in entries.items() if name in names}
        unmatched = Unmatched(
            [name for name in entries if name not in names],
            sorted(n for n in names - set(entries) if layout != "torch" or not is_ignored(n)),
        )
        arrangements = _arrangements(graph, matched, layout, flattened)
        problems = _describe(unmatched) if strict else []
        arrays, integers = {}, []
        for name, (variables, _) in matched.items():
            wanted, found = arrangements[name].file_shape, source.shape(name)
            if found != wanted:
                problems.append(f"misshapen: {name!r} must be {wanted}, got {found}")
                continue
            stored = source.read(name)
            if stored.dtype.kind in "iu" and variables[0].dtype.kind == "f":
                integers.append(f"{name!r} ({stored.dtype.name})")
            parts = arrangements[name].from_file(stored, variables)
            try:
                for variable, part in zip(variables, parts, strict=True):
                    arrays[variable] = to_array(part, variable.dtype)
            except DTypeError as error:
                problems.append(f"wrong dtype: {name!r}: {error}")
        if problems:
            raise FormatError("\n  ".join(["its weights do not fit the graph", *problems]))
    if entries and not matched:
        warnings.warn(f"no name in {path} is a weight's, so nothing was loaded", stacklevel=2)
    if integers:
        more = f" and {len(integers) - 3} more" if len(integers) > 3 else ""
        warnings.warn(
            f"{path} holds integers for the float weights {', '.join(integers[:3])}{more}, and "
            "they are loaded as they are. Quantised weights are wrong without their scales: "
            "dequantise them first, and save the floats",
            stacklevel=2,
        )
    with graph._lock.held():
        for variable, array in arrays.items():
            _cell(variable).write(array)
    return unmatched


def _format_of(path: Path) -> _Format:
    if path.suffix.lower() not in _FORMATS:
        raise FormatError(
            f"a file of weights must end in .npz or .safetensors, got {path.name!r}; pickles are "
            "never read, so write a state_dict with safetensors.torch.save_file"
        )
    return _FORMATS[path.suffix.lower()]


def _check_arguments(graph: Graph, layout: Layout, flattened: Flattened | None) -> None:
    require_graph(graph)
    if layout not in get_args(Layout):
        raise ConfigError(f"layout must be 'native', 'torch' or 'dotted', got {layout!r}")
    orders = ("channels_first", "channels_last") if layout == "torch" else ()
    if flattened is not None and flattened not in orders:
        raise ConfigError(
            "flattened must be 'channels_first' or 'channels_last', with layout='torch'; "
            f"got {flattened!r}"
        )


def _entries(graph: Graph, layout: Layout, present: Container[str] = ()) -> dict[str, Entry]:
    """The model's own parameters and states, by their names in a file."""
    omitted = left_out(graph)
    weights = [
        x
        for x in graph.leaves
        if x.kind in ("parameter", "state") and x not in omitted and x.name not in (COUNTER, RANK)
    ]
    if layout == "native":
        return {x.name: Entry((x,)) for x in weights}
    return torch_entries(weights, present) if layout == "torch" else dotted_entries(weights)


def _arrangements(
    graph: Graph, entries: Mapping[str, Entry], layout: Layout, flattened: Flattened | None
) -> dict[str, Arrangement]:
    arrange = TorchLayout(graph, flattened).arrangement if layout == "torch" else unchanged
    return {name: known or arrange(variables[0]) for name, (variables, known) in entries.items()}


def _describe(unmatched: Unmatched) -> list[str]:
    lines = [
        f"{kind}: {', '.join(map(repr, names))}"
        for kind, names in unmatched._asdict().items()
        if names
    ]
    if {name.replace("/", ".") for name in unmatched.missing} & set(unmatched.unexpected):
        return [*lines, "these look like PyTorch's names; pass layout='torch'"]
    return [*lines, "strict=False passes over these names"] if lines else []


def _cell(variable: Variable) -> Cell:
    assert variable.cell is not None
    return variable.cell
