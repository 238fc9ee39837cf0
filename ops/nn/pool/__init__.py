"""Pooling, as a reduction over a view of sliding windows."""
