"""Time each dispatch of a run, and list the slowest first."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import sdgraph as sd
from sdgraph.base.dtypes import Array
from sdgraph.cli.device_choice import add_device_arguments, open_device
from sdgraph.cli.feeds import add_feed_arguments, read_inputs, sized_inputs
from sdgraph.cli.open_model import add_model_arguments, load_model, outputs_of
from sdgraph.cli.output import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments for the model, its inputs or their sizes, the timing and the device."""
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument(
        "--rounds", type=int, default=3, metavar="N", help="take the least of N times (default: 3)"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE.json", help="write a trace for Perfetto or Chrome"
    )
    add_device_arguments(parser, "SDGRAPH_DEVICE, or else the best adapter")


def main(options: argparse.Namespace) -> Report:
    """Profile a run. The text has the slowest first; the JSON and the trace keep plan order."""
    if options.trace and options.trace.suffix.lower() != ".json":
        raise sd.ConfigError(f"--trace must end in .json, got {options.trace}")
    graph = load_model(options)
    outputs = outputs_of(graph)
    device = open_device(options, default="wgpu")
    executor = sd.Executor(outputs, device=device)
    feeds: dict[Any, Array]
    if options.inputs:
        feeds = read_inputs(options.inputs, executor, outputs.values())
    else:
        shapes = sized_inputs(graph, outputs.values(), dict(options.size))
        executor.plan(shapes)  # refuses impossible sizes, before any array has them
        feeds = {x: _dummy_input(x, shape) for x, shape in shapes.items()}
    profile = executor.profile(feeds, rounds=options.rounds)
    if options.trace:
        profile.save_trace(options.trace)
    dispatches = [
        {
            "name": timing.dispatch.name,
            "phase": timing.dispatch.phase,
            "seconds": timing.seconds,
            "gflops": timing.gflops,
            "gigabytes_per_second": timing.gigabytes_per_second,
        }
        for timing in profile.timings
    ]
    data = {"device": device.name, "clock": profile.clock, "seconds": profile.seconds}
    slowest = sorted(profile.timings, key=lambda timing: -timing.seconds)
    text = f"{dataclasses.replace(profile, timings=slowest)}\ndevice: {device.name}"
    return Report(text, data | {"dispatches": dispatches})


def _dummy_input(x: sd.Variable, shape: tuple[int, ...]) -> Array:
    """Random floats, or ones for other dtypes: a mask of zeros would let attention skip work."""
    if x.dtype.kind == "f":
        return np.random.default_rng(0).random(shape).astype(x.dtype)
    return np.ones(shape, x.dtype)
