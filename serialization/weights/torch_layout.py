"""How PyTorch orders the elements of each weight, worked out from what the graph does with it.

Shapes cannot tell: a square dense weight is transposed there and a square embedding is not. So a
weight is followed, through views and elementwise ops, to the ops that use it. Where those disagree
or say nothing, the weight is refused.
"""

import math
from collections import defaultdict
from typing import Literal

from sdgraph.base.errors import ConfigError, UnsupportedError
from sdgraph.base.shapes import static
from sdgraph.graph.graph import Graph
from sdgraph.graph.kinds import ElementwiseOp, IndexMapOp
from sdgraph.graph.subgraph import Subgraph
from sdgraph.graph.variable import Node, Variable
from sdgraph.ops.control.branching import Cond
from sdgraph.ops.control.loop import Loop
from sdgraph.ops.control.marking import Recompute
from sdgraph.ops.indexing.gather_scatter import GatherRows
from sdgraph.ops.layout.joining import Concat
from sdgraph.ops.layout.views import Permute
from sdgraph.ops.nn.conv.convolution import Convolution
from sdgraph.ops.nn.linear import Embedding
from sdgraph.ops.products import Matmul
from sdgraph.serialization.weights.arrangement import Arrangement, permuted, unchanged
from sdgraph.serialization.weights.torch_images import Features, Images

Flattened = Literal["channels_first", "channels_last"]
#: How a variable is laid out, next to a weight that it comes from.
_Form = Literal["same", "transposed", "other"]


