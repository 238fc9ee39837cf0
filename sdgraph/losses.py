"""Losses, by PyTorch's names and definitions, with classes last."""

from sdgraph.base.exports import star_exports
from sdgraph.ops.losses import *

__all__ = star_exports("sdgraph.ops.losses")
