"""What is timed: the sizes and the data, which every engine gets alike. Images are NHWC."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """`kind` names the function of each engine that builds it from `weights` and `inputs`.

    Attributes:
        target: our speed over the faster WebGPU peer that is aimed for, if there is an aim.
        flops, moved: the arithmetic, or else the bytes read and written, that it cannot avoid.
    """

    kind: str
    make: Callable[[], tuple[Arrays, Arrays]]
    target: float | None
    flops: float = 0
    moved: float = 0


def _normal(*shape: int, scale: float = 1.0) -> Any:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)


def _weight(*shape: int, salt: int = 0) -> Any:
    return np.roll(_normal(*shape, scale=np.prod(shape[:-1]) ** -0.5), salt)


def _labels(classes: int, *shape: int) -> Any:
    return np.random.default_rng(classes).integers(0, classes, shape, np.int32)


def _matmul(rows: int, length: int, columns: int) -> tuple[Arrays, Arrays]:
    return {"w": _weight(length, columns)}, {"x": _normal(rows, length)}


def _conv(batch: int, size: int, inputs: int, outputs: int) -> tuple[Arrays, Arrays]:
    weights = {"w": _weight(3, 3, inputs, outputs), "b": _normal(outputs)}
    return weights, {"x": _normal(batch, size, size, inputs)}


def _layer_norm(rows: int, width: int) -> tuple[Arrays, Arrays]:
    return {"w": _normal(width), "b": _normal(width) * 0.5}, {"x": _normal(rows, width)}


def _depthwise() -> tuple[Arrays, Arrays]:
    return {"w": _weight(3, 3, 64)}, {"x": _normal(8, 56, 56, 64)}


def _attention() -> tuple[Arrays, Arrays]:
    return {}, dict(zip("qkv", _normal(3, 2, 8, 256, 64), strict=True))


def _mlp(batch: int, *widths: int) -> tuple[Arrays, Arrays]:
    weights = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        weights |= {f"w{layer}": _weight(inputs, outputs), f"b{layer}": _normal(outputs, scale=0.1)}
    return weights, {"x": _normal(batch, widths[0]), "y": _labels(widths[-1], batch)}


def _cnn() -> tuple[Arrays, Arrays]:
    shapes = [(3, 3, 1, 32), (3, 3, 32), (3, 3, 32, 64), (64, 10)]
    weights = {f"w{n}": _weight(*shape) for n, shape in enumerate(shapes)}
    weights |= {f"b{n}": _normal(shape[-1], scale=0.1) for n, shape in enumerate(shapes)}
    return weights, {"x": _normal(32, 28, 28, 1), "y": _labels(10, 32)}


def _transformer() -> tuple[Arrays, Arrays]:
    weights = {"tokens": _normal(256, 128), "places": _normal(64, 128)}
    dense = {"head": (128, 256)}
    for layer in range(2):
        dense |= {f"{name}{layer}": (128, 128) for name in "qkvo"}
        dense |= {f"up{layer}": (128, 512), f"down{layer}": (512, 128)}
    for salt, (name, shape) in enumerate(dense.items()):
        weights |= {f"{name}.w": _weight(*shape, salt=salt), f"{name}.b": np.zeros(shape[1], "f")}
    for name in ("attend0", "attend1", "mix0", "mix1", "last"):
        weights |= {f"{name}.w": np.ones(128, "f"), f"{name}.b": np.zeros(128, "f")}
    text = _labels(256, 8, 65)
    return weights, {"x": text[:, :-1].copy(), "y": text[:, 1:].copy()}


def _minilm() -> tuple[Arrays, Arrays]:
    from huggingface_hub import hf_hub_download

    tokens = _labels(30_000, 1, 128).astype(np.int64)
    inputs = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    return {"path": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}, inputs


def _matmul_workload(rows: int, length: int, columns: int, target: float) -> Workload:
    flops = 2 * rows * length * columns
    return Workload("matmul", partial(_matmul, rows, length, columns), target, flops)


def _conv_workload(batch: int, size: int, inputs: int, outputs: int, target: float) -> Workload:
    flops = 2 * batch * size * size * 9 * inputs * outputs
    return Workload("conv", partial(_conv, batch, size, inputs, outputs), target, flops)


def _norm_workload(rows: int, width: int, target: float) -> Workload:
    return Workload("layer_norm", partial(_layer_norm, rows, width), target, moved=8 * rows * width)


MAIN = {
    "matmul": _matmul_workload(1024, 1024, 1024, 3),
    "conv": _conv_workload(8, 32, 64, 64, 1.5),
    "layer_norm": _norm_workload(2048, 1024, 2),
    "depthwise_grad": Workload("depthwise_grad", _depthwise, 1.5),
    "attention_grad": Workload("attention_grad", _attention, 2),
    "mlp_step": Workload("mlp_step", partial(_mlp, 128, 784, 512, 512, 10), 5),
    "cnn_step": Workload("cnn_step", _cnn, 5),
    "transformer_step": Workload("transformer_step", _transformer, 10),
    "minilm": Workload("onnx_model", _minilm, 3),
}
WORKLOADS = MAIN | {
    "tiny_step": Workload("mlp_step", partial(_mlp, 16, 16, 32, 4), None),
    "matmul_odd": _matmul_workload(511, 769, 383, 1.5),
    "matmul_skinny": _matmul_workload(8192, 512, 10, 1.5),
    "matmul_vector": _matmul_workload(1, 2048, 2048, 1.5),
    "conv_odd": _conv_workload(1, 57, 35, 50, 1.5),
    "layer_norm_odd": _norm_workload(1531, 771, 1.5),
}
