"""How the larger templates share their work out on each family of device."""
