"""Ops that hold subgraphs, and the derivatives that are built from them."""

from sdgraph.base.exports import star_exports
from sdgraph.ops.control.branching import *
from sdgraph.ops.control.derivatives import *
from sdgraph.ops.control.looping import *
from sdgraph.ops.control.marking import *

__all__ = star_exports(__name__)
