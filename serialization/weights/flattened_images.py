"""Finds where a graph reshapes an image with channels last into a vector, or a vector into one.

A PyTorch model usually does that with channels first, so the dense layer beside the reshape has
the same shape as ours but another order. The layer cannot know this; only the graph shows it.
"""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from sdgraph.base.shapes import Shape
from sdgraph.graph.variable import Variable
from sdgraph.ops.layout.joining import Concat
from sdgraph.ops.layout.views import Permute, Reshape
from sdgraph.ops.nn.window_config import WindowConfig
from sdgraph.ops.products import Matmul
from sdgraph.serialization.weights.forward_pass import Step


class Flat(NamedTuple):
    """A last axis that holds a flattened image. It is `plain` if no more is mixed into it."""

    channels: int
    plain: bool = True


def find_images(
    steps: Sequence[Step], weights: Set[Variable]
) -> tuple[set[Variable], dict[Variable, Flat]]:
    """The variables that are images with channels last, and those that are such images flattened.

    `weights` has the variables that are computed from weights alone.
    """
    images: set[Variable] = set()
    flat: dict[Variable, Flat] = {}
    former: dict[Variable, Shape] = {}  # a group norm reshapes an image, and then restores it
    for (op, inputs, y), makes_image in _keeping_the_last_axis(steps):
        image = next((x for x in inputs if x in images), None)
        shape = next((former[x] for x in inputs if x in former), None)
        if image is not None and isinstance(op, Reshape) and y.shape[-1] != image.shape[-1]:
            former[y], channels = image.shape, image.shape[-1]
            if isinstance(channels, int) and channels > 1 and y.shape[-1] % channels == 0:
                flat[y] = Flat(channels)
        elif makes_image or (y.shape == shape if image is None else y.ndim > 2):
            images.add(y)
        elif shape is not None and not isinstance(op, Matmul):
            former[y] = shape
        if (sources := [x for x in inputs if x in flat]) and not isinstance(op, Matmul):
            first, same = flat[sources[0]], y.shape[-1] == sources[0].shape[-1]
            if same or isinstance(op, Concat):
                plain = same and weights.isdisjoint(inputs) and {*map(flat.get, sources)} == {first}
                flat[y] = first if plain else first._replace(plain=False)
    return images, flat


def unflattened_matrices(steps: Sequence[Step]) -> Iterator[Variable]:
    """The matrices whose products are reshaped to images with channels last."""
    #: The last matrix before each variable, and whether its columns were split into more axes.
    products: dict[Variable, tuple[Variable, bool]] = {}
    for (op, inputs, y), makes_image in _keeping_the_last_axis(steps):
        if isinstance(op, Matmul):
            products[y] = inputs[1], False
        elif (x := next((x for x in inputs if x in products), None)) is not None:
            matrix, split = products[x]
            if isinstance(op, Reshape) and x.shape[-1] == matrix.shape[-1]:
                split = y.ndim > x.ndim and y.shape[-1] != 1
            if not makes_image:
                products[y] = matrix, split and y.shape[-1] != matrix.shape[-1]
            elif split and x is inputs[0]:
                yield matrix


def _keeping_the_last_axis(steps: Sequence[Step]) -> Iterator[tuple[Step, bool]]:
    """Those steps, each with whether it is a convolution or a pool with channels last."""
    for step in steps:
        op, _, y = step
        if op is not None and isinstance(op.config, WindowConfig):
            if not op.config.channels_first:
                yield step, True
        elif y.ndim and not (isinstance(op, Permute) and op.config.axes[-1] != y.ndim - 1):
            yield step, False
