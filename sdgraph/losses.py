"""Losses, by PyTorch's names and definitions, with classes last."""

from sdgraph.base.public_names import publish as _publish
from sdgraph.ops import losses as _losses

__all__ = _publish(__name__, _losses)
