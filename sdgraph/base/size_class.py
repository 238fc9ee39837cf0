"""Size classes: the ranges of the symbolic sizes for which one set of schedules is chosen."""

import math

from sdgraph.base.dims import (
    Atom,
    Dim,
    Quotient,
    Ramp,
    Size,
    Sizes,
    evaluate,
    expression_of,
    symbols,
    terms,
)
from sdgraph.base.shapes import Shape
from sdgraph.base.size_expressions import Range, range_of

#: Tiles are chosen as if no symbol were less than this, so small batches all share their shaders.
_TYPICAL = 64


class SizeClass:
    """The sizes that were fed, widened to a range for each symbol: 0, 1, 2, 3-4, 5-8 and so on.

    A schedule must be right for the whole class. So it asks for a bound on a size and not for its
    value, or else it narrows the class with `exactly`. A static size is its own bound.

    Attributes:
        fed: the value of each symbol.
        ranges: the least and greatest value of each, which become the guards of a recipe.
    """

    def __init__(self, fed: Sizes, *, exact: bool = False) -> None:
        self.fed = fed
        self.ranges = {name: (n, n) if exact else _octave(n) for name, n in fed.items()}

    def least(self, size: Size) -> int:
        """A lower bound on a size throughout the class."""
        return self._range(size)[0]

    def most(self, size: Size) -> int:
        """An upper bound on a size throughout the class."""
        return self._range(size)[1]

    def largest(self, shape: Shape) -> tuple[int, ...]:
        """An upper bound on each axis of a shape."""
        return tuple(map(self.most, shape))

    def exactly(self, size: Size) -> int:
        """The value of a size. The class is narrowed so that it can have no other."""
        low, high = self._range(size)
        if low != high:
            self.ranges |= {x.name: (self.fed[x.name], self.fed[x.name]) for x in symbols(size)}
        return evaluate(size, self.fed)

    def is_zero(self, size: Size) -> bool:
        """Whether a size is 0. The class is narrowed if it has both answers."""
        return self.least(size) <= 0 and self.exactly(size) == 0

    def typical(self, size: Size) -> int:
        """A stand-in for a size, for choices that change a shader's text but only its speed."""
        tops = {name: high for name, (_, high) in self.ranges.items()}
        return evaluate(size, {name: 1 if n == 1 else max(n, _TYPICAL) for name, n in tops.items()})

    def _range(self, size: Size) -> Range:
        return range_of(expression_of(self._settled(size)), self.ranges)

    def _settled(self, size: Size) -> Size:
        """The size without the maxima whose outcome the class decides, which would blur its range.

        `min(n, 8)` is `n - max(n - 8, 0)`, which only then cancels to 8.
        """

        def factor(atom: Atom) -> Size:
            if isinstance(atom, Quotient) and self.least(atom.operands[1]) > 0:
                return self._settled(atom.operands[0]) // self._settled(atom.operands[1])
            if isinstance(atom, Ramp):
                low, high = self._range(atom.operands[0])
                if low >= 0 or high <= 0:
                    return self._settled(atom.operands[0]) if low >= 0 else 0
            return Dim.of(atom)

        if not _has_maximum(size):
            return size
        return sum(math.prod(map(factor, atoms), start=n) for atoms, n in terms(size).items())


def _has_maximum(size: Size) -> bool:
    atoms = (atom for monomial in terms(size) for atom in monomial)
    return any(isinstance(x, Ramp) or any(map(_has_maximum, x.operands)) for x in atoms)


def _octave(n: int) -> Range:
    top = 1 << (n - 1).bit_length()
    return (top // 2 + 1, top) if n else (0, 0)
