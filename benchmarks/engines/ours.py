"""The workloads in sdgraph."""

import os
from collections.abc import Callable
from typing import Any

import networkx  # noqa: F401 (no engine's imports are timed)
import onnx  # noqa: F401
import wgpu.backends.wgpu_native  # noqa: F401

import sdgraph as sd
import sdgraph.train
from benchmarks.engines import Engine
from benchmarks.workloads import Arrays

Variables = dict[str, sd.Variable]


def _device() -> sd.Device:
    return sd.Device("wgpu", schedule=os.environ.get("BENCHMARK_SCHEDULE") or None)


def _declare(weights: Arrays, inputs: Arrays) -> Variables:
    g = sd.Graph()
    fed = {name: g.placeholder(name, data.shape, data.dtype) for name, data in inputs.items()}
    return fed | {name: g.parameter(name, value=value) for name, value in weights.items()}


def _engine(call: Callable[[], list[Any]], owner: Any, inputs: Arrays) -> Engine:
    def inspect() -> tuple[int, float]:
        return len(owner.plan(inputs).dispatches), owner.profile(inputs).seconds

    return Engine(call, inspect=inspect)


def _run(outputs: list[sd.Variable], inputs: Arrays) -> Engine:
    executor = sd.Executor(outputs, device=_device())
    return _engine(lambda: executor.run(inputs), executor, inputs)


def _train(logits: sd.Variable, labels: sd.Variable, inputs: Arrays) -> Engine:
    loss = sd.losses.cross_entropy(logits, labels)
    trainer = sd.Trainer(loss, sd.optim.Adam(1e-3), device=_device())
    return Engine(
        lambda: [trainer.step(inputs)], inspect=lambda: (len(trainer.plan(inputs).dispatches), 0.0)
    )


def matmul(weights: Arrays, inputs: Arrays) -> Engine:
    v = _declare(weights, inputs)
    return _run([v["x"] @ v["w"]], inputs)


def conv(weights: Arrays, inputs: Arrays) -> Engine:
    v = _declare(weights, inputs)
    return _run([sd.nn.relu(sd.nn.conv2d(v["x"], v["w"], v["b"], padding="same"))], inputs)


def layer_norm(weights: Arrays, inputs: Arrays) -> Engine:
    v = _declare(weights, inputs)
    return _run([sd.nn.layer_norm(v["x"], v["w"], v["b"])], inputs)


def depthwise_grad(weights: Arrays, inputs: Arrays) -> Engine:
    v = _declare(weights, inputs)
    y = sd.nn.depthwise_conv2d(v["x"], v["w"], padding="same")
    return _run(sd.grad(sd.mean(y * y), [v["x"], v["w"]]), inputs)


def attention_grad(weights: Arrays, inputs: Arrays) -> Engine:
    q, k, v = _declare(weights, inputs).values()
    y = sd.nn.attention(q, k, v, causal=True)
    return _run(sd.grad(sd.mean(y * y), [q, k, v]), inputs)


def mlp_step(weights: Arrays, inputs: Arrays) -> Engine:
    v = _declare(weights, inputs)
    h = v["x"] @ v["w0"] + v["b0"]
    for layer in range(1, len(weights) // 2):
        h = sd.nn.relu(h) @ v[f"w{layer}"] + v[f"b{layer}"]
    return _train(h, v["y"], inputs)


def cnn_step(weights: Arrays, inputs: Arrays) -> Engine:
    v = _declare(weights, inputs)
    h = sd.nn.max_pool2d(sd.nn.relu(sd.nn.conv2d(v["x"], v["w0"], v["b0"], padding="same")))
    h = sd.nn.relu(sd.nn.depthwise_conv2d(h, v["w1"], v["b1"], padding="same"))
    h = sd.nn.relu(sd.nn.conv2d(h, v["w2"], v["b2"], padding="same"))
    return _train(sd.nn.global_avg_pool(h) @ v["w3"] + v["b3"], v["y"], inputs)


def transformer_step(weights: Arrays, inputs: Arrays) -> Engine:
    v = _declare(weights, inputs)

    def dense(x: sd.Variable, name: str) -> sd.Variable:
        return x @ v[f"{name}.w"] + v[f"{name}.b"]

    def norm(x: sd.Variable, name: str) -> sd.Variable:
        return sd.nn.layer_norm(x, v[f"{name}.w"], v[f"{name}.b"])

    h = sd.take(v["tokens"], v["x"], axis=0) + v["places"]
    for n in range(2):
        x = norm(h, f"attend{n}")
        heads = (sd.moveaxis(dense(x, f"{p}{n}").reshape(8, 64, 4, 32), 1, 2) for p in "qkv")
        mixed = sd.moveaxis(sd.nn.attention(*heads, causal=True), 1, 2)
        h = h + dense(mixed.reshape(h.shape), f"o{n}")
        wide = sd.nn.gelu(dense(norm(h, f"mix{n}"), f"up{n}"), approximate="tanh")
        h = h + dense(wide, f"down{n}")
    return _train(dense(norm(h, "last"), "head"), v["y"], inputs)


def onnx_model(weights: Arrays, inputs: Arrays) -> Engine:
    return _run(sd.onnx.load(weights["path"]).outputs[:1], inputs)
