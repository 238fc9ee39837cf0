"""Initialisers, for `g.parameter(..., init=)`. Fans are read as `(*window, inputs, outputs)`."""

from sdgraph.graph.initializers import *
from sdgraph.graph.initializers import __all__ as __all__
