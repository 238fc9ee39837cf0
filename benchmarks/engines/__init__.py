"""One module for each engine, with a function for each kind of workload that it can run.

A function takes the weights and the inputs, and returns an `Engine`. Changes of layout are made
there, outside the time. Every call sends the inputs to the device and fetches the results.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Engine(NamedTuple):
    """`call` is what is timed. `to_common` puts its results in the workloads' layout."""

    call: Callable[[], list[Any]]
    to_common: Callable[[list[Any]], list[Any]] = list
    #: For sdgraph: the number of dispatches, and the seconds that the device spends in them.
    inspect: Callable[[], tuple[int, float]] | None = None


def channels_first(image: Any) -> Any:
    """An NHWC array as NCHW."""
    return image.transpose(0, 3, 1, 2).copy()


def channels_last(image: Any) -> Any:
    """An NCHW array as NHWC."""
    return image.transpose(0, 2, 3, 1)


def filters_first(weight: Any) -> Any:
    """Convolution weights as `(outputs, inputs, h, w)`. Other weights stay as they are."""
    if weight.ndim == 3:
        weight = weight[:, :, None]
    return weight.transpose(3, 2, 0, 1).copy() if weight.ndim == 4 else weight


def depthwise_gradients(results: list[Any]) -> list[Any]:
    """The gradients of an NCHW depthwise convolution, in the workloads' layout."""
    return [channels_last(results[0]), results[1][:, 0].transpose(1, 2, 0)]
