"""Run a model on the arrays of an .npz file, and print its outputs or save them."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import sdgraph as sd
from sdgraph.base.dtypes import Array
from sdgraph.cli.device_choice import add_device_arguments, open_device
from sdgraph.cli.feeds import read_inputs, used_inputs
from sdgraph.cli.open_model import add_model_arguments, load_model, outputs_of
from sdgraph.cli.output import Report, type_lines, type_record
from sdgraph.serialization.npz import is_member_name, write_archive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments for the model, its inputs, the file of outputs and the device."""
    add_model_arguments(parser)
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="an array for each input")
    parser.add_argument("--save", type=Path, metavar="FILE.npz", help="write the outputs by name")
    add_device_arguments(parser, "SDGRAPH_DEVICE, or else auto")


def main(options: argparse.Namespace) -> Report:
    """Run the model. The values are printed only if they are not saved."""
    graph = load_model(options)
    outputs = outputs_of(graph)
    if options.save:
        _check_target(options.save, options.inputs, list(outputs))
    if not options.inputs and (names := [x.name for x in used_inputs(graph, outputs.values())]):
        raise sd.FeedError(f"the model needs data; give --inputs an .npz file with arrays {names}")
    device = open_device(options)
    executor = sd.Executor(outputs, device=device)
    feeds = read_inputs(options.inputs, executor, outputs.values()) if options.inputs else {}
    results = executor.run(feeds)
    records = [type_record(name, array) for name, array in results.items()]
    lines = type_lines("output", records)
    if options.save:
        write_archive(options.save, results)
        lines.append(f"wrote {options.save}")
    elif options.json:
        for record, array in zip(records, results.values(), strict=True):
            record["values"] = _as_json(array)
    else:
        lines = [f"{line}\n{array}" for line, array in zip(lines, results.values(), strict=True)]
    return Report("\n".join(lines), {"device": device.name, "outputs": records})


def _check_target(path: Path, inputs: Path | None, names: list[str]) -> None:
    if path.suffix.lower() != ".npz":
        raise sd.ConfigError(f"--save must end in .npz, got {path}")
    if inputs and path.exists() and path.samefile(inputs):
        raise sd.ConfigError(f"--save would replace the inputs, {inputs}; choose another file")
    for name in names:
        if not is_member_name(name):
            raise sd.GraphError(f"an .npz file cannot hold the output's name, {name!r:.80}")


def _as_json(array: Array) -> Any:
    """Nested lists. JSON has no NaN or infinity, so those are "nan", "inf" and "-inf"."""
    values, special = array.astype(object), ~np.isfinite(array)
    values[special] = array[special].astype(str)
    return values.tolist()
