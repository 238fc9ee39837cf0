"""An open wgpu device: its memory, its arrays and its queue. Knows no graph and no plan."""
