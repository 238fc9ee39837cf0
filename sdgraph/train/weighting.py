"""Works out how much a batch counts for, when its loss is joined with those of other batches.

A mean over rows counts for its rows. One that skips padding or weighs its terms divides by
something else, and only that divisor joins the batches' means into the mean of them all.

Each variable gets a `_Form`, which says how it depends on the batch. The form of a node's output
follows from those of its inputs and from what its op declares: `linear_in`, `divides`, `sums_axes`
and `batch_weight`. A composite is followed through its expansion.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from sdgraph import ops
from sdgraph.base import dims
from sdgraph.base.dims import Size
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.operands import as_variable
from sdgraph.graph.type_inference import expand_node
from sdgraph.graph.variable import Node, Variable
from sdgraph.graph.walk import needed_nodes
from sdgraph.ops.elementwise.casting import widened
from sdgraph.train.loop.data import Rows


@dataclass(frozen=True, eq=False)
class Weight:
    """The weight of a batch, when a scalar such as the loss is averaged over batches.

    Attributes:
        value: a scalar variable, or None for the number of rows.
        proportional: `value` is right only for batches in which each of these is the same multiple
            of it. For a sum of two different means, they are the two divisors.
        known: False if the scalar is not a mean or a sum, so that its rows are only a guess.
        declared: whether the user or an op gave it. If so, weight 0 excuses even an infinite value.
    """

    value: Variable | None = None
    proportional: tuple[Variable, ...] = ()
    known: bool = True
    declared: bool = False


class _Kind(Enum):
    FIXED = auto()  # the same for every batch, as a penalty on the parameters is
    SIZE = auto()  # depends only on the number of rows
    ROWS = auto()  # has an entry for each row
    SUM = auto()  # adds up over batches
    MEAN = auto()  # adds up over batches once it is multiplied by its weight
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class _Form:
    """How a variable depends on the batch.

    Attributes:
        weight: what a `MEAN` or some `ROWS` were divided by, or the number behind a `SIZE`.
        source: the one sum or mean that it is a function of, as `n` is for `maximum(n, 1)`.
        power: the power of the number of rows that it grows as, or NaN if there is none. That is
            1 for a sum, and NaN for a sum plus a penalty. For weighted `ROWS`, it is their sum's.
    """

    kind: _Kind
    weight: Weight | None = None
    source: Variable | None = None
    power: float = 0

    @property
    def varies(self) -> bool:
        """Whether it depends on the data."""
        return self.kind not in (_Kind.FIXED, _Kind.SIZE)

    @property
    def mixes_rows(self) -> bool:
        """Whether an element of it depends on the data of several rows."""
        return self.varies and (self.kind is not _Kind.ROWS or self.weight is not None)


_UNKNOWN = Weight(known=False)
_FIXED, _ROWS, _OTHER = _Form(_Kind.FIXED), _Form(_Kind.ROWS), _Form(_Kind.OTHER)
_SUM = _Form(_Kind.SUM, power=1)


class Weighting:
    """Gives the weights of a loss and its metrics. That adds nodes to the current tape."""

    def __init__(self, loss: Variable, rows: Rows, declared: Variable | None) -> None:
        self._graph, self._rows = loss.graph, rows
        self._forms: dict[Variable, _Form] = {}
        if declared is not None:
            self._forms[loss] = _Form(_Kind.MEAN, Weight(declared, declared=True))
        self._learnt: set[Variable] = set()
        # Other placeholders may have rows of their own, as the edges of a batch of molecules do.
        self._symbols = _symbols([rows.size])
        for x in self._graph.placeholders if self._symbols else ():
            if str(rows.size) not in _symbols(x.shape):
                self._symbols += _symbols(x.shape[:1])

    def __call__(self, scalar: Variable) -> Weight:
        """The weight of a scalar. A sum counts for its rows, as a plain mean does."""
        form = self._follow([scalar])[0]
        is_other = form.kind is _Kind.OTHER or (form.kind is _Kind.MEAN and form.power)
        if is_other and self._rows.size != 1:
            return _UNKNOWN
        return form.weight if form.weight and form.kind is _Kind.MEAN else Weight()

    def _follow(self, variables: Sequence[Variable]) -> list[_Form]:
        for node in needed_nodes(variables, self._forms):
            if not node.op.stops_gradient and any(map(self._is_learnt, node.inputs)):
                self._learnt.update(y for y in node.outputs if y.dtype.kind == "f")
            for output, form in zip(node.outputs, self._outputs(node), strict=True):
                self._forms.setdefault(output, form)
        return list(map(self._form, variables))

    def _form(self, x: Variable) -> _Form:
        if x.node is None and x not in self._forms:
            return _ROWS if x.kind == "placeholder" and self._has_rows(x) else _FIXED
        return self._forms[x]

    def _is_learnt(self, x: Variable) -> bool:
        return x in self._learnt or (x.kind == "parameter" and not x.frozen)

    def _has_rows(self, x: Variable) -> bool:
        if self._symbols:
            return self._count(x.shape) is not None
        return x.ndim > 0 and (x.size != 1 or self._rows.size == 1)

    def _count(self, sizes: Iterable[Size]) -> Weight | None:
        """The number of rows that these sizes depend on, if any."""
        mentioned = _symbols(sizes)
        name = next((name for name in self._symbols if name in mentioned), None)
        if name is None or name == str(self._rows.size):
            return None if name is None else Weight()
        return Weight(as_variable(dims.symbol(name, self._graph), self._graph))

    def _outputs(self, node: Node) -> list[_Form]:
        op, forms = node.op, list(map(self._form, node.inputs))
        if not any(form.varies for form in forms):
            return [
                _ROWS if self._count(y.shape) else self._size(node, forms) for y in node.outputs
            ]
        mixed = any(form.mixes_rows for form in forms)
        sized = node.outputs[0].dtype.kind == "f" and any(x.kind is _Kind.SIZE for x in forms)
        if all(map(self._has_rows, node.outputs)) and not mixed and not sized:
            return [_ROWS] * len(node.outputs)
        if any(form.kind is _Kind.ROWS for form in forms):
            weight = op.batch_weight(node.inputs)
            if weight is not None:
                return [_OTHER if mixed else _Form(_Kind.MEAN, Weight(weight, declared=True))]
        if op.defines("expand") and not op.has_kernel(node.inputs):
            return self._follow(expand_node(node, node.inputs))
        if sized:
            return [self._sized(node, forms, y) for y in node.outputs]
        if op.divides and (quotient := self._quotient(node.inputs[1], *forms)):
            return [quotient]
        return [self._primitive(node, forms, y) for y in node.outputs]

    def _size(self, node: Node, forms: list[_Form]) -> _Form:
        """The form of an output that has no rows and depends on no data."""
        if node.outputs[0].dtype.kind == "b":  # `mean` tests the size, for a factor that cancels
            return _FIXED
        counts, power = [form.weight for form in forms if form.weight], _power(node, forms)
        if sizes := [size for size in node.op.config.dims() if self._count([size])]:
            counts.append(self._count(sizes) or Weight())
            name = min(set(self._symbols) & set(_symbols(sizes)), key=self._symbols.index)
            doubled = dims.substitute(sizes[0], {name: 2 * dims.symbol(name, self._graph)})
            power = 1 if not forms and doubled == 2 * sizes[0] else math.nan
        if counts and (count := functools.reduce(self._joined, counts)).proportional:
            power = math.nan
        return _Form(_Kind.SIZE, count, power=power) if counts and power else _FIXED

    def _sized(self, node: Node, forms: list[_Form], output: Variable) -> _Form:
        """The form of a primitive op's output, where one input depends on the number of rows."""
        data, *others = sorted(forms, key=lambda form: not form.varies)
        count = next(form.weight for form in others if form.kind is _Kind.SIZE)
        power = math.nan if any(form.varies for form in others) else _power(node, forms)
        if self._has_rows(output):
            return _Form(_Kind.ROWS, count if power == -1 and not data.mixes_rows else _UNKNOWN)
        if (data.power, power) == (1, 0):
            return _Form(_Kind.MEAN, data.weight or count)
        if data.kind is _Kind.MEAN and data.weight and count and not data.power:
            both = self._joined(data.weight, count)
            data = _SUM if both.known and not both.proportional else data
        return _SUM if (data.kind, power) == (_Kind.SUM, 1) else _OTHER

    def _primitive(self, node: Node, forms: list[_Form], output: Variable) -> _Form:
        """The form of a primitive op's output, where that is not the quotient of a mean."""
        mixed = {n for n, form in enumerate(forms) if form.mixes_rows}
        groups = node.op.linear_in(node.inputs)
        terms = next(([forms[n] for n in group] for group in groups if mixed <= set(group)), [])
        varying = [form for form in terms if form.varies]
        of_rows = all(form.kind is _Kind.ROWS for form in forms if form.varies)
        weights = [form.weight or Weight() for form in varying]
        weight = functools.reduce(self._joined, weights) if mixed and varying else None
        power = _power(node, forms)
        if self._has_rows(output):
            if of_rows:
                return _Form(_Kind.ROWS, weight, power=power if weight else 0)
            # As `losses * (1 / total)`. Normalising each feature, as batch norm does, is no mean.
            scaled = (len(terms) == 1 or node.op.divides) and all(
                not node.inputs[n].ndim or forms[n].kind is _Kind.SUM for n in mixed
            )
            return _Form(_Kind.ROWS, _UNKNOWN) if scaled else _ROWS
        if any(form.kind is _Kind.ROWS for form in forms):
            summed = of_rows and terms and node.op.sums_axes
            return (
                (_Form(_Kind.MEAN, weight, power=power) if weight else _SUM) if summed else _OTHER
            )

        sources = {node.inputs[n] if forms[n].source is None else forms[n].source for n in mixed}
        source = sources.pop() if len(sources) == 1 and isinstance(node.op, ElementwiseOp) else None
        kinds = {form.kind for form in varying}
        # Where the batch has a fixed size, a plain mean looks like a sum.
        if not kinds or _Kind.OTHER in kinds or (len(kinds) > 1 and self._symbols):
            return _Form(_Kind.OTHER, source=source)
        if _Kind.MEAN in kinds:
            return _Form(_Kind.MEAN, weight, power=power)
        exact = len(varying) == len(terms) and all(form.source is None for form in terms)
        return _Form(_Kind.SUM, source=None if exact else source, power=power)

    def _quotient(self, divisor: Variable, above: _Form, below: _Form) -> _Form | None:
        """The form of a quotient whose divisor counts or weighs the rows, or else None."""
        if divisor.size != 1 or self._is_learnt(divisor):
            return None
        # A divisor that is kept off zero will do, for as long as that hardly changes it.
        sources = [] if below.source is None else [below.source]
        below = self._form(sources[0]) if sources else below
        if (below.kind, below.power) not in ((_Kind.SUM, 1), (_Kind.MEAN, 0)):
            return None
        plain_rows = above.kind is _Kind.ROWS and above.weight is None
        if (above.kind, above.power) != (below.kind, below.power) and not plain_rows:
            return None
        totals = [widened(ops.reshape(x, ()) if x.ndim else x) for x in (divisor, *sources)]
        if below.weight:  # in a quotient of two means, their common weight cancels
            both = self._joined(below.weight, above.weight or below.weight)
            if not both.known:
                return None
            count, mean = self._value(both), totals[0]
            totals = [*(x * count for x in totals), *(mean * x for x in both.proportional)]
        weight = Weight(totals[0], tuple(totals[1:]))
        if plain_rows:
            return _Form(_Kind.ROWS, weight, power=1 - below.power)
        return _Form(_Kind.MEAN, weight)

    def _joined(self, a: Weight, b: Weight) -> Weight:
        """The weight of a sum of two terms."""
        values, both = (self._value(a), self._value(b)), (*a.proportional, *b.proportional)
        value, extra = (a.value, ()) if _same(*values) else (None, values)
        return Weight(value, tuple(dict.fromkeys((*both, *extra))), a.known and b.known)

    def _value(self, weight: Weight) -> Variable:
        return as_variable(self._rows.size if weight.value is None else weight.value, self._graph)


