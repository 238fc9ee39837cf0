"""Each layer imports only from those before it, and only the runtime knows wgpu."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["base", "kernels", "graph", "autodiff", "ops", "compiler", "runtime", "serialization"]
ORACLES = {"torch", "tinygrad", "onnxruntime", "scipy", "sklearn"}
SOURCES = [
    path.relative_to(ROOT)
    for folder in ("sdgraph", "kernels", "ops", "serialization")
    for path in sorted((ROOT / folder).rglob("*.py"))
]


def level(module):
    """Whatever is not a named layer is built on all of them."""
    name = [*module.split("."), ""][1]
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def imports(source):
    for node in ast.walk(ast.parse((ROOT / source).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "relative imports would hide the layer"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_imports(source):
    parts = source.with_suffix("").parts
    own = level(".".join(parts if parts[0] == "sdgraph" else ("sdgraph", *parts)))
    for module in imports(source):
        package = module.split(".")[0]
        assert package not in {"ops", "kernels", "serialization", "tests", *ORACLES}
        assert package != "wgpu" or own == LAYERS.index("runtime")
        assert package != "sdgraph" or level(module) <= own, f"{module} is in a later layer"


def after_importing(code):
    command = [sys.executable, "-c", f"import sys, sdgraph as sd; {code}"]
    return set(subprocess.check_output(command, cwd=ROOT, text=True).split())


def test_importing_loads_only_what_declares_graphs():
    loaded = after_importing("print(*sys.modules)")
    assert "sdgraph.ops" in loaded
    assert not loaded & {"sdgraph.compiler", "sdgraph.runtime", "sdgraph.train", "numpy.random"}


def test_no_public_name_opens_a_device_or_loads_an_extra():
    loaded = after_importing("from sdgraph import *; print(*sys.modules)")
    assert "sdgraph.train" in loaded
    assert not loaded & {"wgpu", "onnx", "matplotlib", "mpi4py", "tensorboardX", *ORACLES}


def test_names_that_load_late_are_listed_and_register_no_op():
    assert after_importing("print(*set(sd.__all__) - set(dir(sd)))") == set()
    listing = "print(*sd.registered_ops())"
    assert after_importing(listing) == after_importing(f"from sdgraph import *; {listing}")
