"""One exporter for each op, in files by family. Importing them fills the table.

An op that has no exporter here is exported through its expansion, if it has one.
"""

from sdgraph.serialization.onnx.exporters import (  # noqa: F401
    bits,
    control,
    conv_pool,
    elementwise,
    layers,
    layout,
    reductions,
)
