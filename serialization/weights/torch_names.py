"""The names that a PyTorch `state_dict` gives to the weights of `sd.layers`.

Most only have dots for slashes. `torch.nn.MultiheadAttention` has names of its own, and keeps
several weights in one tensor. `torch.nn.LSTM` and `GRU` put the layer's number after each name.
"""

import re
from collections.abc import Container, Iterable, Iterator, Mapping

from sdgraph.base.errors import GraphError
from sdgraph.base.shapes import static
from sdgraph.graph.variable import Variable
from sdgraph.serialization.weights.arrangement import Arrangement, Entry

_RECURRENT = re.compile(r"(.*?\.)?(?:(l\d+(?:_reverse)?)\.)?((?:weight|bias)_[ih]h)")


def torch_entries(weights: list[Variable], present: Container[str]) -> dict[str, Entry]:
    """The tensors that hold `weights`, by name, for a file in which some names are `present`."""
    by_name = {x.name: x for x in weights}
    scopes = [name.removesuffix("wq") for name in by_name if name.endswith("/wq")]
    named = [found for scope in scopes for found in _attention(scope, by_name)]
    taken = {x for _, entry in named for x in entry.variables}
    named += [(x.name, Entry((x,))) for x in weights if x not in taken]
    return _by_name((_numbered(name.replace("/", "."), present), entry) for name, entry in named)


def dotted_entries(weights: list[Variable]) -> dict[str, Entry]:
    """A tensor for each weight, whose name has dots for slashes."""
    return _by_name((x.name.replace("/", "."), Entry((x,))) for x in weights)


def _numbered(name: str, present: Container[str]) -> str:
    if name not in present and (found := _RECURRENT.fullmatch(name)):  # a cell's has no number
        return f"{found[1] or ''}{found[3]}_{found[2] or 'l0'}"
    return name


def _by_name(named: Iterable[tuple[str, Entry]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for name, entry in named:
        first = entries.setdefault(name, entry)
        if first is not entry:
            raise GraphError(
                f"{first.variables[0]} and {entry.variables[0]} have the same name to PyTorch"
            )
    return entries


def is_ignored(name: str) -> bool:
    """Whether a tensor of a `state_dict` has no counterpart here, and changes no result."""
    return name.rpartition(".")[2] == "num_batches_tracked"


def _attention(scope: str, weights: Mapping[str, Variable]) -> Iterator[tuple[str, Entry]]:
    def find(keys: str, rank: int) -> list[Variable]:
        found = [weights.get(scope + key) for key in keys.split()]
        return [x for x in found if x is not None and x.ndim == rank]

    matrices, biases = find("wq wk wv wo", 3), find("bq bk bv", 2)
    if len(matrices) != 4:
        return
    *inputs, output = matrices
    if len({x.shape for x in inputs}) == 1:
        yield scope + "in_proj_weight", _stacked(inputs)
    else:
        for letter, x in zip("qkv", inputs, strict=True):
            yield f"{scope}{letter}_proj_weight", _stacked([x])
    if len(biases) == 3 and len({x.shape for x in biases}) == 1:
        yield scope + "in_proj_bias", _stacked(biases)
    heads, rows, columns = shape = static(output.shape)
    joined = Arrangement(shape, (1, 0, 2), (rows, heads * columns))
    yield scope + "out_proj.weight", Entry((output,), joined)
    for bias in find("bo", 1):
        yield scope + "out_proj.bias", Entry((bias,))


def _stacked(variables: list[Variable]) -> Entry:
    """The variables concatenated into one tensor, with their heads merged into the first axis."""
    heads, rows, *columns = static(variables[0].shape)
    shape = (len(variables) * heads * rows, *columns)
    return Entry(tuple(variables), Arrangement(shape, tuple(range(len(shape))), shape))
