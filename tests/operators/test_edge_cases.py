"""Small inputs on which other libraries are incorrect, with literal expected results."""

import warnings

import pytest
import torch
from torch import inf, int8, int32, nan, uint8

import torch_qops
from torch_qops import reference

from .support.blocks import make_blocks_with_prefix
from .support.compare import assert_same_bits
from .support.inputs import repeat_values

FLOWS = ["float32", "float64", "int64"]


@pytest.fixture(
    params=[torch_qops, torch.ops.torch_qops, reference], ids=["function", "operator", "reference"]
)
def ops(request, isa):
    return request.param


def make_filled_bytes(shape, byte):
    return torch.full(shape, byte, dtype=uint8)


def test_add_rounds_identically_in_the_loop_body_and_tail(ops):
    ones = repeat_values([1], uint8)
    zeros = repeat_values([0], uint8)
    assert_same_bits(ops.quantized_add_per_tensor(ones, 0.5, 0, zeros, 0.5, 0, 1.0, 1), ones)


@pytest.mark.parametrize(
    ("a_scale", "out_scale", "expected"), [(2**-20, 1.0, 9), (512.0, 1.0, 255), (1.0, 2**-30, 255)]
)
def test_add_at_extreme_scale_ratios(ops, a_scale, out_scale, expected):
    a = repeat_values([100], uint8)
    b = repeat_values([9], uint8)
    assert_same_bits(
        ops.quantized_add_per_tensor(a, a_scale, 0, b, 1.0, 0, out_scale, 0), repeat_values([expected], uint8)
    )


def test_add_broadcasts_its_first_operand_without_a_warning(ops):
    a = torch.tensor([[10], [20]], dtype=uint8)
    b = torch.tensor([[1, 2, 3]], dtype=uint8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = ops.quantized_add_per_tensor(a, 1.0, 0, b, 1.0, 0, 1.0, 0)
    assert result.tolist() == [[11, 12, 13], [21, 22, 23]]


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), ()], ids=str)
def test_add_of_empty_and_zero_dimensional_tensors(ops, shape):
    result = ops.quantized_add_per_tensor(
        make_filled_bytes(shape, 2), 1.0, 0, make_filled_bytes(shape, 3), 1.0, 0, 1.0, 0
    )
    assert_same_bits(result, make_filled_bytes(shape, 5))


def test_add_of_int32_keeps_more_than_24_bits(ops):
    a = repeat_values([2**24 + 1], int32)
    b = repeat_values([0], int32)
    assert_same_bits(ops.quantized_add_per_tensor(a, 1.0, 0, b, 1.0, 0, 1.0, 0), a)


def test_quantize_clamps_before_converting(ops):
    result = ops.quantize(repeat_values([3e9, -3e9], torch.float32), 1.0, 0, int32)
    assert_same_bits(result, repeat_values([2**31 - 1, -(2**31)], int32))


def test_quantize_of_nan_and_infinities(ops):
    result = ops.quantize(repeat_values([nan, inf, -inf], torch.float32), 0.25, 10, int8)
    assert_same_bits(result, repeat_values([10, 127, -128], int8))


def test_quantize_adds_the_zero_point_after_rounding(ops):
    result = ops.quantize(repeat_values([0.5, 1.5, 2.5, -0.5], torch.float32), 1.0, 1, int8)
    assert_same_bits(result, repeat_values([1, 3, 3, 1], int8))


def test_quantize_along_a_negative_axis(ops):
    result = ops.quantize(
        torch.full([2, 2], 8.0), torch.tensor([1.0, 4.0]), torch.tensor([0, 0]), int8, axis=-1
    )
    assert result.tolist() == [[8, 2], [8, 2]]


@pytest.mark.parametrize("compute", [None, *FLOWS])
def test_requantize_saturates_a_product_that_would_wrap(ops, compute):
    x = repeat_values([2**30, -(2**31), 2**31 - 1, 3], int32)
    assert_same_bits(
        ops.requantize(x, 4.0, 0, 1.0, 0, int8, compute=compute), repeat_values([127, -128, 127, 12], int8)
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 1]), ({"compute": "int64", "rounding": "half_up"}, [0, 1]), ({"rounding": "double"}, [1, 2])],
    ids=str,
)
def test_requantize_rounds_twice_only_on_request(ops, options, expected):
    assert_same_bits(
        ops.requantize(repeat_values([1, 5], int8), 1.0, 0, 4.0, 0, int8, **options),
        repeat_values(expected, int8),
    )


@pytest.mark.parametrize(
    ("compute", "expected"), [(None, 64), ("float32", 64), ("float64", 65), ("int64", 65)]
)
def test_requantize_has_a_spurious_tie_only_in_float32(ops, compute, expected):
    x = repeat_values([2**24 + 2**17 + 1], int32)
    assert_same_bits(
        ops.requantize(x, 2**-18, 0, 1.0, 0, int8, compute=compute), repeat_values([expected], int8)
    )


@pytest.mark.parametrize("compute", FLOWS)
@pytest.mark.parametrize(
    ("rounding", "expected"),
    [("half_even", [-2, 0, 0, 2]), ("half_up", [-1, 0, 1, 2]), ("half_away", [-2, -1, 1, 2])],
)
def test_requantize_ties(ops, compute, rounding, expected):
    x = repeat_values([-24, -8, 8, 24], int32)
    result = ops.requantize(x, 1.0, 0, 16.0, 0, int8, compute=compute, rounding=rounding)
    assert_same_bits(result, repeat_values(expected, int8))


