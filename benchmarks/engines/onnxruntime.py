"""ONNX Runtime's WebGPU provider. It does not train, so it has only the forward workloads."""

import os

import onnx
import onnxruntime
import onnxruntime_ep_webgpu as webgpu
from onnx import helper, numpy_helper

from benchmarks.engines import Engine, filters_first
from benchmarks.workloads import Arrays

os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
onnxruntime.set_default_logger_severity(3)
onnxruntime.register_execution_provider_library("webgpu", webgpu.get_library_path())


def _session(model: bytes | str, inputs: Arrays) -> Engine:
    options = onnxruntime.SessionOptions()
    devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == webgpu.get_ep_name()]
    options.add_provider_for_devices(devices[:1], {})
    session = onnxruntime.InferenceSession(model, options)
    if session.get_providers()[0] != webgpu.get_ep_name():
        raise RuntimeError(f"the session runs on {session.get_providers()}, and not on WebGPU")
    return Engine(lambda: session.run(None, inputs)[:1])


def _model(nodes: list[onnx.NodeProto], weights: Arrays, x: object) -> Engine:
    fed = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    stored = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "workload", [fed], [result], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    return _session(model.SerializeToString(), {"x": x})


def matmul(weights: Arrays, inputs: Arrays) -> Engine:
    return _model([helper.make_node("MatMul", ["x", "w"], ["y"])], weights, inputs["x"])


def conv(weights: Arrays, inputs: Arrays) -> Engine:
    """The provider works in NHWC, so its own transposes cancel against these two."""
    nodes = [
        helper.make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        helper.make_node("Conv", ["first", "w", "b"], ["summed"], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["summed"], ["rectified"]),
        helper.make_node("Transpose", ["rectified"], ["y"], perm=[0, 2, 3, 1]),
    ]
    return _model(nodes, weights | {"w": filters_first(weights["w"])}, inputs["x"])


def layer_norm(weights: Arrays, inputs: Arrays) -> Engine:
    node = helper.make_node("LayerNormalization", ["x", "w", "b"], ["y"])
    return _model([node], weights, inputs["x"])


def onnx_model(weights: Arrays, inputs: Arrays) -> Engine:
    return _session(weights["path"], inputs)
