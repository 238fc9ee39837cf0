"""Finds where a graph turns an image with channels last into a vector, or a vector into one.

A PyTorch model usually does the same with channels first, so its dense layer on that vector has the
same shape as ours and another order. Nothing but the graph can show that.
"""

from typing import NamedTuple

from sdgraph.base.shapes import Shape
from sdgraph.graph.variable import Node, Variable
from sdgraph.ops.layout.joining import Concat
from sdgraph.ops.layout.views import Permute, Reshape
from sdgraph.ops.nn.window_config import WindowConfig
from sdgraph.ops.products import Matmul


class Features(NamedTuple):
    """A last axis that holds a flattened image."""

    channels: int
    #: Whether it is only that image, and has met no weight since.
    plain: bool = True


class _Product(NamedTuple):
    """The last matrix product before a variable, and whether its columns have been split since."""

    matrix: Variable
    split: bool = False


class Images:
    """Follows nodes in order.

    Attributes:
        images: the variables that are images with channels last.
        features: those that are such images, flattened.
        unflattened: the matrices whose products become such images.
    """

    def __init__(self) -> None:
        self.images: set[Variable] = set()
        self.features: dict[Variable, Features] = {}
        self.unflattened: set[Variable] = set()
        # A group norm reshapes an image and then restores it, so its shape is remembered meanwhile.
        self._shapes: dict[Variable, Shape] = {}
        self._products: dict[Variable, _Product] = {}

    def pass_on(self, source: Variable, target: Variable) -> None:
        """Note that `target` stands for `source`, across the border of a subgraph."""
        if source in self.images:
            self.images.add(target)
        if source in self.features:
            self.features[target] = self.features[source]
        if source in self._products:
            self._products[target] = self._products[source]

    def follow(self, node: Node, has_weights: bool) -> None:
        """Take in one node. `has_weights` says whether an input comes from weights alone."""
        y = node.outputs[0]
        if isinstance(node.op.config, WindowConfig):
            if not node.op.config.channels_first:
                self.images.add(y)
                product = self._products.get(node.inputs[0])
                if product is not None and product.split:
                    self.unflattened.add(product.matrix)
        elif y.ndim and not _moves_last_axis(node):
            self._follow_image(node, y)
            self._follow_features(node, y, has_weights)
            self._follow_product(node, y)

    def _follow_image(self, node: Node, y: Variable) -> None:
        image = next((x for x in node.inputs if x in self.images), None)
        earlier = next((self._shapes[x] for x in node.inputs if x in self._shapes), None)
        if image is None:
            if y.shape == earlier:
                self.images.add(y)
            elif earlier is not None and not isinstance(node.op, Matmul):
                self._shapes[y] = earlier
        elif isinstance(node.op, Reshape) and y.shape[-1] != image.shape[-1]:
            self._shapes[y], channels = image.shape, image.shape[-1]
            if isinstance(channels, int) and channels > 1 and y.shape[-1] % channels == 0:
                self.features[y] = Features(channels)
        elif y.ndim > 2:
            self.images.add(y)

    def _follow_features(self, node: Node, y: Variable, has_weights: bool) -> None:
        flat = [x for x in node.inputs if x in self.features]
        if not flat or isinstance(node.op, Matmul):
            return
        first, same = self.features[flat[0]], y.shape[-1] == flat[0].shape[-1]
        if same or isinstance(node.op, Concat):
            plain = same and not has_weights and all(self.features[x] == first for x in flat)
            self.features[y] = first if plain else first._replace(plain=False)

    def _follow_product(self, node: Node, y: Variable) -> None:
        x = next((x for x in node.inputs if x in self._products), None)
        if isinstance(node.op, Matmul):
            self._products[y] = _Product(node.inputs[1])
        elif x is not None:
            matrix, split = self._products[x]
            if isinstance(node.op, Reshape) and x.shape[-1] == matrix.shape[-1]:
                split = y.ndim > x.ndim and y.shape[-1] not in (1, x.shape[-1])
            self._products[y] = _Product(matrix, split and y.shape[-1] != matrix.shape[-1])


def _moves_last_axis(node: Node) -> bool:
    return isinstance(node.op, Permute) and node.op.config.axes[-1] != node.outputs[0].ndim - 1
