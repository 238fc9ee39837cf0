"""Losses, by PyTorch's names and definitions, with classes last."""

from sdgraph.ops.losses import *
from sdgraph.ops.losses import __all__ as __all__
