"""Files: the `.sdg` format, weights, and ONNX."""

__all__: list[str] = []
