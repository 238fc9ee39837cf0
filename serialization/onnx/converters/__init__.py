"""One converter for each op, in files by family. Importing them fills the table.

An op that has no converter here is imported through the standard's function body, if it has one.
"""

from sdgraph.serialization.onnx.converters import (  # noqa: F401
    attention,
    control,
    conv_pool,
    creation,
    elementwise,
    fourier,
    indexing,
    layout,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    resampling,
    sequences,
)
