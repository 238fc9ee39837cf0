"""tinygrad on its WebGPU back end, with each step under `TinyJit`."""

import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.engines import Engine
from benchmarks.engines.eager import Eager, Model
from benchmarks.workloads import Arrays

_dawn = Path(importlib.util.find_spec("pydawn").submodule_search_locations[0])
os.environ["DEV"] = "WEBGPU"
_suffix = {"darwin": "dylib", "win32": "dll"}.get(sys.platform, "so")
_libraries = sorted(
    (_dawn / "lib").glob(f"*.{_suffix}"), key=lambda f: platform.machine() in f.name
)
os.environ.setdefault("WEBGPU_PATH", str(_libraries[-1]))

from tinygrad import Context, Tensor, TinyJit  # noqa: E402 (it reads the variables on import)
from tinygrad.nn.onnx import OnnxRunner  # noqa: E402
from tinygrad.nn.optim import Adam  # noqa: E402


def _on_device(arrays: Arrays) -> Arrays:
    return {name: Tensor(array).realize() for name, array in arrays.items()}


def _jitted(step: Callable[..., list[Tensor]], inputs: Arrays) -> Engine:
    compiled = TinyJit(step)
    return Engine(lambda: [result.numpy() for result in compiled(**_on_device(inputs))])


class Tinygrad(Eager):
    conv2d = staticmethod(Tensor.conv2d)
    max_pool2d = staticmethod(Tensor.max_pool2d)
    norm = staticmethod(lambda x, w, b: x.layernorm() * w + b)
    gelu = staticmethod(Tensor.gelu)
    embed = staticmethod(lambda tokens, table: table[tokens])
    attend = staticmethod(Tensor.scaled_dot_product_attention)
    cross_entropy = staticmethod(Tensor.sparse_categorical_crossentropy)

    def run(self, model: Model, weights: Arrays, inputs: Arrays, wrt: str = "") -> Engine:
        kept = _on_device(weights)

        def step(**fed: Tensor) -> list[Tensor]:
            tensors = kept | fed
            y = model(tensors)
            results = y.gradient(*(tensors[name] for name in wrt)) if wrt else [y]
            results = [result.contiguous() for result in results]
            Tensor.realize(*results)
            return results

        return _jitted(step, inputs)

    def train(self, model: Model, weights: Arrays, inputs: Arrays) -> Engine:
        parameters = _on_device(weights)
        optimizer = Adam(list(parameters.values()), 1e-3)

        def step(**fed: Tensor) -> list[Tensor]:
            with Context(TRAINING=1):
                optimizer.zero_grad()
                loss = model(parameters | fed).backward()
                return [loss.realize(*optimizer.schedule_step())]

        return _jitted(step, inputs)

    def onnx_model(self, weights: Arrays, inputs: Arrays) -> Engine:
        runner = OnnxRunner(weights["path"])
        return _jitted(lambda **fed: [next(iter(runner(fed).values())).realize()], inputs)


def __getattr__(kind: str) -> object:
    return getattr(Tinygrad(), kind)
