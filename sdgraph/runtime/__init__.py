"""Devices and executors. Only this package imports wgpu, and only when a device is opened."""
