"""The array functions, one file for each family. A file's `__all__` is what it adds to `sd`."""

from typing import TYPE_CHECKING

from sdgraph.base.exports import star_exports
from sdgraph.ops import indexing  # noqa: F401  (gives variables `[]` and `.at`)
from sdgraph.ops.aliases import *
from sdgraph.ops.arithmetic import *
from sdgraph.ops.bitwise import *
from sdgraph.ops.casting import *
from sdgraph.ops.comparison import *
from sdgraph.ops.contractions import *
from sdgraph.ops.creation import *
from sdgraph.ops.cumulative import *
from sdgraph.ops.data_types import *
from sdgraph.ops.exponential import *
from sdgraph.ops.exponential_sums import *
from sdgraph.ops.floats import *
from sdgraph.ops.joining import *
from sdgraph.ops.lookups import *
from sdgraph.ops.manipulation import *
from sdgraph.ops.padding import *
from sdgraph.ops.powers import *
from sdgraph.ops.products import *
from sdgraph.ops.ranges import *
from sdgraph.ops.reductions import *
from sdgraph.ops.rounding import *
from sdgraph.ops.sorting import *
from sdgraph.ops.special import *
from sdgraph.ops.statistics import *
from sdgraph.ops.trigonometry import *
from sdgraph.ops.unsupported import *
from sdgraph.ops.views import *

if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = star_exports(__name__)
