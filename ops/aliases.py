"""NumPy's names for functions that the standard calls something else. They are the same objects."""

from sdgraph.ops.arithmetic import abs as absolute
from sdgraph.ops.arithmetic import divide as true_divide
from sdgraph.ops.bitwise import bitwise_invert as invert
from sdgraph.ops.bitwise import bitwise_left_shift as left_shift
from sdgraph.ops.bitwise import bitwise_right_shift as right_shift
from sdgraph.ops.joining import concat as concatenate
from sdgraph.ops.powers import pow as power
from sdgraph.ops.reductions import max as amax
from sdgraph.ops.reductions import min as amin
from sdgraph.ops.rounding import remainder as mod
from sdgraph.ops.rounding import round as rint
from sdgraph.ops.trigonometry import acos as arccos
from sdgraph.ops.trigonometry import acosh as arccosh
from sdgraph.ops.trigonometry import asin as arcsin
from sdgraph.ops.trigonometry import asinh as arcsinh
from sdgraph.ops.trigonometry import atan as arctan
from sdgraph.ops.trigonometry import atan2 as arctan2
from sdgraph.ops.trigonometry import atanh as arctanh

__all__ = [
    "absolute",
    "amax",
    "amin",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "concatenate",
    "invert",
    "left_shift",
    "mod",
    "power",
    "right_shift",
    "rint",
    "true_divide",
]
