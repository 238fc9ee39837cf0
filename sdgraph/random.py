"""Random arrays, from a counter-based generator. Every device draws the same bits."""

from sdgraph.ops.random import *
from sdgraph.ops.random import __all__ as __all__
