"""Schedules: how each large template divides its work among invocations, on a GPU or a CPU."""
