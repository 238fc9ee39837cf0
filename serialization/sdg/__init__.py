"""The `.sdg` format, which holds a graph with its values."""
