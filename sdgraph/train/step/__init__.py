"""One training step as graph: from the loss to the updates of parameters and optimisers."""
