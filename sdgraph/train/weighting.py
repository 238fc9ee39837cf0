"""Works out how much a batch counts for, when its loss is joined with those of other batches.

A mean over rows counts for its rows. One that skips padding or weighs its terms divides by
something else, and only that divisor joins the batches' means into the mean of them all.

Each variable gets a `_Form`, which says how it depends on the batch. The form of a node's output
follows from those of its inputs and from what its op declares: `linear_in`, `divides`, `sums_axes`
and `batch_weight`. A composite is followed through its expansion.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from sdgraph import ops
from sdgraph.base import dims
from sdgraph.base.dims import Size
from sdgraph.graph.inference import expand_node
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.operands import as_variable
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
    """

    kind: _Kind
    weight: Weight | None = None
    source: Variable | None = None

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
        if form.kind is _Kind.OTHER and self._rows.size != 1:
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
            sizes = (form.weight for form in forms if form.weight)
            count = next(sizes, None) or self._count(op.config.dims())
            form = _Form(_Kind.SIZE, count) if count else _FIXED
            return [_ROWS if self._count(y.shape) else form for y in node.outputs]
        if all(map(self._has_rows, node.outputs)) and not any(form.mixes_rows for form in forms):
            return [_ROWS] * len(node.outputs)
        if any(form.kind is _Kind.ROWS for form in forms):
            weight = op.batch_weight(node.inputs)
            if weight is not None:
                return [_Form(_Kind.MEAN, Weight(weight, declared=True))]
        if op.defines("expand") and not op.has_kernel(node.inputs):
            return self._follow(expand_node(node, node.inputs))
        if op.divides and (quotient := self._quotient(node.inputs[1], *forms)):
            return [quotient]
        return [self._primitive(node, forms, y) for y in node.outputs]

    def _primitive(self, node: Node, forms: list[_Form], output: Variable) -> _Form:
        """The form of a primitive op's output, where that is not the quotient of a mean."""
        mixed = {n for n, form in enumerate(forms) if form.mixes_rows}
        groups = node.op.linear_in(node.inputs)
        terms = next(([forms[n] for n in group] for group in groups if mixed <= set(group)), [])
        varying = [form for form in terms if form.varies]
        of_rows = all(form.kind is _Kind.ROWS for form in forms if form.varies)
        weights = [form.weight or Weight() for form in varying]
        weight = functools.reduce(self._joined, weights) if mixed and varying else None
        if self._has_rows(output):
            if of_rows:
                return _Form(_Kind.ROWS, weight)
            # As `losses * (1 / total)`. Normalising each feature, as batch norm does, is no mean.
            scaled = (len(terms) == 1 or node.op.divides) and all(
                not node.inputs[n].ndim for n in mixed
            )
            return _Form(_Kind.ROWS, _UNKNOWN) if scaled else _ROWS
        if any(form.kind is _Kind.ROWS for form in forms):
            summed = of_rows and terms and node.op.sums_axes
            return _Form(_Kind.MEAN if weight else _Kind.SUM, weight) if summed else _OTHER

        sources = {node.inputs[n] if forms[n].source is None else forms[n].source for n in mixed}
        source = sources.pop() if len(sources) == 1 and isinstance(node.op, ElementwiseOp) else None
        kinds = {form.kind for form in varying}
        if not kinds or _Kind.OTHER in kinds:
            return _Form(_Kind.OTHER, source=source)
        if _Kind.MEAN in kinds:
            return _Form(_Kind.MEAN, weight)
        exact = len(varying) == len(terms) and all(form.source is None for form in terms)
        return _Form(_Kind.SUM, source=None if exact else source)

    def _quotient(self, divisor: Variable, above: _Form, below: _Form) -> _Form | None:
        """The form of a quotient whose divisor counts or weighs the rows, or else None."""
        if (above.kind, below.kind) == (_Kind.SUM, _Kind.SIZE):
            return _Form(_Kind.MEAN, below.weight)
        if divisor.size != 1 or self._is_learnt(divisor):
            return None
        # A divisor that is kept off zero will do, for as long as that hardly changes it.
        sources = [] if below.source is None else [below.source]
        below = self._form(sources[0]) if sources else below
        if below.kind not in (_Kind.SUM, _Kind.MEAN):
            return None
        plain_rows = above.kind is _Kind.ROWS and above.weight is None
        if above.kind is not below.kind and not plain_rows:
            return None
        totals = [widened(ops.reshape(x, ()) if x.ndim else x) for x in (divisor, *sources)]
        if below.weight:  # in a quotient of two means, their common weight cancels
            both = self._joined(below.weight, above.weight or below.weight)
            if not both.known:
                return None
            count, mean = self._value(both), totals[0]
            totals = [*(x * count for x in totals), *(mean * x for x in both.proportional)]
        weight = Weight(totals[0], tuple(totals[1:]))
        return _Form(_Kind.ROWS if plain_rows else _Kind.MEAN, weight)

    def _joined(self, a: Weight, b: Weight) -> Weight:
        """The weight of a sum of two terms."""
        values, both = (self._value(a), self._value(b)), (*a.proportional, *b.proportional)
        value, extra = (a.value, ()) if _same(*values) else (None, values)
        return Weight(value, tuple(dict.fromkeys((*both, *extra))), a.known and b.known)

    def _value(self, weight: Weight) -> Variable:
        return as_variable(self._rows.size if weight.value is None else weight.value, self._graph)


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
