"""Weights without their graph, in our layout or PyTorch's."""