def _power(node: Node, forms: list[_Form]) -> float:
    """The `power` of the node's output, from those of its inputs."""
    powers, groups = [form.power for form in forms], node.op.linear_in(node.inputs)
    if node.op.divides:
        return powers[0] - powers[1]
    if len(groups) == len(powers) or not any(powers):  # a product
        return sum(powers)
    # A term that is 0, like the one that Python's `sum` starts with, fits any power.
    zeros = {n for n, x in enumerate(node.inputs) if x.node and x.node.op.literal == 0}
    terms = {n for group in groups for n in group} - zeros
    found = {powers[n] for n in terms}
    is_sum = len(found) == 1 and all(n in terms for n, power in enumerate(powers) if power)
    return found.pop() if is_sum else math.nan


def _symbols(sizes: Iterable[Size]) -> list[str]:
    return [symbol.name for size in sizes for symbol in dims.symbols(size)]


def _same(a: Variable, b: Variable) -> bool:
    """Whether the two are computed by equal ops from the same variables."""

    def key(x: Variable, node: Node) -> object:
        return node.op, node.stream, len(node.inputs), [y is x for y in node.outputs]

    pending, seen = [(a, b)], set()
    while pending:
        x, y = pending.pop()
        if x is not y and (id(x), id(y)) not in seen:
            seen.add((id(x), id(y)))
            if x.node is None or y.node is None or key(x, x.node) != key(y, y.node):
                return False
            pending += zip(x.node.inputs, y.node.inputs, strict=True)
    return True
