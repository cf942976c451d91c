"""ONNX Runtime, with inputs and output bound beforehand."""

import os
from collections.abc import Iterator
from functools import partial

import torch
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from benchmarks.affine_case import BYTE_DTYPES, AffineCase, format_dtype
from benchmarks.harness import Peer

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

_OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]


def _make_value_info(name: str, shape: torch.Size, dtype: torch.dtype) -> ValueInfoProto:
    element = "FLOAT" if dtype == torch.float32 else format_dtype(dtype).upper()
    return helper.make_tensor_value_info(name, getattr(TensorProto, element), list(shape))


def _build_model(case: AffineCase) -> bytes:
    encodings = dict(zip("ab", case.sources, strict=False)) | {"y": case.target}
    constants = [
        numpy_helper.from_array(torch.as_tensor(value, dtype=dtype).numpy(), f"{name}_{role}")
        for name, encoding in encodings.items()
        for role, value, dtype in zip(
            ("scale", "zero"), encoding.parameters, (torch.float32, encoding.dtype), strict=False
        )
    ]
    a, b, y = ([f"{name}_scale", f"{name}_zero"] for name in "aby")
    node = partial(helper.make_node, axis=case.axis)
    if case.operator == "add":
        nodes = [helper.make_node("QLinearAdd", ["a", *a, "b", *b, *y], ["y"], domain="com.microsoft")]
    elif case.operator == "quantize":
        nodes = [node("QuantizeLinear", ["a", *y], ["y"])]
    elif case.operator == "dequantize":
        nodes = [node("DequantizeLinear", ["a", *a], ["y"])]
    else:
        nodes = [node("DequantizeLinear", ["a", *a], ["real"]), node("QuantizeLinear", ["real", *y], ["y"])]
    inputs = [_make_value_info(name, x.shape, x.dtype) for name, x in zip("ab", case.operands, strict=False)]
    output = _make_value_info("y", case.operands[0].shape, case.target.dtype)
    graph = helper.make_graph(nodes, case.operator, inputs, [output], constants)
    return helper.make_model(graph, opset_imports=_OPSETS, ir_version=10).SerializeToString()


def _is_supported(case: AffineCase) -> bool:
    targets = BYTE_DTYPES if case.operator == "add" else (*BYTE_DTYPES, torch.int16, torch.float32)
    dense = all(x.is_contiguous() for x in case.operands)
    return dense and case.target.dtype in targets and case.sources[0].dtype in (*targets, torch.int32)


def create_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def make_peers(case: AffineCase) -> Iterator[Peer]:
    """Yields nothing for a case that ONNX Runtime lacks."""
    if not _is_supported(case):
        return
    session = create_session(_build_model(case))
    output = case.allocate_output()
    binding = session.io_binding()
    for name, x in zip("ab", case.operands, strict=False):
        binding.bind_cpu_input(name, x.numpy())
    binding.bind_output("y", "cpu", 0, output.numpy().dtype, list(output.shape), output.data_ptr())
    yield Peer(
        "ONNX Runtime",
        partial(session.run_with_iobinding, binding),
        convert_output=lambda _: output,
        has_own_threads=True,
    )
