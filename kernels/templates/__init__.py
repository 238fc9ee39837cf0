"""One file for each kind of kernel. A template prints shaders for the schedule that it chose."""
