"""Ops that hold subgraphs, and the derivatives that are built from them."""

from typing import TYPE_CHECKING

from sdgraph.base.exports import star_exports
from sdgraph.ops.control.branching import *
from sdgraph.ops.control.derivatives import *
from sdgraph.ops.control.looping import *
from sdgraph.ops.control.marking import *

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = star_exports(__name__)
