"""List a model's inputs, outputs and variables, or draw it."""

import argparse
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import sdgraph as sd
from sdgraph.base.tables import printable
from sdgraph.cli.models import add_model_arguments, load_model, outputs_of
from sdgraph.cli.report import Report, type_lines, type_record
from sdgraph.serialization.paths import replacing

_PICTURES = (".svg", ".png", ".pdf", ".dot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The model, and where to draw it."""
    add_model_arguments(parser)
    parser.add_argument(
        "--picture", type=Path, metavar="FILE", help=f"draw it, as one of {', '.join(_PICTURES)}"
    )


def main(options: argparse.Namespace) -> Report:
    """The inputs and outputs come last, where they stay on the screen."""
    graph = load_model(options, trainable=True)
    outputs = outputs_of(graph) if graph.nodes else {}
    data = {
        "inputs": [type_record(x.name, x) for x in graph.placeholders],
        "outputs": [type_record(name, y) for name, y in outputs.items()],
        "parameters": [type_record(x.name, x) for x in graph.parameters],
    }
    ops = dict(Counter(node.op.name for node in graph.nodes).most_common())
    if options.picture:
        _draw(graph, options.picture)
    lines = [
        printable(f"wrote {options.picture}") if options.picture else graph.summary(),
        *type_lines("input ", data["inputs"]),
        *type_lines("output", data["outputs"]),
    ]
    return Report("\n".join(lines), {**data, "ops": ops})


def _draw(graph: sd.Graph, path: Path) -> None:
    suffix, picture = path.suffix.lower(), graph.to_dot().encode()
    if suffix not in _PICTURES:
        raise sd.ConfigError(f"a picture must end in one of {', '.join(_PICTURES)}, got {path}")
    if suffix != ".dot":
        if not (program := shutil.which("dot")):
            raise sd.UnsupportedError(
                f"a {suffix} picture needs Graphviz's dot program; install it, or ask for .dot"
            )
        drawn = subprocess.run([program, f"-T{suffix[1:]}"], input=picture, capture_output=True)
        if drawn.returncode:
            reason = drawn.stderr.decode(errors="replace").strip()
            raise sd.UnsupportedError(f"Graphviz could not draw the model: {reason}")
        picture = drawn.stdout
    with replacing(path) as temporary:
        temporary.write_bytes(picture)
