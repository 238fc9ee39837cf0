"""The ops that work on each element by itself. Each is a WGSL formula, and so fuses."""
