"""Chooses a subcommand and runs it. A failure is one message on stderr, and a status of 1.

A subcommand is a module with `add_arguments(parser)` and `main(options)`, which returns a `Report`.
The first line of its docstring is its help.
"""

import argparse
import io
import json
import os
import re
import sys
from collections.abc import Sequence

import sdgraph as sd
from sdgraph.base.text_tables import printable
from sdgraph.cli import check, convert, devices, plan, profile, run, show

_SUBCOMMANDS = (devices, check, show, plan, run, profile, convert)
#: The remedies that the library's messages offer, as they are spelled here.
_REMEDIES = {
    "load(..., shapes=)": "--shape",
    "load(..., values=)": "--values",
    "device='wgpu'": "--device wgpu",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or the process's own, and return its exit status."""
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's names may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        report = options.subcommand.main(options)
        print(json.dumps(report.data, indent=2) if options.json else report.text, flush=True)
    except BrokenPipeError:  # the reader has had enough, and the flush at exit must not complain
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (sd.Error, OSError, MemoryError) as error:
        print(f"sdgraph: error: {_explain(error)}", file=sys.stderr)
        return 1
    return 0 if report.passed else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sdgraph", description="Inspect, run and convert .sdg and .onnx models on any GPU."
    )
    parser.add_argument("--version", action="version", version=f"sdgraph {sd.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _SUBCOMMANDS:
        name, summary = module.__name__.rpartition(".")[2], (module.__doc__ or "").split("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print JSON, for a script")
        subparser.set_defaults(subcommand=module)
    return parser


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    # The line of Python that made a node would be the launcher's, which tells nobody anything.
    message = re.sub(r"\n  at .*", "", str(error) or "out of memory")
    for in_python, here in _REMEDIES.items():
        message = message.replace(in_python, here)
    return "\n".join(map(printable, message.split("\n")))
