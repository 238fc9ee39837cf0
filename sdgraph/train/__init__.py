"""Training loops, built on the public interface."""

__all__: list[str] = []
