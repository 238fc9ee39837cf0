"""Listeners."""

__all__: list[str] = []
