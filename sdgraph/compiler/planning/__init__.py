"""From kernels to dispatches: schedules, buffers and barriers."""
