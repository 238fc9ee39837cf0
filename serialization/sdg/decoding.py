"""Builds a graph from its description, trusting none of it.

Every node goes through inference again, so a loaded graph is one that could have been declared.
Ops and configs are only looked up by name: nothing is imported or evaluated.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sdgraph.base.dtypes import DTYPES, FLOATS, Array, DType, require_dtype
from sdgraph.base.errors import FormatError, UnknownNameError
from sdgraph.base.shapes import Shape
from sdgraph.graph.graph import Graph
from sdgraph.graph.initializers import Initializer
from sdgraph.graph.properties import conform, decode
from sdgraph.graph.restoring import restore_node
from sdgraph.graph.variable import PHASES, Variable
from sdgraph.serialization.limits import UnsupportedFileError, require_axes
from sdgraph.serialization.safetensors_file import TensorFile
from sdgraph.serialization.sdg.encoding import checksum
from sdgraph.serialization.sdg.private import private_variables

_REQUIRED: Any = object()
_DTYPES = {dtype.name: dtype for dtype in DTYPES}


class _Entry:
    """A JSON object whose fields are taken one by one, each with its type."""

    def __init__(self, data: object) -> None:
        if not isinstance(data, dict):
            raise FormatError(f"expected an object, got {data!r:.80}")
        self._fields = dict(data)

    def take(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        if key not in self._fields:
            if default is _REQUIRED:
                raise FormatError(f"{key!r} is missing")
            return default
        value = self._fields.pop(key)
        if type(value) is not kind:
            raise FormatError(f"{key!r} must be of type {kind.__name__}, got {value!r:.80}")
        return value

    def choose(self, key: str, options: Any, default: Any = _REQUIRED) -> Any:
        value = self.take(key, str, default)
        if value not in options:
            raise FormatError(f"{key!r} must be one of {', '.join(options)}, got {value!r:.80}")
        return value

    def count(self, key: str, default: Any = _REQUIRED) -> Any:
        value = self.take(key, int, default)
        if value is not None and not 0 <= value < 1 << 64:
            raise FormatError(f"{key!r} must be from 0 to 2**64 - 1, got {value}")
        return value

    def finish(self) -> None:
        """Refuse what was not taken. To ignore it could be to compute something else."""
        if self._fields:
            raise FormatError(f"{next(iter(self._fields))!r:.80} is not a field of this format")


def decode_graph(content: dict[str, Any], tensors: TensorFile) -> Graph:
    """The inverse of `encode_graph`."""
    entry = _Entry(content)
    graph = Graph(entry.count("seed"))
    graph.stream_count = entry.count("stream_count")
    leaves, nodes, updates, outputs, private = (
        entry.take(key, list) for key in ("leaves", "nodes", "updates", "outputs", "private")
    )
    entry.finish()
    unread = set(tensors.names)
    for number, leaf in enumerate(leaves):
        with _part(f"leaf {number}"):
            _add_leaf(graph, _Entry(leaf), tensors, unread)
    if unread:
        raise FormatError(f"the tensor {min(unread)!r:.80} belongs to no variable")
    for number, node in enumerate(nodes):
        with _part(f"node {number}"):
            _add_node(graph, _Entry(node))
    for number, update in enumerate(updates):
        with _part(f"update {number}"):
            graph.add_update(*_variables(graph, update))
    graph.outputs = _variables(graph, outputs)
    private_variables(graph).update(_variables(graph, private))
    return graph


@contextmanager
def _part(what: str) -> Iterator[None]:
    """Blame the file for whatever goes wrong in building one part of it."""
    try:
        yield
    except FormatError as error:
        error.args = (f"{what}: {error}",)
        raise
    except UnknownNameError as error:
        raise UnsupportedFileError(f"{what}: {error}") from None
    except (MemoryError, OSError):
        raise
    except Exception as error:  # an op's rules may fail in any way on what no caller would pass
        raise FormatError(f"{what} is not valid: {error}") from error


def _variables(graph: Graph, names: object) -> list[Variable]:
    if not isinstance(names, list):
        raise FormatError(f"expected a list of names, got {names!r:.80}")
    for name in names:
        if name not in graph:
            raise FormatError(f"the variable {name!r:.80} is used but not defined")
    return [graph[name] for name in names]


def _add_leaf(graph: Graph, entry: _Entry, tensors: TensorFile, unread: set[str]) -> None:
    name = graph.names.qualified(entry.take("name", str))
    kind = entry.choose("kind", ("placeholder", "parameter", "state", "constant"))
    dtype = _DTYPES[entry.choose("dtype", _DTYPES)]
    shape = conform(decode(entry.take("shape", list), graph), Shape)
    require_axes(shape, name)
    if kind == "placeholder":
        graph.placeholder(name, shape, dtype)
    else:
        key = entry.take("tensor", str, name)
        if key not in unread:
            raise FormatError(f"the value of {name!r} is missing")
        unread.remove(key)
        array = _checked(tensors.read(key), name, shape, dtype, entry.take("sha256", str))
        leaf = graph.add_leaf(kind, name, array.shape, dtype, array)
        if kind == "parameter":
            require_dtype(dtype, FLOATS, f"the dtype of the parameter {name!r}")
            leaf.frozen = entry.take("frozen", bool, False)
        if kind != "constant" and (data := entry.take("initializer", dict, None)) is not None:
            leaf.initializer = conform(decode(data, graph), Initializer)
    entry.finish()


def _checked(array: Array, name: str, shape: Shape, dtype: DType, expected: str) -> Array:
    if (array.shape, array.dtype) != (shape, dtype):
        raise FormatError(
            f"{name!r} is {dtype} {shape}, but its value is {array.dtype} {array.shape}"
        )
    if checksum(array) != expected:
        raise FormatError(f"the value of {name!r} is damaged: its checksum does not match")
    if dtype.kind == "b" and array.view("uint8").max(initial=0) > 1:
        raise FormatError(f"the bools of {name!r} must be 0 or 1")
    return array


def _add_node(graph: Graph, entry: _Entry) -> None:
    op, properties = entry.take("op", str), entry.take("properties", dict, {})
    inputs, names = _variables(graph, entry.take("inputs", list)), entry.take("outputs", list)
    phase, stream = entry.choose("phase", PHASES, "forward"), entry.count("stream", None)
    shared = entry.take("shared", bool, phase == "backward")
    origin = entry.take("origin", str, op)
    entry.finish()

    count = len(graph.tape.nodes)
    node = restore_node(graph, op, properties, inputs, phase, stream, shared)
    if len(graph.tape.nodes) == count:
        raise FormatError(f"it repeats the shared node {node}")
    if len(names) != len(node.outputs):
        raise FormatError(f"{op} has {len(node.outputs)} outputs, but {len(names)} are named")
    node.origin = origin
    for output in node.outputs:  # all first, since one's generated name may be another's saved one
        graph.names.remove(output)
    for output, name in zip(node.outputs, names, strict=True):
        graph.names.add(output, graph.names.qualified(name))
        require_axes(output.shape, name)
