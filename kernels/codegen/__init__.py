"""The WGSL generator that all templates use: indices, values, buffers and shader text."""
