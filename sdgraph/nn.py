"""Neural-network functions, by PyTorch's names and definitions, with channels last."""

from sdgraph.base.exports import star_exports
from sdgraph.ops.nn import *

__all__ = star_exports("sdgraph.ops.nn")
