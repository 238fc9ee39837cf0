"""NumPy's names for functions that the standard calls something else. They are the same objects."""

from sdgraph.ops.elementwise.arithmetic import abs as absolute
from sdgraph.ops.elementwise.arithmetic import divide as true_divide
from sdgraph.ops.elementwise.bitwise import bitwise_invert as invert
from sdgraph.ops.elementwise.bitwise import bitwise_left_shift as left_shift
from sdgraph.ops.elementwise.bitwise import bitwise_right_shift as right_shift
from sdgraph.ops.elementwise.powers import pow as power
from sdgraph.ops.elementwise.rounding import remainder as mod
from sdgraph.ops.elementwise.rounding import round as rint
from sdgraph.ops.elementwise.trigonometry import acos as arccos
from sdgraph.ops.elementwise.trigonometry import acosh as arccosh
from sdgraph.ops.elementwise.trigonometry import asin as arcsin
from sdgraph.ops.elementwise.trigonometry import asinh as arcsinh
from sdgraph.ops.elementwise.trigonometry import atan as arctan
from sdgraph.ops.elementwise.trigonometry import atan2 as arctan2
from sdgraph.ops.elementwise.trigonometry import atanh as arctanh
from sdgraph.ops.layout.joining import concat as concatenate
from sdgraph.ops.reductions.basic import max as amax
from sdgraph.ops.reductions.basic import min as amin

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
