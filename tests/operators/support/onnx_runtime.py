"""Runs single operators in ONNX Runtime. A test that calls it is skipped where that is not installed."""

import os

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def run_onnx_runtime(op_type, x, constants, **attributes):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    helper = onnx.helper
    initializers = [
        onnx.numpy_helper.from_array(value.contiguous().numpy(), f"constant_{index}")
        for index, value in enumerate(constants)
    ]
    node = helper.make_node(op_type, ["x", *(tensor.name for tensor in initializers)], ["y"], **attributes)
    inputs = [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.numpy().dtype), None)]
    graph = helper.make_graph([node], op_type, inputs, [onnx.ValueInfoProto(name="y")], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return torch.from_numpy(session.run(None, {"x": x.contiguous().numpy()})[0])
