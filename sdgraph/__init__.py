"""Static, differentiable computation graphs that run on any GPU through wgpu."""

import pathlib as _pathlib

# In a checkout, `ops`, `kernels` and `serialization` lie beside this package and not inside it.
_checkout = _pathlib.Path(__file__).parent.parent
if (_checkout / "pyproject.toml").is_file() and (_checkout / "kernels").is_dir():
    __path__.append(str(_checkout))

from sdgraph import (
    init,
    layers,
    listeners,
    losses,
    metrics,
    nn,
    onnx,
    optim,
    random,
    schedules,
    testing,
)
from sdgraph import serialization as _serialization
from sdgraph import train as _train
from sdgraph.autodiff import grad
from sdgraph.base import errors as _errors
from sdgraph.base.device_info import DeviceInfo
from sdgraph.base.dims import Dim
from sdgraph.base.errors import *
from sdgraph.base.exports import star_exports as _star_exports
from sdgraph.base.shapes import require_at_least, require_equal
from sdgraph.compiler.plan import Barrier, Dispatch, Loop, Plan
from sdgraph.compiler.verify import verify_plan
from sdgraph.graph.config import Config, register_config
from sdgraph.graph.graph import Graph
from sdgraph.graph.kinds import ElementwiseOp
from sdgraph.graph.op import Op, register_op, registered_ops
from sdgraph.graph.substitution import substitute
from sdgraph.graph.variable import Node, Variable
from sdgraph.kernels.custom import Shader
from sdgraph.ops import *
from sdgraph.ops.control import *
from sdgraph.runtime.arrays import DeviceArray
from sdgraph.runtime.device import Device
from sdgraph.runtime.executor import Executor, run
from sdgraph.serialization import *
from sdgraph.train import *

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
    "Loop",
    "Node",
    "Op",
    "Plan",
    "Shader",
    "Variable",
    "grad",
    "init",
    "layers",
    "listeners",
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
    "schedules",
    "substitute",
    "testing",
    "verify_plan",
]
__all__ += _errors.__all__
__all__ += _serialization.__all__
__all__ += _train.__all__
__all__ += _star_exports("sdgraph.ops")
__all__ += _star_exports("sdgraph.ops.control")
