"""Files: the `.sdg` format, weights, and ONNX."""

from sdgraph.serialization.sdg.files import load, save
from sdgraph.serialization.weights.files import load_weights, save_weights

__all__ = ["load", "load_weights", "save", "save_weights"]
