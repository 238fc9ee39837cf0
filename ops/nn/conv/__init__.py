"""Convolution, as a matrix product over a view of sliding windows."""
