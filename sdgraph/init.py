"""Initialisers, for `g.parameter(..., init=)`. Fans are read as `(*window, inputs, outputs)`."""

from sdgraph.base.public_names import publish as _publish
from sdgraph.graph import initializers as _initializers

__all__ = _publish(__name__, _initializers)
