"""A whole model in ONNX Runtime, quantized by its own tools."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.peers.onnx_runtime import create_session  # Also disables telemetry, so it comes first.

# isort: split
from onnxruntime import quantization


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, calibration: Tensor) -> None:
        self.batches = iter([{"x": calibration.numpy()}])

    def get_next(self) -> dict[str, Any] | None:
        return next(self.batches, None)


def quantize_model(model: nn.Module, calibration: Tensor, is_dynamic: bool) -> bytes:
    """uint8 activations and int8 weights, which is its fastest form. 7-bit weights avoid int16 saturation."""
    with tempfile.TemporaryDirectory() as directory:
        exported, optimized, quantized = (Path(directory) / f"{index}.onnx" for index in range(3))
        torch.onnx.export(
            model, (calibration,), exported, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False
        )
        quantization.quant_pre_process(exported, optimized, skip_symbolic_shape=True)
        options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
        if is_dynamic:
            quantization.quantize_dynamic(optimized, quantized, op_types_to_quantize=["MatMul"], **options)
        else:
            reader = _CalibrationReader(calibration)
            quantization.quantize_static(
                optimized, quantized, reader, activation_type=quantization.QuantType.QUInt8, **options
            )
        return quantized.read_bytes()


def make_call(model: bytes, x: Tensor) -> Callable[[], Tensor]:
    session = create_session(model)
    inputs = {"x": x.contiguous().numpy()}
    return lambda: torch.from_numpy(session.run(None, inputs)[0])
