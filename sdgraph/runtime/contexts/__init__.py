"""Users' own shaders, and the contexts that run them among executors."""
