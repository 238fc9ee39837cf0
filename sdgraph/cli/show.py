"""List a model's inputs, outputs and variables, or draw it."""

import argparse
from collections import Counter

from sdgraph.base.text_tables import printable
from sdgraph.cli.draw import add_picture_argument, draw
from sdgraph.cli.open_model import add_model_arguments, load_model, outputs_of
from sdgraph.cli.output import Report, type_lines, type_record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments for the model and its picture."""
    add_model_arguments(parser)
    add_picture_argument(parser)


def main(options: argparse.Namespace) -> Report:
    """Describe the model. Its inputs and outputs come last, where they stay on the screen."""
    graph = load_model(options, trainable=True)
    outputs = outputs_of(graph) if graph.nodes else {}
    data = {
        "inputs": [type_record(x.name, x) for x in graph.placeholders],
        "outputs": [type_record(name, y) for name, y in outputs.items()],
        "parameters": [type_record(x.name, x) for x in graph.parameters],
    }
    ops = dict(Counter(node.op.name for node in graph.nodes).most_common())
    if options.picture:
        draw(graph, options.picture)
    lines = [
        printable(f"wrote {options.picture}") if options.picture else graph.summary(),
        *type_lines("input ", data["inputs"]),
        *type_lines("output", data["outputs"]),
    ]
    return Report("\n".join(lines), {**data, "ops": ops})
