"""Static, differentiable computation graphs that run on any GPU through wgpu."""

import pathlib as _pathlib
import typing as _typing

# In a checkout, `ops`, `kernels` and `serialization` lie beside this package and not inside it.
_checkout = _pathlib.Path(__file__).parent.parent
if (_checkout / "pyproject.toml").is_file() and (_checkout / "kernels").is_dir():
    __path__.append(str(_checkout))

from sdgraph import init, layers, losses, metrics, nn, random
from sdgraph.autodiff import grad
from sdgraph.base import errors as _errors
from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Dim
from sdgraph.base.errors import *
from sdgraph.base.exports import on_first_use as _on_first_use
from sdgraph.base.exports import star_exports as _star_exports
from sdgraph.base.shapes import require_at_least, require_equal
from sdgraph.graph.config import Config, register_config
from sdgraph.graph.graph import Graph
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.op import Op, register_op, registered_ops
from sdgraph.graph.substitution import substitute
from sdgraph.graph.variable import Node, Variable
from sdgraph.kernels.templates.user_shader import Shader
from sdgraph.ops import *
from sdgraph.ops.control import *

# What a graph can hold is imported above, so a file always finds its ops. The rest can wait.
if _typing.TYPE_CHECKING:
    from sdgraph import listeners, onnx, optim, schedules, testing
    from sdgraph.compiler.plan import Barrier, Dispatch, Loop, Plan
    from sdgraph.compiler.planning.verify import verify_plan
    from sdgraph.runtime.device.arrays import DeviceArray
    from sdgraph.runtime.devices import Device
    from sdgraph.runtime.executor import Executor, run
    from sdgraph.serialization import load, load_weights, save, save_weights
    from sdgraph.train import History, Trainer
else:
    __getattr__, __dir__ = _on_first_use(
        __name__,
        modules=["listeners", "onnx", "optim", "schedules", "testing"],
        members={
            "compiler.plan": ["Barrier", "Dispatch", "Loop", "Plan"],
            "compiler.planning.verify": ["verify_plan"],
            "runtime.device.arrays": ["DeviceArray"],
            "runtime.devices": ["Device"],
            "runtime.executor": ["Executor", "run"],
            "serialization": ["load", "load_weights", "save", "save_weights"],
            "train": ["History", "Trainer"],
        },
    )

__version__ = "0.1.0"

__all__ = [
    "Barrier",
    "Config",
    "Device",
    "DeviceArray",
    "DeviceInfo",
    "Dim",
    "Dispatch",
    "ElementwiseOp",
    "Executor",
    "Graph",
    "History",
    "Loop",
    "Node",
    "Op",
    "Plan",
    "Shader",
    "Trainer",
    "Variable",
    "grad",
    "init",
    "layers",
    "listeners",
    "load",
    "load_weights",
    "losses",
    "metrics",
    "nn",
    "onnx",
    "optim",
    "random",
    "register_config",
    "register_op",
    "registered_ops",
    "require_at_least",
    "require_equal",
    "run",
    "save",
    "save_weights",
    "schedules",
    "substitute",
    "testing",
    "verify_plan",
]
__all__ += _errors.__all__
__all__ += _star_exports("sdgraph.ops")
__all__ += _star_exports("sdgraph.ops.control")
