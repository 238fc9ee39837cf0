"""Convolution variants."""

__all__: list[str] = []
