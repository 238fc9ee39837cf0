"""Checks the parts of a custom op against one another. Its reference is taken to be right."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sdgraph.base.dtypes import Array, float16, float64, to_array
from sdgraph.base.errors import ConfigError, Error, UnsupportedError
from sdgraph.base.shapes import evaluate_shape
from sdgraph.graph.op import Op, Variables
from sdgraph.runtime.devices import Device, as_device
from sdgraph.runtime.executor import Executor
from sdgraph.testing.finite_differences import typical_size
from sdgraph.testing.gradient_checks import check_gradients
from sdgraph.testing.harness import (
    build_on_placeholders,
    failing_as_assertion,
    program_for,
    reference_values,
    run_poisoned,
    runs_as_shaders,
)
from sdgraph.testing.tangent_batch_checks import check_rules


def check_op(
    op: Op,
    *arrays: ArrayLike,
    order: int = 1,
    wrt: Sequence[int] | None = None,
    device: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Raise `AssertionError` unless `op` is consistent on these inputs.

    It checks that the config survives JSON; that the inferred dtypes and shapes, static and
    symbolic, are those of the reference; that the device writes every output element, with the
    reference's value; and that the gradient, if there is one, matches finite differences.

    Args:
        order: the highest derivative to check, or 0 for none.
        wrt: the positions of the inputs whose gradients are checked; by default all float ones.
        rtol, atol: the error allowed in an output. By default `rtol` is 1e-4, or 4e-3 for float16,
            and `atol` follows from the outputs' size and from the rounding of the inputs.
    """
    if not isinstance(op, Op):
        raise ConfigError(f"check_op takes an instance of an op, as in MyOp(), got {op!r}")
    if not op.defines("reference") and not op.defines("expand"):
        raise UnsupportedError(f"check_op needs {op.name} to have a reference to compare it with")
    device, data = as_device(device), [to_array(array) for array in arrays]
    with failing_as_assertion(f"{op.name} fails on these inputs"):
        _check_config(op)
        outputs, feeds = build_on_placeholders(op.apply, data)
        inputs = list(feeds)
        data = [x.astype(y.dtype) for x, y in zip(data, _promoted(inputs, outputs), strict=True)]
        expected = reference_values(op, data)
        _check_types(op, outputs, expected)
        _check_symbolic_shapes(op, data, expected)
        target = device if runs_as_shaders(program_for(outputs)) else Device("numpy")
        executor = Executor(outputs, device=target)
        results = [run_poisoned(executor, feeds, byte) for byte in (0, 255)]

    nearby = _nearby_results(op, data) if atol is None else []
    for n, (wanted, first, second) in enumerate(zip(expected, *results, strict=True)):
        relative = rtol if rtol is not None else 4e-3 if first.dtype == float16 else 1e-4
        absolute = (
            _default_atol(wanted, [y[n] for y in nearby], data, relative) if atol is None else atol
        )
        _check_values(f"output {n} of {op.name}", wanted, first, second, relative, absolute)

    chosen = [x for x in inputs if x.dtype.kind == "f"] if wrt is None else [inputs[n] for n in wrt]
    floats = [y for y in outputs if y.dtype.kind == "f"]
    if order and chosen and floats and (op.defines("gradient") or op.defines("expand")):
        check_gradients(floats, chosen, feeds, order, device=device)
    check_rules(op, data, target)


def _promoted(inputs: Variables, outputs: Variables) -> Variables:
    """The inputs as the op's node gets them, which for an elementwise op is in one dtype."""
    node = outputs[0].node
    same_count = node is not None and len(node.inputs) == len(inputs)
    return node.inputs if node and same_count and node.op.defines("reference") else inputs


def _check_config(op: Op) -> None:
    restored = type(op.config).from_properties(json.loads(json.dumps(op.properties())))
    if restored.key() != op.config.key():
        raise AssertionError(f"saved and loaded, the config {op.config} becomes {restored}")


