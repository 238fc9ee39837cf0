"""Checks for custom ops and gradients. They raise `AssertionError`, and need no test framework."""

from sdgraph.testing.gradients import check_gradients
from sdgraph.testing.operations import check_op

__all__ = ["check_gradients", "check_op"]
