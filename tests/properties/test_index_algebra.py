"""Symbolic sizes and indices simplify as they are built. They must still be Python's integers."""

import math
import operator
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdgraph.base import dims
from sdgraph.kernels.codegen import index as indices
from tests.properties.graphs import examples

seeds = st.integers(0, 2**32)
SYMBOLS = [dims.symbol(name) for name in "abc"]
OPERATIONS = [
    *[(function, function) for function in (operator.add, operator.sub, operator.mul)],
    (dims.maximum, max),
    (dims.minimum, min),
]
DIVISIONS = [
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (dims.ceil_divide, lambda a, b: -(-a // b)),
]


def value_of(size, known):
    """Like `dims.evaluate`, but counters have values too."""

    def atom_value(atom):
        operands = [value_of(operand, known) for operand in atom.operands]
        if isinstance(atom, dims.Quotient):
            return operands[0] // operands[1]
        return max(operands[0], 0) if isinstance(atom, dims.Ramp) else known[atom.name]

    return sum(n * math.prod(map(atom_value, atoms)) for atoms, n in dims.terms(size).items())


def any_size(random):
    a, b = random.choices(SYMBOLS, k=2)
    n = random.choice([1, 2, 2, 3, 4, 6])
    return random.choice([n, n, n, a, a, a * n, a * b, a + n, (a + 1) // 2])


def any_point(random, extents):
    """Values for the symbols and counters. The ends of a range are where bounds go wrong."""
    known = {name: random.randint(1, 6) for name in "abc"}
    for name, extent in extents.items():
        last = value_of(extent, known) - 1
        known[name] = random.choice([0, last, random.randint(0, last)])
    return known


@examples(quick=300, long=30_000)
@given(seeds)
def test_arithmetic_and_proofs_hold_at_every_point(seed):
    random = Random(seed)
    extents = {name: any_size(random) for name in "ijk"}
    points = [any_point(random, extents) for _ in range(6)]

    def with_values(size):
        return size, [value_of(size, point) for point in points]

    leaves = [indices.counter(name, extent) for name, extent in extents.items()]
    pool = [with_values(size) for size in (*leaves, *SYMBOLS, random.randint(-5, 5))]
    for _ in range(7):
        fixed = with_values(random.choice([any_size(random), *extents.values()]))
        divides = random.random() < 0.4
        symbolic, plain = random.choice(DIVISIONS if divides else OPERATIONS)
        left, left_values = random.choice([pool[-1], random.choice(pool)])
        right, right_values = fixed if divides or plain is operator.mul else random.choice(pool)
        result, expected = symbolic(left, right), list(map(plain, left_values, right_values))
        assert with_values(result)[1] == expected, f"{plain}({left}, {right}) gave {result}"
        if not dims.varies(result):
            assert [dims.evaluate(result, point) for point in points] == expected
        for claim, values in map(with_values, (result, -result, fixed[0] - 1 - result)):
            assert not dims.is_nonnegative(claim) or min(values) >= 0, f"{claim} >= 0"
        pool.append((result, expected))


@examples(quick=200, long=20_000)
@given(seeds)
def test_a_chain_of_reshapes_and_transposes_finds_numpys_element(seed):
    random = Random(seed)
    factors = [any_size(random) for _ in range(random.randint(1, 4))]

    def any_shape():
        shape = [1] * random.randint(1, 4)
        for factor in factors:
            shape[random.randrange(len(shape))] *= factor
        return tuple(shape)

    known = any_point(random, {"i": math.prod(factors)})
    shape = any_shape()
    index = indices.unflatten(indices.counter("i", math.prod(factors)), shape)
    expected = np.unravel_index(known["i"], [value_of(size, known) for size in shape])
    for _ in range(3):
        axes, target = random.sample(range(len(shape)), len(shape)), any_shape()
        index, expected, shape = (tuple(s[n] for n in axes) for s in (index, expected, shape))
        address = np.ravel_multi_index(expected, [value_of(size, known) for size in shape])
        assert value_of(indices.flatten(index, shape), known) == address
        expected = np.unravel_index(address, [value_of(size, known) for size in target])
        index, shape = indices.reshape_index(index, shape, target), target
        assert tuple(value_of(position, known) for position in index) == expected


@examples(quick=100, long=3000)
@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=4), st.integers(0, 4))
def test_a_broadcast_that_claims_to_repeat_elements_does(axes, dropped):
    target = tuple(size for size, _ in axes)
    shape = tuple(size if kept else 1 for size, kept in axes[dropped:])
    sources = np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), target)
    for index in np.ndindex(target):
        assert indices.flatten(indices.broadcast_index(index, shape), shape) == sources[index]
    repeat = indices.broadcast_repeat(shape, target)
    if repeat is not None:
        np.testing.assert_array_equal(sources.ravel(), np.arange(sources.size) // repeat)


def in_a_shader(index, known):
    """The value that a shader gets, in which every sum and product wraps at 32 bits."""

    def atom_value(atom):
        if not atom.varies:
            return dims.evaluate(dims.Dim.of(atom), known)
        if isinstance(atom, indices.Counter):
            return known[atom.name]
        numerator, divisor = atom.operands
        return in_a_shader(numerator, known) // in_a_shader(indices.capped(divisor), known)

    total = sum(n * math.prod(map(atom_value, atoms)) for atoms, n in dims.terms(index).items())
    return (total + 2**31) % 2**32 - 2**31


def any_view(random, size):
    """The size of a view of a flat array, its map of an index, and the numbers that go into it."""

    def up_to(most):
        return int(math.exp(random.uniform(0, math.log(max(most, 1)))))

    rows, step, copies = up_to(size), up_to(size), up_to(3 * 10**7 // size)
    count = up_to(size // step)
    first = random.randint(0, size - (count - 1) * step - 1)
    transpose = size // rows * rows, lambda i, a, b: i % a * b + i // a, (rows, size // rows)
    others = [
        (count, lambda i, a, b: a + i * b, (first, step)),
        (size, lambda i, n: n - 1 - i, (size,)),
        (size * copies, lambda i, n: i // n, (copies,)),
        (size * copies, lambda i, n: i % n, (size,)),
    ]
    return random.choice([transpose, transpose, transpose, *others])


@pytest.mark.parametrize("symbolic", [0, 0.5])
def test_an_index_is_right_although_its_terms_wrap(symbolic):
    for seed in range(4000):
        random, known, views = Random(seed), {}, []
        size = random.randint(2, 10**7)
        for _ in range(random.randint(2, 4)):
            size, *view = any_view(random, size)
            views.append(view)
        index, points = indices.counter("i", size), [0, size - 1, random.randrange(size)]
        expected = points
        for source, numbers in reversed(views):
            expected = [source(i, *numbers) for i in expected]
            sizes = [dims.symbol(f"n{n}") if random.random() < symbolic else n for n in numbers]
            known |= {f"n{n}": n for n in numbers}
            index = source(index, *sizes)
        assert [in_a_shader(index, known | {"i": i}) for i in points] == expected, seed
