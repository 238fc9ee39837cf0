"""Layers: functions that create their parameters, under `name=`.

With `name=None` a layer takes the first free one of `dense`, `dense_1` and so on. A name used twice
raises, unless the later call has `reuse=True`, which shares the earlier call's parameters.
"""

from sdgraph.base.exports import star_exports as _star_exports
from sdgraph.layers.attention import *
from sdgraph.layers.convolution import *
from sdgraph.layers.linear import *
from sdgraph.layers.normalization import *
from sdgraph.layers.recurrent import *

__all__ = _star_exports(__name__)