def _check_types(op: Op, outputs: Variables, expected: Sequence[Array]) -> None:
    inferred, found = [y.shape for y in outputs], [array.shape for array in expected]
    if inferred != found:
        raise AssertionError(
            f"the inferred shapes of {op.name} are {inferred}, but its reference gives {found}"
        )
    for n, (y, array) in enumerate(zip(outputs, expected, strict=True)):
        with np.errstate(invalid="ignore"):
            lossy = y.dtype.kind != "f" and array.dtype.kind == "f"
            if lossy and not np.array_equal(array.astype(y.dtype), array):
                raise AssertionError(
                    f"the inferred dtype of output {n} of {op.name} is {y.dtype}, but its "
                    f"reference gives {array.dtype}"
                )


def _check_symbolic_shapes(op: Op, data: Sequence[Array], expected: Sequence[Array]) -> None:
    """Check shape inference with symbolic sizes. An op may refuse them, but not be wrong."""
    sizes = {f"n{size}": size for x in data for size in x.shape}
    shapes = [[1 if size == 1 else f"n{size}" for size in x.shape] for x in data]
    try:
        outputs, inputs = build_on_placeholders(op.apply, data, shapes)
    except (Error, TypeError, ValueError, AssertionError):
        return
    inferred, found = [y.shape for y in outputs], [array.shape for array in expected]
    if [evaluate_shape(shape, sizes) for shape in inferred] != found:
        raise AssertionError(
            f"for inputs of shapes {[x.shape for x in inputs]}, the inferred shapes of {op.name} "
            f"are {inferred}, but with {sizes} its reference gives {found}"
        )


def _nearby_results(op: Op, data: Sequence[Array]) -> list[list[Array]]:
    """The reference's results with each float input moved by one rounding, a few times over."""
    rng = np.random.default_rng(0)

    def moved(x: Array) -> Array:
        if x.dtype.kind != "f":
            return x
        return np.asarray(np.nextafter(x, (x * rng.choice([0, 2], x.shape)).astype(x.dtype)))

    with np.errstate(all="ignore"):
        return [reference_values(op, [moved(x) for x in data]) for _ in range(4)]


def _default_atol(
    wanted: Array, nearby: Sequence[Array], data: Sequence[Array], rtol: float
) -> Array | float:
    """A tolerance that grows with the effect of rounding the inputs, as where terms cancel."""
    wide = wanted.astype(float64)
    with np.errstate(invalid="ignore"):
        change = np.nan_to_num(np.max([np.abs(result - wide) for result in nearby], axis=0))
    largest = max(
        (float(np.abs(x[np.isfinite(x)].astype(float)).max(initial=0)) for x in data), default=0
    )
    # The cap keeps a jump of the function, as of floor at an integer, from excusing everything.
    capped = np.minimum(change, rtol * max(largest, typical_size(wide)) / 32)
    return np.asarray(32 * capped + rtol * typical_size(wide) / 4)


def _check_values(
    what: str, wanted: Array, first: Array, second: Array, rtol: float, atol: Array | float
) -> None:
    """`first` was computed in buffers of zeros, and `second` in buffers with every bit set."""

    def differ(found: Array, expected: Array) -> Array:
        if found.dtype.kind != "f":
            return np.asarray(found != expected)
        return np.asarray(~np.isclose(found.astype(float64), expected, rtol, atol, equal_nan=True))

    with np.errstate(all="ignore"):
        wanted = wanted.astype(first.dtype)
    for wrong, problem in (
        (differ(second, first), "is left unwritten, or depends on what its buffer held before,"),
        (differ(first, wanted), "differs from the reference"),
    ):
        if wrong.any():
            index = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{what} {problem} in {wrong.sum()} of {wrong.size} elements; at {index} it is "
                f"{second[index]!s}, and should be {wanted[index]!s}"
            )
