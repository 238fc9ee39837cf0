"""Multi head."""

__all__: list[str] = []
