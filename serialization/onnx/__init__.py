"""ONNX import and export. Every module below needs the `onnx` package; this one does not."""
