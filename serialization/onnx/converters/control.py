"""If, Loop and Scan. What is known at import is decided there, and the rest runs on the device."""

from collections.abc import Callable, Sequence
from typing import Any

from sdgraph import ops
from sdgraph.base import dims
from sdgraph.base.dims import Size
from sdgraph.base.dtypes import bool_, int64
from sdgraph.base.errors import FormatError, ShapeError, UnsupportedError
from sdgraph.graph.graph import Graph
from sdgraph.graph.variable import Variable
from sdgraph.ops import control
from sdgraph.serialization.onnx.converter_table import converts
from sdgraph.serialization.onnx.import_values import UNBOUNDED, NotKnownError, Value

Body = Callable[..., list[Value]]
Variables = tuple[Variable, ...]

#: The most steps of a loop that is written out, because its shapes change from step to step.
MAX_UNROLLED = 1024


def _variables(values: Sequence[Value]) -> Variables:
    return tuple(value.variable() for value in values)


def _scalar(value: Value) -> Variable:
    return ops.reshape(value.variable(), ())


@converts("If", folds=False)
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value | Variable]:
    if condition.known is None:
        branches = (lambda body=body: _variables(body()) for body in (then_branch, else_branch))
        try:
            return tuple(control.cond(_scalar(condition), *branches))
        except ShapeError as error:
            raise condition.not_known(f"its branches differ ({error}), so its condition") from None
    return then_branch() if condition.number() else else_branch()


@converts("Loop", folds=False)
def loop(
    count: Value | None, condition: Value | None, *initial: Value, body: Body, graph: Graph
) -> Sequence[Value | Variable]:
    if count is None and condition is None:
        raise UnsupportedError("with neither a count nor a condition, it never ends")
    try:
        return _device_loop(graph, count, condition, initial, body)
    except (NotKnownError, ShapeError):
        return _unrolled_loop(graph, count, condition, initial, body)


def _device_loop(
    graph: Graph, count: Value | None, condition: Value | None, initial: Sequence[Value], body: Body
) -> Variables:
    true, carried = Value.on_host(graph, True, bool_), len(initial)
    starts = condition is None or (condition.is_constant and bool(condition.number()))

    def step(index: Variable, values: Variables) -> tuple[Value, Variables, Variables]:
        again, *results = body(Value.of(index), true, *map(Value.of, values))
        outputs = _variables(results)
        return true if condition is None else again, outputs[:carried], outputs[carried:]

    def counted(values: Variables, index: Variable) -> tuple[Variables, Variables]:
        again, new, collected = step(index, values)
        if not (again.is_constant and again.number()):
            raise NotKnownError("the loop may end early")
        return new, collected

    def guarded(state: Variables) -> Variables:
        again, new, collected = step(state[0], state[2:])
        if collected:
            raise NotKnownError("the length of the loop's outputs is not known at import")
        return state[0] + 1, _scalar(again), *new

    def continues(state: Variables) -> Variable:
        return state[1] if count is None else state[1] & (state[0] < _scalar(count))

    steps = _known_count(count)
    if starts and steps is not None:
        indices = ops.arange(steps, dtype=int64, graph=graph)
        try:
            last, stacks = control.scan(counted, _variables(initial), indices)
        except NotKnownError:
            pass
        else:
            return *last, *stacks
    first = (graph.literal(0, int64), _scalar(condition or true), *_variables(initial))
    return tuple(control.while_loop(continues, guarded, first, max_steps=steps)[2:])


def _known_count(count: Value | None) -> Size | None:
    """A loop's trip count, or None if it is unknown, or so large that it means no limit."""
    if count is None or count.known is None or (count.is_constant and count.number() >= UNBOUNDED):
        return None
    return dims.maximum(count.element(), 0)


def _unrolled_loop(
    graph: Graph, count: Value | None, condition: Value | None, initial: Sequence[Value], body: Body
) -> Sequence[Value | Variable]:
    true, values = Value.on_host(graph, True, bool_), list(initial)
    steps: list[Variables] = []
    again = condition or true
    while (count is None or len(steps) < count.number()) and again.number():
        if len(steps) == MAX_UNROLLED:
            raise UnsupportedError(f"a loop whose shapes change may have {MAX_UNROLLED} steps")
        flag, *results = body(Value.on_host(graph, len(steps), int64), true, *values)
        again, values = true if condition is None else flag, results[: len(initial)]
        steps.append(_variables(results[len(initial) :]))
    return [*values, *(ops.stack(column) for column in zip(*steps, strict=True))]


@converts("Scan", folds=False)
def scan(*inputs: Value, body: Body, num_scan_inputs: int, version: int, **axes: Any) -> Variables:
    if not 0 < num_scan_inputs <= len(inputs) - (version < 9):
        raise FormatError(f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    if version >= 9:
        return _scan(_variables(inputs), body, num_scan_inputs, **axes)
    if inputs[0] is not None:
        raise UnsupportedError("sequence lengths are not supported in opset 8")

    def each_sample(nothing: Variables, sample: Variables) -> tuple[Variables, Variables]:
        return (), _scan(
            sample, body, num_scan_inputs, scan_input_directions=axes.get("directions")
        )

    return tuple(control.scan(each_sample, (), _variables(inputs[1:]))[1])


def _scan(
    inputs: Variables,
    body: Body,
    count: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> Variables:
    carried = len(inputs) - count

    def step(values: Variables, items: Variables) -> tuple[Variables, Variables]:
        results = _variables(body(*map(Value.of, (*values, *items))))
        return results[:carried], results[carried:]

    def with_settings(xs: Variables, *settings: Sequence[int] | None) -> Any:
        return zip(xs, *(setting or [0] * len(xs) for setting in settings), strict=True)

    given = with_settings(inputs[carried:], scan_input_axes, scan_input_directions)
    sequences = tuple(_ordered(ops.moveaxis(x, axis, 0), back) for x, axis, back in given)
    last, stacks = control.scan(step, inputs[:carried], sequences)
    found = with_settings(stacks, scan_output_axes, scan_output_directions)
    return *last, *(ops.moveaxis(_ordered(y, back), 0, axis) for y, axis, back in found)


def _ordered(x: Variable, backwards: int) -> Variable:
    return x[::-1] if backwards else x
