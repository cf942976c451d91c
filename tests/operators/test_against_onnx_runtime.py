"""quantize and dequantize against ONNX Runtime. The products are in test_integer_products_runtimes.py."""

import pytest
import torch

import torch_qops

from .support.compare import assert_same_bits
from .support.inputs import (
    BYTE_DTYPES,
    make_random_integers,
    make_random_scale,
    make_random_scales,
    repeat_values,
)
from .support.onnx_runtime import run_onnx_runtime
from .support.runtime_inputs import make_near_ties

each_dtype = pytest.mark.parametrize("dtype", [*BYTE_DTYPES, torch.int16], ids=str)


@each_dtype
def test_quantize_per_tensor(isa, dtype):
    for scale in [1.0, 0.1, 5 / 255, *(make_random_scale() for _ in range(10))]:
        x = torch.cat([make_near_ties(scale), torch.tensor([1e30, -1e30, torch.inf, -torch.inf])])
        zero_point = make_random_integers([], dtype)
        expected = run_onnx_runtime("QuantizeLinear", x, [torch.tensor(scale), zero_point])
        assert_same_bits(torch_qops.quantize(x, scale, zero_point.item(), dtype, compute="onnx"), expected)


@each_dtype
@pytest.mark.parametrize("axis", [0, 1])
def test_quantize_and_dequantize_per_channel(isa, dtype, axis):
    parameters = make_random_scales([19]), make_random_integers([19], dtype)
    x = torch.stack([make_near_ties(scale) for scale in parameters[0]], dim=axis)
    quantized = torch_qops.quantize(x, *parameters, dtype, axis=axis, compute="onnx")
    assert_same_bits(quantized, run_onnx_runtime("QuantizeLinear", x, parameters, axis=axis))
    assert_same_bits(
        torch_qops.dequantize(quantized, *parameters, axis=axis),
        run_onnx_runtime("DequantizeLinear", quantized, parameters, axis=axis),
    )


def test_division_differs_from_multiplication_by_the_reciprocal():
    x = repeat_values([-2.5], torch.float32)
    parameters = torch.tensor(5 / 255), torch.tensor(153, dtype=torch.uint8)
    assert (torch_qops.quantize(x, *parameters, torch.uint8, compute="onnx") == 26).all()
    assert (torch_qops.quantize(x, *parameters, torch.uint8) == 25).all()
    assert (run_onnx_runtime("QuantizeLinear", x, parameters) == 26).all()
