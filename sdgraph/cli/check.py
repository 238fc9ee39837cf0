"""Test every family of kernels against NumPy on an adapter, and print a report for a bug ticket."""

import argparse
import importlib.metadata
import platform
import sys
from typing import Any

import numpy as np

import sdgraph as sd
from sdgraph.base.dtypes import Array
from sdgraph.base.text_tables import table
from sdgraph.cli.check_cases import FAMILIES, Inputs
from sdgraph.cli.device_choice import add_device_arguments, open_device
from sdgraph.cli.devices import device_record, device_text
from sdgraph.cli.output import Report

#: The greatest error that passes, by dtype. Integers must be exact.
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the kernel families and the device."""
    parser.add_argument(
        "--family",
        action="append",
        choices=FAMILIES,
        metavar="NAME",
        help=f"test only this one of {', '.join(FAMILIES)}; may be repeated",
    )
    add_device_arguments(parser, "SDGRAPH_DEVICE, or else the best adapter")


def main(options: argparse.Namespace) -> Report:
    """Run the tests. Each is named on stderr first, since a driver's fault may end the process."""
    if (device := open_device(options, default="wgpu")).is_numpy:
        raise sd.DeviceError("the check needs an adapter, not NumPy; see `sdgraph devices`")
    results = []
    for family in dict.fromkeys(options.family or FAMILIES):
        for schedule in [options.schedule] if options.schedule else ["gpu", "cpu"]:
            print(f"testing {family}, {schedule} schedule", file=sys.stderr, flush=True)
            outcome = _test(family, open_device(options, default="wgpu", schedule=schedule))
            results.append({"family": family, "schedule": schedule, **outcome})
    passed = not any(result["failures"] for result in results)
    data = {
        "passed": passed,
        "versions": _versions(),
        "device": device_record(device),
        "results": results,
    }
    return Report(_text(data), data, passed)


def _test(family: str, device: sd.Device) -> dict[str, Any]:
    inputs = Inputs()
    cases = {name: (variable, expected) for name, variable, expected in FAMILIES[family](inputs)}
    try:
        found = sd.run({name: case[0] for name, case in cases.items()}, inputs.feeds, device=device)
    except sd.Error as error:
        return {"cases": len(cases), "worst_error": None, "failures": [str(error)]}
    worst, failures = 0.0, []
    for name, (_, expected) in cases.items():
        actual, wanted = found[name], np.asarray(expected)
        assert actual.shape == wanted.shape, name
        errors = _errors(actual, wanted)
        worst = max(worst, float(errors.max()))
        if wrong := np.count_nonzero(errors > _TOLERANCES.get(actual.dtype.name, 0)):
            at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
            failures.append(
                f"{name}: {wrong} of {errors.size} values are wrong; "
                f"at {at} it gives {actual[at]}, and NumPy {wanted[at]}"
            )
    return {"cases": len(cases), "worst_error": worst, "failures": failures}


def _errors(actual: Array, wanted: Array) -> Array:
    """The errors: absolute below 1, relative above. A wrong integer, NaN or infinity is 1."""
    if actual.dtype.kind != "f":
        return np.asarray(actual != wanted, float)
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual.astype(float) - wanted) / np.maximum(np.abs(wanted), 1)
    equal = (actual == wanted) | (np.isnan(actual) & np.isnan(wanted))
    return np.where(equal, 0, np.where(np.isfinite(errors), errors, 1))


def _versions() -> dict[str, str]:
    return {
        "sdgraph": sd.__version__,
        "wgpu": importlib.metadata.version("wgpu"),
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
    }


def _text(data: dict[str, Any]) -> str:
    results = data["results"]
    rows = [
        (
            x["family"],
            x["schedule"],
            x["cases"],
            "" if x["worst_error"] is None else f"{x['worst_error']:.1e}",
            "FAILED" if x["failures"] else "ok",
        )
        for x in results
    ]
    failures = [f"{x['family']}, {x['schedule']}: {why}" for x in results for why in x["failures"]]
    failed = sum(bool(x["failures"]) for x in results)
    verdict = f"{failed} of {len(results)} FAILED" if failed else f"all {len(results)} passed"
    paragraphs = [
        ", ".join(f"{name} {version}" for name, version in data["versions"].items()),
        device_text(data["device"]),
        table(("family", "schedule", "cases", "worst error", "result"), rows),
        "\n".join([*failures, verdict]),
    ]
    return "\n\n".join(paragraphs)
