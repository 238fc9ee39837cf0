"""Opens the device that a command line chooses."""

import argparse
import os

import sdgraph as sd


def add_device_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    """Add the flags that `open_device` reads. `default` says what no `--device` means."""
    group = parser.add_argument_group("the device")
    group.add_argument(
        "--device",
        metavar="SPEC",
        help=f"auto, wgpu, wgpu:N, numpy, or part of an adapter's name (default: {default})",
    )
    group.add_argument("--schedule", choices=("gpu", "cpu"), help="the family of kernels")
    group.add_argument(
        "--portable",
        action="store_const",
        const="portable",
        dest="limits",
        help="keep to WebGPU's default limits, and use no optional feature",
    )


def open_device(
    options: argparse.Namespace, *, default: str = "auto", schedule: str | None = None
) -> sd.Device:
    """The device that the arguments choose."""
    spec = options.device or os.environ.get("SDGRAPH_DEVICE") or default
    return sd.Device(spec, schedule=schedule or options.schedule, limits=options.limits)
