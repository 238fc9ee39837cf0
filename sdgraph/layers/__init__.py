"""Layers: functions that create their parameters."""

__all__: list[str] = []
