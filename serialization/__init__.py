"""Files: the `.sdg` format, weights, and ONNX."""

from sdgraph.serialization.sdg import load, save

__all__ = ["load", "save"]
