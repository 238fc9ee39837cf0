"""Checks for custom ops and gradients."""

__all__: list[str] = []
