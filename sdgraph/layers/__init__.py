"""Layers: functions that create their parameters, under `name=`.

With `name=None` a layer takes the first free one of `dense`, `dense_1` and so on. A name used twice
raises, unless the later call has `reuse=True`, which shares the earlier call's parameters.
"""

from sdgraph.base.public_names import publish as _publish
from sdgraph.layers import attention, convolution, linear, normalization, recurrent

__all__ = _publish(__name__, attention, convolution, linear, normalization, recurrent)