@pytest.mark.parametrize("rounding", ["half_up", "half_away"])
def test_requantize_does_not_round_by_adding_a_half(ops, rounding):
    """In float32, 0.5 - 2^-25 plus a half is 1."""
    result = ops.requantize(repeat_values([1], int8), 0.5 - 2**-25, 0, 1.0, 0, int8, rounding=rounding)
    assert_same_bits(result, repeat_values([0], int8))


def test_cast_with_the_subnormal_scale(ops):
    x = make_blocks_with_prefix([2**-120])
    data, scale = ops.cast_to_block_scaled(x, "mxfp8_e4m3")
    assert_same_bits(
        (data, scale), (make_blocks_with_prefix([0x70], uint8), make_filled_bytes([len(x), 1], 0))
    )
    assert_same_bits(ops.cast_from_block_scaled(data, scale, "mxfp8_e4m3"), x)


def test_cast_saturates_instead_of_writing_infinity(ops):
    operand = ops.cast_to_block_scaled(make_blocks_with_prefix([1.9375, 1]), "mxfp8_e5m2", scale_rule="floor")
    assert_same_bits(ops.cast_from_block_scaled(*operand, "mxfp8_e5m2"), make_blocks_with_prefix([1.75, 1]))


@pytest.mark.parametrize("value", [nan, inf])
@pytest.mark.parametrize("format", ["mxfp8_e5m2", "mxfp4", "mxint8"])
def test_cast_of_a_non_finite_block(ops, format, value):
    data, scale = ops.cast_to_block_scaled(make_blocks_with_prefix([value, 1]), format)
    assert (scale == 255).all()
    assert (data == 0).all()
    assert ops.cast_from_block_scaled(data, scale, format).isnan().all()


def test_cast_puts_the_even_element_in_the_low_nibble(ops):
    data, scale = ops.cast_to_block_scaled(make_blocks_with_prefix([0.5, 6, -1, 2]), "mxfp4")
    assert_same_bits(data, make_blocks_with_prefix([0x71, 0x4A], uint8)[:, :16])
    assert (scale == 127).all()


def test_cast_applies_the_scale_before_narrowing_to_float16(ops):
    operand = ops.cast_to_block_scaled(make_blocks_with_prefix([2**-10]), "mxfp8_e5m2")
    result = ops.cast_from_block_scaled(*operand, "mxfp8_e5m2", dtype=torch.float16)
    assert_same_bits(result, make_blocks_with_prefix([2**-10], torch.float16))


def test_cast_of_a_transposed_float16_view(ops):
    x = make_blocks_with_prefix([0.5, 6, -1, 2], torch.float16)
    operand = ops.cast_to_block_scaled(x.T.contiguous().T, "mxfp4")
    assert_same_bits(ops.cast_from_block_scaled(*operand, "mxfp4", dtype=torch.float16), x)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4"])
def test_convolution_propagates_a_nan_only_to_the_nine_dependent_outputs(ops, format):
    x = torch.ones(16, 12, 12, 32)
    x[3, 5, 5, 0] = nan
    operands = (
        *ops.cast_to_block_scaled(x, format),
        *ops.cast_to_block_scaled(torch.ones(1, 3, 3, 32), format),
    )
    expected = torch.full([16, 10, 10, 1], 9.0 * 32)
    expected[3, 3:6, 3:6] = nan
    assert_same_bits(ops.conv2d_block_scaled(*operands, None, [0] * 4, [1, 1], [1, 1], format), expected)


@pytest.mark.parametrize("rows", [1, 37])
@pytest.mark.parametrize(
    ("format", "a_bytes", "b_bytes", "expected"),
    [
        pytest.param("mxint8", (0x7F, 127), (0x80, 127), -127.0, id="16_bit_sums_would_saturate"),
        pytest.param("mxint8", (0x80, 127), (0x80, 127), 128.0, id="negating_would_wrap"),
        pytest.param("mxfp8_e4m3", (0x7E, 254), (0x7E, 0), 6422528.0, id="intermediate_scale_overflow"),
        pytest.param("mxfp8_e4m3", (0, 254), (0, 254), 0.0, id="zero_times_huge"),
        pytest.param("mxint8", (0, 254), (0, 254), 0.0, id="integer_zero_times_huge"),
    ],
)
def test_products_of_constant_blocks(ops, rows, format, a_bytes, b_bytes, expected):
    """Each operand is given as its data byte and its scale byte."""
    for first, second in [(a_bytes, b_bytes), (b_bytes, a_bytes)]:
        operands = make_filled_bytes([rows, 32], first[0]), make_filled_bytes([rows, 1], first[1])
        operands += make_filled_bytes([19, 32], second[0]), make_filled_bytes([19, 1], second[1])
        assert (ops.matmul_t_block_scaled(*operands, None, format) == expected).all()
        images = [operand[:, None, None] for operand in operands]
        assert (ops.conv2d_block_scaled(*images, None, [0] * 4, [1, 1], [1, 1], format) == expected).all()
