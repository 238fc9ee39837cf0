"""Integer expressions as JSON data, for whatever must work out sizes without our algebra.

An expression is a number, the name of a symbol, or a list of an operator and two expressions:
`["//", ["+", "batch", 63], 64]`.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

Expression: TypeAlias = int | str | list[Any]
#: The least and the greatest value, both included.
Range: TypeAlias = tuple[int, int]


def _word(dtype: str, value: int, number: int) -> int:
    return int(np.array([value], dtype).view(np.int32)[number])


_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,  # only an empty array divides by 0
    "min": min,
    "max": max,
    # The nth 32-bit word of a value that is converted to this dtype.
    **{dtype: partial(_word, dtype) for dtype in ("int32", "int64", "float32")},
}


def combine(name: str, *operands: Expression) -> Expression:
    """An operator applied to all the operands, or its value where they are numbers."""
    if len(operands) == 1:
        return operands[0]
    half = len(operands) // 2  # a balanced tree, so that a long sum is not a deep one
    a, b = combine(name, *operands[:half]), combine(name, *operands[half:])
    return _OPERATORS[name](a, b) if isinstance(a, int) and isinstance(b, int) else [name, a, b]


def total(terms: Iterable[Expression]) -> Expression:
    """The sum of any number of expressions."""
    terms = list(terms)
    constant = sum(term for term in terms if isinstance(term, int))
    others = [term for term in terms if not isinstance(term, int)]
    return combine("+", *others, *([constant] if constant or not others else []))


def value_of(expression: Expression, sizes: Mapping[str, int]) -> int:
    """The value, given those of the symbols."""
    if isinstance(expression, list):
        name, a, b = expression
        return _OPERATORS[name](value_of(a, sizes), value_of(b, sizes))
    return sizes[expression] if isinstance(expression, str) else expression


def range_of(expression: Expression, ranges: Mapping[str, Range]) -> Range:
    """Bounds on the value by interval arithmetic, so they always hold but may be loose."""
    if not isinstance(expression, list):
        return ranges[expression] if isinstance(expression, str) else (expression, expression)
    name, a, b = expression
    low, high = range_of(b, ranges)
    # Each operator has its extremes at the ends of its operands, or else at a divisor next to 0.
    seconds = {low, high, *(n for n in (-1, 0, 1) if name == "//" and low < n < high)}
    values = [_OPERATORS[name](x, y) for x in range_of(a, ranges) for y in seconds]
    return min(values), max(values)
