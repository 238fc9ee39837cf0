"""ONNX import and export."""

__all__: list[str] = []
