"""Neural-network functions, by PyTorch's names and definitions, with channels last."""

from sdgraph.base.exports import star_exports as _star_exports
from sdgraph.ops.nn import *

__all__ = _star_exports("sdgraph.ops.nn")
