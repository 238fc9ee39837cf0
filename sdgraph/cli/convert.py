"""Write a model in another format, or write only its weights."""

import argparse
from pathlib import Path

import sdgraph as sd
from sdgraph.cli.open_model import add_model_arguments, load_model, outputs_of
from sdgraph.cli.output import Report

_WEIGHTS = (".safetensors", ".npz")
_SUFFIXES = (".sdg", ".onnx", *_WEIGHTS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments for the model and the target file."""
    add_model_arguments(parser)
    parser.add_argument("target", type=Path, help=f"a file that ends in {', '.join(_SUFFIXES)}")
    parser.add_argument(
        "--trainable", action="store_true", help="for ONNX: make the float weights parameters"
    )


def main(options: argparse.Namespace) -> Report:
    """Write the model in the format that the target's suffix names."""
    target: Path = options.target
    if (suffix := target.suffix.lower()) not in _SUFFIXES:
        raise sd.ConfigError(f"the target must end in one of {', '.join(_SUFFIXES)}, got {target}")
    if target.exists() and target.samefile(options.model):
        raise sd.ConfigError(f"the target would replace the model, {target}; choose another file")
    graph = load_model(options, trainable=options.trainable or suffix in _WEIGHTS)
    if suffix == ".sdg":
        sd.save(graph, target)
    elif suffix == ".onnx":
        sd.onnx.save(outputs_of(graph), target)
    else:
        sd.save_weights(graph, target)
    return Report(f"wrote {target}", {"path": str(target), "bytes": target.stat().st_size})
