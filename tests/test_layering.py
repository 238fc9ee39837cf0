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


def test_importing_opens_no_device_and_loads_no_extra():
    code = "import sys, sdgraph; print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    loaded = set(printed.stdout.split())
    assert "sdgraph.ops" in loaded
    assert not loaded & {"wgpu", "onnx", "matplotlib", "mpi4py", "tensorboardX", *ORACLES}
