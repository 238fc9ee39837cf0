"""Print the dispatches, barriers and memory of a run. It needs no adapter."""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import Any

import sdgraph as sd
from sdgraph.cli.device_choice import add_device_arguments, open_device
from sdgraph.cli.draw import add_picture_argument, draw
from sdgraph.cli.feeds import add_feed_arguments, read_shapes, sized_inputs
from sdgraph.cli.open_model import add_model_arguments, load_model, outputs_of
from sdgraph.cli.output import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments for the model, its sizes, the device, and the files to write."""
    add_model_arguments(parser)
    add_feed_arguments(parser)
    parser.add_argument(
        "--wgsl", type=Path, metavar="FOLDER", help="write the shaders to a new or empty folder"
    )
    add_picture_argument(parser)
    add_device_arguments(parser, "none, which plans for WebGPU's default limits")


def main(options: argparse.Namespace) -> Report:
    """Plan a run. No adapter is opened unless `--device` is given."""
    if options.wgsl and options.wgsl.exists() and any(options.wgsl.iterdir()):
        raise sd.ConfigError(f"--wgsl needs a new or empty folder, but {options.wgsl} has files")
    graph = load_model(options)
    outputs = outputs_of(graph)
    feeds = (
        read_shapes(options.inputs)
        if options.inputs
        else sized_inputs(graph, outputs.values(), dict(options.size))
    )
    defaults = sd.DeviceInfo(schedule=options.schedule or "gpu")
    target = open_device(options).info if options.device else defaults
    plan = sd.Executor(outputs).plan(feeds, target=target)
    if options.picture:
        draw(plan, options.picture)
    files = _write_shaders(plan, options.wgsl) if options.wgsl else {}
    data = {
        "target": dataclasses.asdict(target),
        "steps": [_step_record(step, files) for step in plan.steps],
        "memory": dataclasses.asdict(plan.memory) | {"total": plan.memory.total},
    }
    text = f"{plan}\ntarget: {target.name}; {target.schedule} schedule"
    return Report(text + (f"\nwrote {len(files)} shaders to {options.wgsl}" if files else ""), data)


def _write_shaders(plan: sd.Plan, folder: Path) -> dict[sd.Dispatch, str]:
    """Write a file for each dispatch, and return the names, which sort in the plan's order."""
    folder.mkdir(parents=True, exist_ok=True)
    dispatches, files = plan.dispatches, {}
    digits = len(str(len(dispatches)))
    for number, dispatch in enumerate(dispatches):
        ops = "_".join(re.findall("[a-zA-Z0-9]+", dispatch.name))[:60]
        files[dispatch] = f"{number:0{digits}}_{ops}.wgsl"
        (folder / files[dispatch]).write_text(dispatch.wgsl, encoding="utf-8")
    return files


def _step_record(
    step: sd.Dispatch | sd.Barrier | sd.Loop, files: dict[sd.Dispatch, str]
) -> dict[str, Any]:
    if isinstance(step, sd.Barrier):
        buffers = [buffer.name for buffer in step.buffers]
        return {"kind": "barrier", "buffers": buffers, "hazards": step.hazards}
    common = {"name": step.name, "phase": step.phase}
    if isinstance(step, sd.Loop):
        steps = [_step_record(inner, files) for inner in step.steps]
        return {"kind": "loop", **common, "count": step.count, "steps": steps}
    return {
        "kind": "dispatch",
        **common,
        "reads": [buffer.name for buffer in step.reads],
        "writes": [buffer.name for buffer in step.writes],
        "workgroups": step.workgroups,
        "workgroup_size": step.workgroup_size,
        "uniforms": step.uniforms,
        "wgsl_file": files.get(step),
    }
