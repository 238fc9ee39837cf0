"""From a program of primitives to kernels, still on symbolic sizes."""
