"""How PyTorch orders the elements of each weight.

That follows from the roles of its axes, which layers and importers record. A bare parameter has
none, so it is followed through views and elementwise ops to the ops that use it. Where those
disagree or say nothing, it is refused.
"""

import math
from collections import defaultdict
from typing import Literal

from sdgraph.base.errors import ConfigError, UnsupportedError
from sdgraph.base.shapes import static
from sdgraph.graph import axis_roles
from sdgraph.graph.graph import Graph
from sdgraph.graph.kinds import ElementwiseOp, IndexMapOp
from sdgraph.graph.variable import Variable
from sdgraph.ops.indexing.gather_scatter import GatherRows
from sdgraph.ops.layout.joining import Concat
from sdgraph.ops.layout.views import Permute
from sdgraph.ops.nn.conv.convolution import Convolution
from sdgraph.ops.nn.linear import Embedding
from sdgraph.ops.products import Matmul
from sdgraph.serialization.weights.arrangement import Arrangement, permuted, unchanged
from sdgraph.serialization.weights.flattened_images import find_images, unflattened_matrices
from sdgraph.serialization.weights.forward_pass import Step, computed_from, forward_steps

Flattened = Literal["channels_first", "channels_last"]
#: How a variable is laid out, next to a weight that it is a view of.
_View = Literal["same", "transposed", "other"]


class TorchLayout:
    """The uses of a graph's weights, from which `arrangement` answers."""

    def __init__(self, graph: Graph, flattened: Flattened | None) -> None:
        steps = list(forward_steps(graph.nodes))
        weights = [x for x in graph.leaves if x.kind in ("parameter", "state") and x.ndim]
        self._data = computed_from(graph.placeholders, steps)
        self._images, flat = find_images(steps, computed_from(weights, steps) - self._data)
        self._flattened, self._flat = flattened, {} if flattened == "channels_last" else flat
        self._uses: dict[Variable, list[tuple[Step, int, _View]]] = defaultdict(list)
        views: dict[Variable, dict[Variable, _View]] = defaultdict(dict)
        views |= {x: {x: "same"} for x in weights if x.ndim > 1}
        for step in steps:
            for slot, x in enumerate(step.inputs):
                for weight, view in views[x].items():
                    self._uses[weight].append((step, slot, view))
                    if after := _view_after(step, x, view, step.output in self._data):
                        known = views[step.output].get(weight, after)
                        views[step.output][weight] = after if known == after else "other"
        matrices = () if flattened == "channels_last" else unflattened_matrices(steps)
        self._unflattened = {weight for matrix in matrices for weight in views[matrix]}

    def arrangement(self, weight: Variable) -> Arrangement:
        """How PyTorch holds `weight`. It raises where that is not certain."""
        if weight in self._unflattened:
            raise ConfigError(
                f"the result of {weight} is reshaped to an image with channels last; if the "
                "PyTorch model does the same, pass flattened='channels_last', and otherwise "
                "reshape to channels first in the graph, as it does, and then move them last"
            )
        found = {x for use in self._uses[weight] if (x := self._for_use(weight, *use))}
        if len(found) > 1:
            raise _unknown(weight, "its uses call for different ones")
        if not found and not weight._axis_roles and sum(size != 1 for size in weight.shape) > 1:
            raise _unknown(weight, "no dense layer, convolution or embedding uses it")
        return found.pop() if found else _for_roles(weight, weight._axis_roles or ())

    def _for_use(self, weight: Variable, step: Step, slot: int, view: _View) -> Arrangement | None:
        """What one use of a weight says of its arrangement, if anything."""
        op, roles = step.op, weight._axis_roles
        if isinstance(op, Matmul) and slot == 1 and weight.ndim == 2 and view != "other":
            if not roles and view == "same":
                roles = _roles_of_bare_matrix(weight)
            return self._after_flattening(weight, _for_roles(weight, roles or ()), step, view)
        if roles:
            return None
        if isinstance(op, Convolution) and slot == 1 and view == "same":
            roles = axis_roles.convolution(op.config.rank(), depthwise=op.depthwise)
            return _for_roles(weight, roles[: weight.ndim])
        mixes = isinstance(op, ElementwiseOp | Concat) and step.output in self._data
        on_image = weight.ndim > 2 and not self._images.isdisjoint(step.inputs)
        as_it_lies = isinstance(op, Embedding | GatherRows) or (mixes and not on_image)
        return unchanged(weight) if as_it_lies and view != "transposed" else None

    def _after_flattening(
        self, weight: Variable, usual: Arrangement, product: Step, view: _View
    ) -> Arrangement:
        """A matrix's `usual` arrangement, with its rows reordered if it reads a flattened image."""
        if (image := self._flat.get(product.inputs[0])) is None:
            return usual
        if self._flattened is None:
            raise ConfigError(
                f"{weight} reads a flattened image, so its order depends on the PyTorch model; "
                "pass flattened='channels_first' if that flattens NCHW, as most do, and "
                "flattened='channels_last' if it moves the channels last before"
            )
        if not image.plain or view != "same" or usual.axes != (1, 0):
            raise _unknown(
                weight,
                "it reads a flattened image in a way that no reordering of its rows undoes "
                "(move the channels first in the graph, before flattening)",
            )
        rows, columns = usual.split
        return Arrangement(
            (rows // image.channels, image.channels, columns), (2, 1, 0), (columns, rows)
        )


def _for_roles(weight: Variable, roles: axis_roles.Roles) -> Arrangement:
    """The weight with its axes in PyTorch's order of their roles. With none, as it is."""
    if not roles:
        return unchanged(weight)
    shape = static(weight.shape)
    order = sorted(range(weight.ndim), key=lambda axis: axis_roles.ROLES.index(roles[axis]))
    if "channel" not in roles:
        return permuted(shape, tuple(order))
    # To PyTorch, a depthwise convolution is a grouped one with one input in each group.
    rank = roles.count("kernel")
    split = (*shape[:rank], 1, math.prod(shape[rank:]))
    return permuted(split, (rank + 1, rank, *range(rank)))


def _roles_of_bare_matrix(matrix: Variable) -> axis_roles.Roles:
    """For `x @ matrix`, which PyTorch may hold in an `nn.Linear`, transposed, or as it is.

    No use tells which. The manual's rule is that calling it `weight` declares the first.
    """
    if "weight" in matrix.name.rpartition("/")[2]:
        return axis_roles.DENSE
    if matrix.shape[0] == matrix.shape[1]:
        raise _unknown(matrix, "it is square, no layer made it, and it is not named 'weight'")
    return ()


def _view_after(step: Step, x: Variable, view: _View, meets_data: bool) -> _View | None:
    """How a step's output views a weight, given how its input `x` does. None if it does not."""
    op = step.op
    if isinstance(op, ElementwiseOp | None) and step.output.shape == x.shape:
        return view
    if meets_data or not isinstance(op, ElementwiseOp | IndexMapOp):
        return None
    if not isinstance(op, Permute):
        return "other"
    if op.config.axes == (1, 0) and view != "other":
        return "same" if view == "transposed" else "transposed"
    return None


def _unknown(weight: Variable, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"cannot tell how PyTorch orders the axes of {weight}: {reason}; leave it out with only=, "
        "and assign its .value yourself"
    )
