"""Recurrent layers. As in PyTorch, all their parameters start uniform within `1 / sqrt(units)`."""

from __future__ import annotations

from sdgraph.graph.axis_roles import DENSE
from sdgraph.graph.initializers import Initializer, uniform
from sdgraph.graph.operands import as_variable
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.layers.parameters import Parameters, features, layer
from sdgraph.ops import nn
from sdgraph.ops.nn.argument_checks import as_count

__all__ = ["gru", "lstm"]


def _parameters(
    own: Parameters,
    shape: tuple[int, int, int],
    bias: bool,
    init: Initializer | None,
    bias_init: Initializer | None,
) -> list[Variable]:
    inputs, gates, units = shape
    default = uniform(-(units**-0.5), units**-0.5)
    weights = {"weight_ih": (inputs, gates * units), "weight_hh": (units, gates * units)}
    biases = ["bias_ih", "bias_hh"] if bias else []
    return [
        *(own.parameter(name, shape, init or default, DENSE) for name, shape in weights.items()),
        *(own.parameter(name, (gates * units,), bias_init or default) for name in biases),
    ]


@builder
def lstm(
    x: Variable,
    units: int,
    *,
    name: str | None = None,
    reuse: bool = False,
    state: tuple[Operand, Operand] | None = None,
    lengths: Operand | None = None,
    reverse: bool = False,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> tuple[Variable, tuple[Variable, Variable]]:
    """`sd.nn.lstm`, with `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`."""
    x, units = as_variable(x), as_count(units, "units")
    with layer(x, "lstm", name, reuse) as own:
        parameters = _parameters(own, (features(x), 4, units), bias, init, bias_init)
        return nn.lstm(x, *parameters, state=state, lengths=lengths, reverse=reverse)


@builder
def gru(
    x: Variable,
    units: int,
    *,
    name: str | None = None,
    reuse: bool = False,
    state: Operand | None = None,
    lengths: Operand | None = None,
    reverse: bool = False,
    bias: bool = True,
    init: Initializer | None = None,
    bias_init: Initializer | None = None,
) -> tuple[Variable, Variable]:
    """`sd.nn.gru`, with `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`."""
    x, units = as_variable(x), as_count(units, "units")
    with layer(x, "gru", name, reuse) as own:
        parameters = _parameters(own, (features(x), 3, units), bias, init, bias_init)
        return nn.gru(x, *parameters, state=state, lengths=lengths, reverse=reverse)