class TorchLayout:
    """What one pass over a graph's forward nodes shows of its weights."""

    def __init__(self, graph: Graph, flattened: Flattened | None) -> None:
        self._flattened = flattened
        self._data = set(graph.placeholders)
        self._weighted = {x for x in graph.leaves if x.kind in ("parameter", "state") and x.ndim}
        self._views: dict[Variable, dict[Variable, _Form]] = {
            x: {x: "same"} for x in self._weighted if x.ndim > 1
        }
        self._images = Images()
        self._found: dict[Variable, set[Arrangement]] = defaultdict(set)
        self._refusals: dict[Variable, Exception] = {}
        self._walk(graph.nodes)
        for matrix in self._images.unflattened if flattened != "channels_last" else ():
            for weight in self._views.get(matrix, ()):
                self._refusals[weight] = ConfigError(
                    f"the result of {weight} is reshaped to an image with channels last; if the "
                    "PyTorch model does the same, pass flattened='channels_last', and otherwise "
                    "reshape to channels first in the graph, as it does, and then move them last"
                )

    def arrangement(self, weight: Variable) -> Arrangement:
        """How PyTorch holds `weight`. It raises where that is not certain."""
        if weight in self._refusals:
            raise self._refusals[weight]
        found = self._found[weight]
        if len(found) == 1:
            return next(iter(found))
        if not found and sum(size != 1 for size in weight.shape) <= 1:
            return unchanged(weight)
        raise _unknown(
            weight,
            "its uses call for different ones"
            if found
            else "no dense layer, convolution or embedding uses it",
        )

    def _walk(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.phase != "forward":
                continue
            if isinstance(node.op, Cond | Loop | Recompute):
                for value in node.op.config.fields().values():
                    if isinstance(value, Subgraph):
                        self._enter(node, value)
            else:
                self._visit(node)

    def _enter(self, node: Node, body: Subgraph) -> None:
        # A cond's first input is its flag, and a loop's first output is its position.
        for outer, inner in zip(reversed(node.inputs), reversed(body.inputs), strict=False):
            self._pass_on(outer, inner)
        self._walk(body.nodes)
        results = node.outputs[1:] if isinstance(node.op, Loop) else node.outputs
        for inner, outer in zip(body.outputs, results, strict=False):
            self._pass_on(inner, outer)

    def _pass_on(self, source: Variable, target: Variable) -> None:
        for marked in (self._data, self._weighted):
            if source in marked:
                marked.add(target)
        self._images.pass_on(source, target)
        if source in self._views and source.shape == target.shape:
            self._views[target] = dict(self._views[source])

    def _visit(self, node: Node) -> None:
        for slot, x in enumerate(node.inputs):
            for weight, form in self._views.get(x, {}).items():
                if found := self._use(node, slot, weight, form):
                    self._found[weight].add(found)
                if onward := _form_after(node, x, form, self._meets_data(node)):
                    forms = self._views.setdefault(node.outputs[0], {})
                    forms[weight] = onward if forms.get(weight, onward) == onward else "other"
        has_weights = not self._weighted.isdisjoint(node.inputs)
        self._images.follow(node, has_weights)
        if self._meets_data(node):
            self._data.update(node.outputs)
        elif has_weights:
            self._weighted.update(node.outputs)

    def _meets_data(self, node: Node) -> bool:
        return not self._data.isdisjoint(node.inputs)

    def _use(self, node: Node, slot: int, weight: Variable, form: _Form) -> Arrangement | None:
        """What one use of a weight says of its arrangement, if anything."""
        op = node.op
        if isinstance(op, Convolution) and slot == 1 and form == "same":
            return _convolution(weight, op)
        if isinstance(op, Matmul) and slot == 1 and weight.ndim == 2 and form != "other":
            return self._dense(weight, form, self._images.features.get(node.inputs[0]))
        if isinstance(op, Embedding | GatherRows) and form != "transposed":
            return unchanged(weight)
        if isinstance(op, ElementwiseOp | Concat) and self._meets_data(node):
            on_image = weight.ndim > 2 and not self._images.images.isdisjoint(node.inputs)
            return None if on_image or form == "transposed" else unchanged(weight)
        return None

    def _dense(self, weight: Variable, form: _Form, features: Features | None) -> Arrangement:
        shape = static(weight.shape)
        if form == "same" and "weight" not in weight.name.rpartition("/")[2]:
            # Not an `nn.Linear`'s, so it lies however the model's author chose.
            if shape[0] == shape[1]:
                self._refusals[weight] = _unknown(weight, "it is square and not named 'weight'")
            arrangement = unchanged(weight)
        else:
            arrangement = permuted(shape, (1, 0) if form == "same" else (0, 1))
        if features is None or self._flattened == "channels_last":
            return arrangement
        if self._flattened is None:
            self._refusals[weight] = ConfigError(
                f"{weight} reads a flattened image, so its order depends on the PyTorch model; "
                "pass flattened='channels_first' if that flattens NCHW, as most do, and "
                "flattened='channels_last' if it moves the channels last before"
            )
        elif not features.plain or arrangement.axes != (1, 0):
            self._refusals[weight] = _unknown(
                weight,
                "it reads a flattened image in a way that no reordering of its rows undoes "
                "(move the channels first in the graph, before flattening)",
            )
        else:
            split = (shape[0] // features.channels, features.channels, shape[1])
            return Arrangement(split, (2, 1, 0), shape[::-1])
        return arrangement


def _form_after(node: Node, x: Variable, form: _Form, meets_data: bool) -> _Form | None:
    """The form of a weight in a node's output, given that in its input `x`. None if it is gone."""
    op, y = node.op, node.outputs[0]
    if isinstance(op, ElementwiseOp) and y.shape == x.shape:
        return form
    if meets_data or not isinstance(op, ElementwiseOp | IndexMapOp):
        return None
    if not isinstance(op, Permute):
        return "other"
    if op.config.axes == (1, 0) and form != "other":
        return "same" if form == "transposed" else "transposed"
    return None


def _convolution(weight: Variable, op: Convolution) -> Arrangement:
    """Ours is `(*kernel, inputs, outputs)`, and PyTorch's is `(outputs, inputs, *kernel)`."""
    shape, rank = static(weight.shape), op.config.rank()
    split = (*shape[:rank], 1, math.prod(shape[rank:])) if op.depthwise else shape
    return permuted(split, (rank + 1, rank, *range(rank)))


def _unknown(weight: Variable, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot tell how PyTorch orders the axes of {weight}: {reason}; leave it out of the "
        "file, load the rest with strict=False, and assign its .value yourself"
    )
