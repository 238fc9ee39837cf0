"""Runs a compiled program, as plans on a wgpu device or with NumPy."""
