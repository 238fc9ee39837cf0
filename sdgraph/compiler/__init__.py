"""The passes from a graph to a plan. They need a `DeviceInfo`, and no device."""
