"""Checks for custom ops and gradients. They raise `AssertionError`, and need no test framework."""

from sdgraph.testing.gradient_checks import check_gradients
from sdgraph.testing.op_checks import check_op

__all__ = ["check_gradients", "check_op"]
