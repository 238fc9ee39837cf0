"""List the adapters and their limits, best first."""

import argparse
import dataclasses
from typing import Any

import sdgraph as sd
from sdgraph.base.text_tables import format_bytes
from sdgraph.cli.output import Report

_DRIVERS = """\
No GPU was found. If this machine has one, it needs a driver:
  Linux, NVIDIA       NVIDIA's driver with its Vulkan library, and libvulkan1. In a container,
                      NVIDIA_DRIVER_CAPABILITIES must include "graphics"
  Linux, AMD, Intel   mesa-vulkan-drivers and libvulkan1, which also give a software adapter
  Windows             the maker's driver, for Direct3D 12 or Vulkan
  macOS               none: Metal is part of the system"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This subcommand takes no arguments."""


def main(options: argparse.Namespace) -> Report:
    """List the adapters. One that cannot be opened is listed with its error."""
    records = []
    for number, name in enumerate(sd.Device.available()):
        spec = f"wgpu:{number}"
        try:
            records.append({"spec": spec} | device_record(sd.Device(spec)))
        except sd.DeviceError as error:
            records.append({"spec": spec, "name": name, "error": str(error)})
    paragraphs = [device_text(record) for record in records]
    if all(record.get("type", "CPU") == "CPU" for record in records):
        paragraphs.append(_DRIVERS)
    return Report("\n\n".join(paragraphs), records)


def device_record(device: sd.Device) -> dict[str, Any]:
    """An adapter's name, limits and features, as JSON data."""
    raw = device.gpu.raw
    record = dataclasses.asdict(device.info)
    del record["workgroup_size"]  # the user's choice, and no fact about the adapter
    return record | {
        "max_buffer_bytes": raw.limits["max-buffer-size"],
        "memory_budget_bytes": device.memory_budget,
        "type": raw.adapter.info["adapter_type"],
        "features": sorted(raw.features),
    }


def device_text(record: dict[str, Any]) -> str:
    """A `device_record` as its name, and then a line for each fact."""
    lines = [record["name"]]
    for key, value in record.items():
        if key.endswith("_bytes"):
            value = format_bytes(value)
        elif isinstance(value, list):
            value = ", ".join(value) or "none"
        if key != "name":
            lines.append(f"  {key:<21}{value}")
    return "\n".join(lines)
