"""Equal to PyTorch's decomposed operators, and within 1 of its quantized tensors."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Registers torch.ops.quantized_decomposed.

import torch_qops

from .support.compare import assert_same_bits
from .support.inputs import (
    BYTE_DTYPES,
    get_limits,
    make_all_pairs,
    make_all_values,
    make_edge_case_floats,
    make_random_integers,
    make_random_scale,
    make_random_scales,
    make_random_zero_point,
    make_random_zero_points,
    repeat_values,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantized tensor|quantize_per_tensor).*")
each_byte_dtype = pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)
decomposed = torch.ops.quantized_decomposed
QUANTIZED_DTYPES = {torch.int8: torch.qint8, torch.uint8: torch.quint8}


def dequantize_decomposed(codes, scale, zero_point):
    return decomposed.dequantize_per_tensor(codes, scale, zero_point, *get_limits(codes.dtype), codes.dtype)


def quantize_decomposed(x, scale, zero_point, dtype):
    return decomposed.quantize_per_tensor(x, scale, zero_point, *get_limits(dtype), dtype)


def make_add_parameters(dtype):
    """Scale and zero point for a, b and the result: with many ties, then at random."""
    triples = [
        (0.5, 0.5, 1.0),
        (0.1, 0.1, 0.2),
        *([make_random_scale(-6, -3) for _ in "abo"] for _ in range(8)),
    ]
    return [[(scale, make_random_zero_point(dtype)) for scale in triple] for triple in triples]


def assert_within_one(actual, expected):
    assert (actual.int() - expected.int_repr().int()).abs().max() <= 1


@each_byte_dtype
def test_add_equals_the_decomposed_sequence_on_all_pairs(isa, dtype):
    a, b = make_all_pairs(dtype)
    for a_parameters, b_parameters, out_parameters in make_add_parameters(dtype):
        expected = quantize_decomposed(
            dequantize_decomposed(a, *a_parameters) + dequantize_decomposed(b, *b_parameters),
            *out_parameters,
            dtype,
        )
        assert_same_bits(
            torch_qops.quantized_add_per_tensor(a, *a_parameters, b, *b_parameters, *out_parameters), expected
        )


@each_byte_dtype
def test_add_is_within_one_of_the_built_in_on_all_pairs(isa, dtype):
    a, b = make_all_pairs(dtype)
    for a_parameters, b_parameters, out_parameters in make_add_parameters(dtype):
        operands = [
            torch._make_per_tensor_quantized_tensor(x, *x_parameters)
            for x, x_parameters in [(a, a_parameters), (b, b_parameters)]
        ]
        arguments = a, *a_parameters, b, *b_parameters, *out_parameters
        assert_within_one(
            torch_qops.quantized_add_per_tensor(*arguments),
            torch.ops.quantized.add(*operands, *out_parameters),
        )
        with_relu = torch_qops.quantized_add_per_tensor(*arguments, quant_min=out_parameters[1])
        assert_within_one(with_relu, torch.ops.quantized.add_relu(*operands, *out_parameters))


@pytest.mark.parametrize("dtype", [*BYTE_DTYPES, torch.int16], ids=str)
def test_per_tensor_operators_equal_the_decomposed_ones(isa, dtype):
    x = make_edge_case_floats(torch.float32)
    codes = make_all_values(dtype)
    x = x[~x.isnan()]
    for scale in (1.0, 0.1, make_random_scale(), make_random_scale()):
        source = (scale, make_random_zero_point(dtype))
        target = (2 * scale, make_random_zero_point(torch.int8), torch.int8)
        assert_same_bits(torch_qops.quantize(x, *source, dtype), quantize_decomposed(x, *source, dtype))
        assert_same_bits(torch_qops.dequantize(codes, *source), dequantize_decomposed(codes, *source))
        expected = quantize_decomposed(dequantize_decomposed(codes, *source), *target)
        assert_same_bits(torch_qops.requantize(codes, *source, *target), expected)


@each_byte_dtype
def test_quantize_is_within_one_of_the_built_ins(isa, dtype):
    x = 8 * torch.randn(5, 24, 37)
    parameters = make_random_scale(-4, -1), make_random_zero_point(dtype)
    expected = torch.quantize_per_tensor(x, *parameters, QUANTIZED_DTYPES[dtype])
    assert_within_one(torch_qops.quantize(x, *parameters, dtype), expected)
    for axis, size in enumerate(x.shape):
        parameters = make_random_scales([size]), make_random_zero_points([size], dtype)
        expected = torch.quantize_per_channel(x, *parameters, axis, QUANTIZED_DTYPES[dtype])
        assert_within_one(torch_qops.quantize(x, *parameters, dtype, axis=axis), expected)


@each_byte_dtype
def test_dequantize_is_close_to_the_built_ins(isa, dtype):
    codes = make_random_integers([24, 37], dtype)
    scales = make_random_scales([24])
    zero_points = make_random_zero_points([24], dtype)
    expected = torch._make_per_channel_quantized_tensor(codes, scales, zero_points, 0)
    torch.testing.assert_close(
        torch_qops.dequantize(codes, scales, zero_points, axis=0), expected.dequantize()
    )
    expected = torch._make_per_tensor_quantized_tensor(codes, 0.1, 7)
    torch.testing.assert_close(torch_qops.dequantize(codes, 0.1, 7), expected.dequantize())


def test_int32_is_exact_where_the_decomposed_sequence_rounds():
    """Requantizing to the same scale is the identity, which float32 cannot hold above 2^24."""
    x = repeat_values([2**24 + 1], torch.int32)
    assert (quantize_decomposed(dequantize_decomposed(x, 1.0, 0), 1.0, 0, torch.int32) == 2**24).all()
    assert_same_bits(torch_qops.requantize(x, 1.0, 0, 1.0, 0, torch.int32), x)
