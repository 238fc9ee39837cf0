"""Neural-network functions, by PyTorch's names and definitions, with channels last."""

from sdgraph.base.public_names import publish as _publish
from sdgraph.ops import nn as _nn

__all__ = _publish(__name__, _nn)
