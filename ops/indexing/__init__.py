"""Gather and scatter, and NumPy-style indexing."""
