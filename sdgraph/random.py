"""Random arrays."""

__all__: list[str] = []
