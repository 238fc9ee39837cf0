"""LSTM and GRU, by PyTorch's equations and order of gates, on `(batch, time, features)`.

The inputs of all steps are projected in one product, before the loop. A step at or past a row's
length leaves its state alone and outputs zeros, whatever its input holds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sdgraph.base.dims import Size
from sdgraph.base.dtypes import INTEGERS, require_dtype
from sdgraph.base.errors import ConfigError, ShapeError
from sdgraph.base.shapes import Shape, require_rank
from sdgraph.graph.op import Variables
from sdgraph.graph.operands import as_variable, cast, promoted
from sdgraph.graph.transactions import builder
from sdgraph.graph.variable import Operand, Variable
from sdgraph.ops.checks import Check, CheckConfig
from sdgraph.ops.control.scan_while import scan
from sdgraph.ops.creation import iota
from sdgraph.ops.elementwise.casting import at_least_int32
from sdgraph.ops.elementwise.comparison import where
from sdgraph.ops.elementwise.exponential import sigmoid, tanh
from sdgraph.ops.layout.slicing import slice_axis
from sdgraph.ops.layout.views import expand_dims, expect_shape, moveaxis, reshape
from sdgraph.ops.nn.linear import linear

__all__ = ["gru", "lstm"]

#: Takes one step's projected input and the state. Gives the new state, whose first is the output.
Cell = Callable[[Variable, Variables], Variables]


class _Recurrence:
    """The checked inputs of a recurrent function with some number of gates."""

    def __init__(self, gates: int, x: Operand, weight_ih: Operand, weight_hh: Operand) -> None:
        self.x, self.weight_ih, self.weight_hh = promoted(x, weight_ih, weight_hh, floating=True)
        if self.x.ndim != 3:
            raise ShapeError(f"x must be (batch, time, features), got shape {self.x.shape}")
        require_rank(self.weight_hh.shape, 2, "weight_hh")
        self.gates, self.units = gates, self.weight_hh.shape[0]
        self.width = gates * self.units
        self.weight_hh = self.checked(self.weight_hh, (self.units, self.width), "weight_hh")
        self.weight_ih = self.checked(self.weight_ih, (self.x.shape[2], self.width), "weight_ih")

    def checked(self, operand: Operand | None, shape: Shape, what: str) -> Variable:
        """An operand in the dtype of the input. None stands for zeros."""
        if operand is None:
            return self.x.graph.literal(0, self.x.dtype, shape)
        return expect_shape(cast(promoted(self.x, operand)[1], self.x.dtype), shape, what)

    def bias(self, operand: Operand | None, what: str) -> Variable:
        return self.checked(operand, (self.width,), what)

    def split(self, x: Variable) -> list[Variable]:
        """The part of `(batch, gates * units)` for each gate."""
        return [slice_axis(x, 1, gate * self.units, self.units) for gate in range(self.gates)]

    def run(
        self,
        cell: Cell,
        bias: Variable,
        initial: Sequence[Operand | None],
        lengths: Operand | None,
        reverse: bool,
    ) -> tuple[Variable, Variables]:
        """The output of each step, and the last state."""
        (batch, time, _), x = self.x.shape, moveaxis(self.x, 1, 0)
        state = [self.checked(each, (batch, self.units), "the initial state") for each in initial]
        active = None if lengths is None else self._active(lengths, batch, time)
        projected = linear(x if active is None else where(active, x, 0), self.weight_ih, bias)

        def step(
            old: Variables, row: tuple[Variable, Variable | None]
        ) -> tuple[Variables, Variable]:
            new, is_active = cell(row[0], old), row[1]
            if is_active is None:
                return new, new[0]
            kept = [where(is_active, *pair) for pair in zip(new, old, strict=True)]
            return kept, where(is_active, new[0], 0)

        last, outputs = scan(step, state, (projected, active), reverse=reverse)
        return moveaxis(outputs, 0, 1), last

    def _active(self, operand: Operand, batch: Size, time: Size) -> Variable:
        """Whether each step is within its row's length, as `(time, batch, 1)`."""
        lengths = as_variable(operand, self.x.graph)
        require_dtype(lengths.dtype, INTEGERS, "the lengths' dtype")
        lengths = expect_shape(lengths, (batch,), "the lengths")
        lengths = reshape(at_least_int32(lengths), (batch, 1))
        check = Check(CheckConfig(f"a recurrent layer's length is outside [0, {time}]"))
        lengths = check.single(lengths, (lengths >= 0) & (lengths <= time))
        return expand_dims(iota(self.x.graph, time), (1, 2)) < lengths


@builder
def lstm(
    x: Operand,
    weight_ih: Operand,
    weight_hh: Operand,
    bias_ih: Operand | None = None,
    bias_hh: Operand | None = None,
    *,
    state: tuple[Operand, Operand] | None = None,
    lengths: Operand | None = None,
    reverse: bool = False,
) -> tuple[Variable, tuple[Variable, Variable]]:
    """A long short-term memory. Returns the outputs `(batch, time, units)` and the last `(h, c)`.

    Args:
        weight_ih, weight_hh: `(features, 4 * units)` and `(units, 4 * units)`, the transposes of
            PyTorch's. The gates are input, forget, cell and output, in that order.
        state: the first `(h, c)`, each `(batch, units)`. By default, zeros.
        lengths: the number of steps of each row. The rest is padding.
        reverse: run from each row's last step to its first. The outputs keep the input's order.
    """
    if state is not None and not (isinstance(state, tuple | list) and len(state) == 2):
        raise ConfigError(f"state must be a pair (h, c), got {state!r:.200}")
    net = _Recurrence(4, x, weight_ih, weight_hh)

    def cell(projected: Variable, old: Variables) -> Variables:
        gates = projected + old[0] @ net.weight_hh
        input_gate, forget_gate, candidate, output_gate = net.split(gates)
        c = sigmoid(forget_gate) * old[1] + sigmoid(input_gate) * tanh(candidate)
        return [sigmoid(output_gate) * tanh(c), c]

    bias = net.bias(bias_ih, "bias_ih") + net.bias(bias_hh, "bias_hh")
    outputs, (h, c) = net.run(cell, bias, state or (None, None), lengths, reverse)
    return outputs, (h, c)


@builder
def gru(
    x: Operand,
    weight_ih: Operand,
    weight_hh: Operand,
    bias_ih: Operand | None = None,
    bias_hh: Operand | None = None,
    *,
    state: Operand | None = None,
    lengths: Operand | None = None,
    reverse: bool = False,
) -> tuple[Variable, Variable]:
    """A gated recurrent unit. Returns the outputs `(batch, time, units)` and the last `h`.

    The arguments are those of `lstm`, with three gates: reset, update and new. `state` is one `h`.
    """
    net = _Recurrence(3, x, weight_ih, weight_hh)
    hidden_bias = net.bias(bias_hh, "bias_hh")

    def cell(projected: Variable, old: Variables) -> Variables:
        x_reset, x_update, x_new = net.split(projected)
        h_reset, h_update, h_new = net.split(old[0] @ net.weight_hh + hidden_bias)
        new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
        return [new + sigmoid(x_update + h_update) * (old[0] - new)]

    outputs, (h,) = net.run(cell, net.bias(bias_ih, "bias_ih"), [state], lengths, reverse)
    return outputs, h
