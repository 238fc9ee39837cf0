"""Finds how much a batch counts for, when its mean is joined with those of other batches.

A mean over rows counts for its rows. One that skips padding or weighs its terms divides by
something else, and only that divisor joins the pieces into the mean of them all.
"""

from sdgraph.graph.inference import expand_node
from sdgraph.graph.variable import Variable
from sdgraph.graph.walk import needed_variables
from sdgraph.ops.losses.classes import NllLoss

_CONVERSIONS = ("astype", "total")
#: These take a mean to a mean, as long as no other operand comes from the batch.
_AFFINE = (*_CONVERSIONS, "negative", "add", "subtract", "multiply", "divide")
#: These keep a divisor off zero. `clip` is made of `where`.
_GUARDS = ("maximum", "where")


def divisor_of(mean: Variable) -> Variable | None:
    """`b`, if `mean` is `sum(a) / b` where `b` is a sum over the data; else None.

    The quotient may be inside a loss function, be scaled, or have a penalty added, and `b` may be
    kept off zero. This can add nodes to the graph.
    """
    while (node := mean.node) is not None:
        name, fed = node.op.name, [x for x in node.inputs if _is_fed(x)]
        if isinstance(node.op, NllLoss):
            (mean,) = expand_node(node, node.inputs)
        elif name == "divide" and fed and fed[-1] is node.inputs[1]:
            sources = needed_variables(fed[-1:])
            learnt = any(x.kind == "parameter" and not x.frozen for x in sources)
            return fed[-1] if all(map(_is_sum, node.inputs)) and not learnt else None
        elif name in _AFFINE and len(fed) == 1:
            (mean,) = fed
        else:
            break
    return None


def _is_fed(x: Variable) -> bool:
    return any(each.kind == "placeholder" and each.ndim for each in needed_variables([x]))


def _is_sum(x: Variable) -> bool:
    """Whether it is sums over the data, perhaps scaled, added together or kept off zero."""
    pending = [x]
    while pending:
        if (node := pending.pop().node) is None:
            return False
        if (name := node.op.name) == "sum":
            continue
        operands = node.inputs[1:] if name == "where" else node.inputs
        fed = [each for each in operands if _is_fed(each)]
        linear = name in ("add", "subtract") or (name in (*_AFFINE, *_GUARDS) and len(fed) == 1)
        if not linear or (name == "divide" and _is_fed(operands[1])):
            return False
        pending += fed
    return True
