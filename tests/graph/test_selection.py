"""The `only=` argument."""

import pytest

import sdgraph as sd
from sdgraph.graph.select_variables import select_variables

NAMES = ["a/q.weight", "a/k.weight", "a/q.bias", "w[0]", "w0", "s*", "st"]


@pytest.fixture
def weights(g):
    return [g.parameter(name, ()) for name in NAMES]


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        (None, NAMES),
        ([], []),
        ("w0", ["w0"]),
        ("*.weight", ["a/q.weight", "a/k.weight"]),
        (("st", "*q.*", "a/q.bias"), ["a/q.weight", "a/q.bias", "st"]),
        ("w[0]", ["w[0]"]),
        ("w[01]", ["w0"]),
        ("s*", ["s*"]),
    ],
)
def test_names_and_patterns(weights, only, expected):
    assert [x.name for x in select_variables(weights, only)] == expected


def test_variables(weights):
    assert [x.name for x in select_variables(weights, weights[3])] == ["w[0]"]
    assert [x.name for x in select_variables(weights, iter(["st", weights[4]]))] == ["w0", "st"]


def test_an_entry_that_matches_nothing_raises(g, weights):
    with pytest.raises(sd.GraphError, match=r"'a/v\.weight', which matches no weight \(did you"):
        select_variables(weights, ["*", "a/v.weight"])
    with pytest.raises(sd.GraphError, match="matches no"):
        select_variables(weights, "*.WEIGHT")
    for stranger in (sd.Graph().parameter("w0", ()), g.placeholder("x", ())):
        with pytest.raises(sd.GraphError, match="not a weight of this graph"):
            select_variables(weights, stranger)
    for only in (3, [None]):
        with pytest.raises(sd.ConfigError, match="variables, names and shell patterns"):
            select_variables(weights, only)
