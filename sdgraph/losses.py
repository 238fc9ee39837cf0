"""Losses, by PyTorch's names and definitions, with classes last."""

from sdgraph.base.exports import star_exports as _star_exports
from sdgraph.ops.losses import *

__all__ = _star_exports("sdgraph.ops.losses")
