"""Kernel descriptions and the templates that print them as WGSL. Knows no graph and no wgpu."""
