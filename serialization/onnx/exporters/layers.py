"""Activations, softmax, norms and attention, as the ops that other runtimes have kernels for."""

import math
from typing import Any

from sdgraph import ops
from sdgraph.base.dims import is_nonnegative
from sdgraph.base.dtypes import bool_, float16, float32
from sdgraph.base.shapes import as_axes, size_of
from sdgraph.graph.op import Op, Variables
from sdgraph.graph.operands import literal_of
from sdgraph.graph.variable import Variable
from sdgraph.ops import nn
from sdgraph.serialization.onnx.exporter_table import Call, exports, rewrites
from sdgraph.serialization.onnx.graph_writer import Tensor


def is_ordinary(op: Op, x: Variable, *others: Variable) -> bool:
    """Whether `x` suits ONNX's layers, whose attributes and most of whose kernels are float32."""
    return x.dtype in (float16, float32) and all(each.size != 0 for each in (x, *others))


@exports("leaky_relu", when=is_ordinary)
def leaky_relu(call: Call, x: Tensor) -> Tensor:
    return x.op("LeakyRelu", alpha=float(call.config.negative_slope))


@exports("elu", when=is_ordinary)
def elu(call: Call, x: Tensor) -> Tensor:
    return x.op("Elu", alpha=float(call.config.alpha))


@exports("hardtanh", when=is_ordinary)
def hardtanh(call: Call, x: Tensor) -> Tensor:
    return x.op("Clip", x.like(call.config.min_val), x.like(call.config.max_val))


@exports("hardsigmoid", when=is_ordinary)
def hardsigmoid(call: Call, x: Tensor) -> Tensor:
    return x.op("HardSigmoid", alpha=1 / 6, beta=0.5)


@exports("softmax", "log_softmax", when=is_ordinary)
def softmax(call: Call, x: Tensor) -> Tensor:
    return x.op("Softmax" if call.op.name == "softmax" else "LogSoftmax", axis=call.config.axis)


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _has_moments(op: Any, x: Variable) -> bool:
    count = size_of(x.shape[axis] for axis in op.config.axes)
    return is_ordinary(op, x) and is_nonnegative(count - 2)


@exports("standardize", when=_has_moments)
def standardize(call: Call, x: Tensor) -> Tensor:
    axes = sorted(as_axes(call.config.axes, len(call.shape)))
    order = [axis for axis in range(len(call.shape)) if axis not in axes] + axes
    ones = x.like(1).expand(tuple(call.shape[axis] for axis in axes))
    settings: dict[str, Any] = {"axis": -len(axes), "epsilon": float(call.config.eps)}
    return x.transpose(order).op("LayerNormalization", ones, **settings).transpose(_inverse(order))


def _has_fixed_statistics(op: Any, x: Variable, *others: Variable) -> bool:
    *statistics, training = others
    axes = as_axes(op.config.axes, x.ndim)
    per_channel = ((), tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    fits = all(each.dtype == x.dtype and each.shape in per_channel for each in statistics)
    usual = 0 in axes and len(axes) == x.ndim - 1
    return is_ordinary(op, x) and literal_of(training) is False and usual and fits


@exports("batch_norm", when=_has_fixed_statistics)
def batch_norm(call: Call, x: Tensor, *others: Tensor) -> Tensor:
    axes = sorted(as_axes(call.config.axes, len(call.shape)))
    (channels,) = set(range(len(call.shape))) - set(axes)
    order, vector = [0, channels, *axes[1:]], (call.shape[channels],)
    mean, variance, weight, bias = (
        each.reshape(vector) if like.shape else each.expand(vector)
        for each, like in zip(others[:4], call.inputs[1:], strict=False)
    )
    epsilon = float(call.config.eps)
    y = x.transpose(order).op("BatchNormalization", weight, bias, mean, variance, epsilon=epsilon)
    return y.transpose(_inverse(order))


@rewrites("attend")
def attend(op: Any, *inputs: Variable) -> Variables:
    """Two products around a softmax. The statistics, for the gradients, are the op's own."""
    query, key, value, mask, factor = inputs
    scores = op.scores(query, key, mask)
    probabilities = nn.softmax(scores)
    if mask.dtype != bool_ or literal_of(mask) is not True:  # a query that sees no key gives zeros
        blind = ops.all(scores == -math.inf, -1, keepdims=True)
        probabilities = ops.where(blind, 0, probabilities)
    return [(probabilities * factor) @ value, op.expand(*inputs)[1]]
