"""Polynomials with integer coefficients, as plain dicts. This knows nothing of what a factor means.

A polynomial maps each monomial, a sorted tuple of factors, to a coefficient that is never zero.
The constant's monomial is empty. No function changes a dict that it is given.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from sdgraph.base.errors import LimitError

Factor = TypeVar("Factor", bound=str)
Terms = dict[tuple[Factor, ...], int]

#: Products can grow exponentially, so a short file could ask for endless work.
_MAX_TERMS = 10_000


def add(a: Terms[Factor], b: Terms[Factor]) -> Terms[Factor]:
    """`a + b`."""
    total = dict(a)
    for monomial, value in b.items():
        total[monomial] = total.get(monomial, 0) + value
        if not total[monomial]:
            del total[monomial]
    return total


def multiply(a: Terms[Factor], b: Terms[Factor]) -> Terms[Factor]:
    """`a * b`."""
    if len(b) == 1 and () in b:  # most of what printing a kernel asks for
        return {monomial: value * b[()] for monomial, value in a.items()}
    if len(a) * len(b) > _MAX_TERMS:
        raise LimitError(f"a symbolic size is too complex: it has over {_MAX_TERMS:,} terms")
    product: Terms[Factor] = {}
    for left, left_value in a.items():
        for right, right_value in b.items():
            monomial = tuple(sorted(left + right))
            product[monomial] = product.get(monomial, 0) + left_value * right_value
    return _without_zeros(product)


def long_divide(a: Terms[Factor], b: Terms[Factor]) -> tuple[Terms[Factor], Terms[Factor]]:
    """A quotient and a rest with `a == quotient * b + rest`, moving all it can to the quotient."""
    divisor, scale = _leading(b)
    if not divisor:
        whole = {m: value // scale for m, value in a.items() if value % scale == 0 or not m}
        left = {m: value % scale if m in whole else value for m, value in a.items()}
        return _without_zeros(whole), _without_zeros(left)
    quotient: Terms[Factor] = {}
    rest: Terms[Factor] = {}
    while a:
        monomial, value = _leading(a)
        factors = _cancel(monomial, divisor)
        if factors is not None and value % scale == 0:
            quotient[factors] = value // scale
            a = add(a, multiply(b, {factors: -value // scale}))
        else:
            rest[monomial] = value
            a = add(a, {monomial: -value})
    return quotient, rest


def common_factors(a: Terms[Factor], b: Terms[Factor]) -> list[Terms[Factor]]:
    """What each term of `a` shares with the single term `b`, largest first."""
    ((divisor, scale),) = b.items()
    shared = {
        (tuple(sorted((Counter(monomial) & Counter(divisor)).elements())), math.gcd(value, scale))
        for monomial, value in a.items()
        if monomial
    } - {((), 1)}
    ordered = sorted(shared, key=lambda term: (len(term[0]), term[1], term[0]), reverse=True)
    return [{monomial: value} for monomial, value in ordered]


def format_terms(terms: Terms[Factor], name: Callable[[Factor], str]) -> str:
    """A sum of products, in a syntax that Python and WGSL share."""
    text = ""
    ordered = sorted(terms.items(), key=lambda term: (term[1] < 0, not term[0], term[0]))
    for monomial, value in ordered:
        factors = [str(abs(value))] if abs(value) != 1 or not monomial else []
        text += (" - " if value < 0 else " + ") + " * ".join(factors + [name(a) for a in monomial])
    return "-" + text[3:] if text.startswith(" - ") else text[3:] or "0"


def _leading(terms: Terms[Factor]) -> tuple[tuple[Factor, ...], int]:
    return max(terms.items(), key=lambda term: (len(term[0]), term[0]))


def _cancel(monomial: tuple[Factor, ...], divisor: tuple[Factor, ...]) -> tuple[Factor, ...] | None:
    """`monomial / divisor`, if it divides."""
    left = list(monomial)
    for factor in divisor:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _without_zeros(terms: Terms[Factor]) -> Terms[Factor]:
    return {monomial: value for monomial, value in terms.items() if value}
