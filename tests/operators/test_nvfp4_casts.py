"""The NVFP4 casts and `compute_tensor_scale`."""

import itertools
import math

import pytest
import torch
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import torch_qops
from torch_qops import reference
from torch_qops.formats import SCALE_RULES

from .support.blocks import (
    CAST_DTYPES,
    NVFP4_NAN_SCALE,
    Operand,
    decode_elements,
    decode_nvfp4_scales,
    make_exhaustive_operand,
    make_random_blocks,
    make_random_bytes,
    make_random_operand,
)
from .support.compare import assert_matches_reference, assert_same_bits
from .support.inputs import make_all_16_bit_floats
from .support.layouts import LAYOUTS
from .support.state import flush_denormals, run_at_each_thread_count

TO = "cast_to_block_scaled"
FROM = "cast_from_block_scaled"

each_dtype = pytest.mark.parametrize("dtype", CAST_DTYPES, ids=str)
each_module = pytest.mark.parametrize("module", [torch_qops, reference], ids=["kernel", "reference"])

ENCODER_TENSOR_SCALES = [
    None,
    *map(torch.tensor, (0.0, 2.0**-120, 2.0**-10, 0.0123, 7e20, 3e38)),
    torch.tensor([1 / 3], dtype=torch.float64),
]
DECODER_TENSOR_SCALES = [
    *ENCODER_TENSOR_SCALES,
    torch.tensor(1e-40),
    torch.tensor(1e-47, dtype=torch.float64),
]


def make_tie_blocks():
    """Every block scale and each midpoint of two, with every element midpoint, and one float32 step aside."""
    scales = decode_nvfp4_scales(torch.arange(NVFP4_NAN_SCALE, dtype=torch.uint8)).float()
    scales = torch.cat([scales, (scales[1:] + scales[:-1]) / 2, torch.tensor([464.0, 1000.0])])
    midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    x = scales.outer(torch.cat([torch.tensor([6, -0.0]), midpoints, -midpoints]))
    return torch.cat([x, x.nextafter(x * 0), x.nextafter(x * 2)])


def round_trip(module, x, tensor_scale):
    operand = Operand(*module.cast_to_block_scaled(x, "nvfp4", tensor_scale=tensor_scale))
    return operand, module.cast_from_block_scaled(*operand, "nvfp4", tensor_scale=tensor_scale)


@each_module
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_tensor_scale", [False, True])
def test_bytes_and_decoded_values_match_torchao(isa, module, dtype, has_tensor_scale):
    for x in (torch.randn(300, 64) * 0.05, make_random_blocks(600, -12, 12), make_tie_blocks()):
        x = x.to(dtype)
        expected_tensor_scale = per_tensor_amax_to_scale(x.abs().amax().float())
        assert_same_bits(torch_qops.compute_tensor_scale(x), expected_tensor_scale)
        tensor_scale = expected_tensor_scale if has_tensor_scale else None
        expected = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale)
        operand, values = round_trip(module, x, tensor_scale)
        assert_same_bits(operand, (expected.qdata.view(torch.uint8), expected.scale.view(torch.uint8)))
        assert_same_bits(values, expected.dequantize(torch.float32))


@each_module
def test_zeros_round_trip_with_a_computed_or_zero_tensor_scale(isa, module):
    x = torch.zeros(1, 32)
    for tensor_scale in (torch_qops.compute_tensor_scale(x), torch.tensor(0.0)):
        assert_same_bits(round_trip(module, x, tensor_scale)[1], x)


@each_module
def test_a_block_of_zeros_gets_a_finite_scale(isa, module):
    x = torch.zeros(1, 32)
    x[0, 16] = 2.625
    for tensor_scale in (torch_qops.compute_tensor_scale(x), None):
        operand, values = round_trip(module, x, tensor_scale)
        assert_same_bits(values, x)
        assert (operand.scale < NVFP4_NAN_SCALE).all()


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, -5376, math.nan, -math.inf], 2.0), ([math.nan], 2.0**-120), ([1e-40], 2.0**-120), ([], 2.0**-120)],
    ids=["non_finite", "only_nan", "denormal", "empty"],
)
def test_tensor_scale_comes_from_the_largest_finite_magnitude(values, expected):
    tensor_scale = torch_qops.compute_tensor_scale(torch.tensor(values, requires_grad=True))
    assert_same_bits(tensor_scale, torch.tensor(expected))
    assert not tensor_scale.requires_grad


@pytest.mark.parametrize("x", [3.0, torch.ones(3, dtype=torch.int8), torch.ones(3).to(torch.float8_e4m3fn)])
def test_tensor_scale_needs_a_float_tensor(x):
    with pytest.raises(RuntimeError, match="compute_tensor_scale: expected x to be a float tensor"):
        torch_qops.compute_tensor_scale(x)


@each_dtype
def test_encoding_matches_the_reference_at_every_magnitude(isa, dtype):
    random_blocks = [
        make_random_blocks(100, *exponents) for exponents in ((-149, -105), (-20, 12), (12, 126))
    ]
    for tensor_scale in ENCODER_TENSOR_SCALES:
        ties = make_tie_blocks() * (1 if tensor_scale is None else tensor_scale.float())
        x = torch.cat([ties, torch.cat(random_blocks).view(-1, 16)]).to(dtype)
        assert_matches_reference(TO, x, "nvfp4", tensor_scale=tensor_scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_encoding_every_16_bit_value(isa, dtype):
    x = make_all_16_bit_floats(dtype)
    assert_matches_reference(TO, x, "nvfp4")
    assert_matches_reference(TO, x.view(-1, 16, 64).mT.flatten(), "nvfp4", tensor_scale=torch.tensor(0.0123))


@each_dtype
def test_a_non_finite_value_affects_only_its_block(isa, dtype):
    x = torch.randn(32, 16).to(dtype)
    expected = Operand(*reference.cast_to_block_scaled(x, "nvfp4"))
    for parity, value in itertools.product((0, 1), (torch.nan, -torch.nan, torch.inf, -torch.inf)):
        modified = x.clone()
        modified[parity::2].fill_diagonal_(value)
        data = expected.data.clone()
        scale = expected.scale.clone()
        data[parity::2] = 0
        scale[parity::2] = NVFP4_NAN_SCALE
        for module in (torch_qops, reference):
            assert_same_bits(module.cast_to_block_scaled(modified, "nvfp4"), (data, scale))


def test_scale_rule_has_no_effect():
    x = make_random_blocks(20, -3, 3)
    for rule in SCALE_RULES:
        actual = torch_qops.cast_to_block_scaled(x, "nvfp4", scale_rule=rule, block_size=16)
        assert_same_bits(actual, reference.cast_to_block_scaled(x, "nvfp4"))


@each_dtype
def test_decoding_every_byte_at_every_scale(isa, dtype):
    operand = make_exhaustive_operand("nvfp4")
    elements = decode_elements(operand.data, "nvfp4").float()
    scales = decode_nvfp4_scales(operand.scale[:, :1])
    for tensor_scale in DECODER_TENSOR_SCALES:
        factors = scales if tensor_scale is None else scales * tensor_scale
        expected = (elements * factors.float()).to(dtype)
        for module, tensors in ((torch_qops, operand), (reference, operand.view_native_dtypes("nvfp4"))):
            actual = module.cast_from_block_scaled(*tensors, "nvfp4", dtype=dtype, tensor_scale=tensor_scale)
            assert_same_bits(actual, expected, f"at tensor scale {tensor_scale}")


def test_a_float64_reciprocal_decodes_as_a_division_by_the_global_scale(isa):
    """compressed-tensors stores the reciprocal of the tensor scale, and divides in float32."""
    operand = Operand(
        make_random_bytes([NVFP4_NAN_SCALE, 8]), torch.arange(NVFP4_NAN_SCALE, dtype=torch.uint8)[:, None]
    )
    elements = decode_elements(operand.data, "nvfp4").float()
    scales = decode_nvfp4_scales(operand.scale).float()
    for global_scale in torch.rand(50) * 1e4:
        actual = torch_qops.cast_from_block_scaled(
            *operand.view_native_dtypes("nvfp4"), "nvfp4", tensor_scale=1 / global_scale.double()
        )
        assert_same_bits(actual, elements * (scales / global_scale))


def test_casts_of_any_number_of_blocks(isa):
    options = {"tensor_scale": torch.tensor(0.0123)}
    for shape in [
        *([16 * count] for count in (*range(19), 31, 32, 33, 65)),
        [5, 16],
        [7, 48],
        [0, 16],
        [3, 0],
    ]:
        assert_matches_reference(TO, torch.randn(shape), "nvfp4", **options)
        assert_matches_reference(FROM, *make_random_operand(shape, "nvfp4"), "nvfp4", **options)


@each_dtype
def test_casts_with_any_strides(isa, dtype):
    """The shapes give `channels_first` large and small planes, with an even or odd number of blocks."""
    options = {"tensor_scale": torch.tensor(0.0123)}
    for shape in ([2, 7, 7, 48], [1, 3, 37, 64], [3, 1, 2, 16], [2, 2, 2, 1040], [70, 16]):
        x = torch.randn(shape).to(dtype)
        operand = make_random_operand(shape, "nvfp4")
        expected = round_trip(reference, x, **options)[0]
        expected_values = reference.cast_from_block_scaled(*operand, "nvfp4", dtype=dtype, **options)
        for name, apply_layout in LAYOUTS.items():
            actual = torch_qops.cast_to_block_scaled(apply_layout(x), "nvfp4", **options)
            assert_same_bits(actual, expected, f"for {name} {shape}")
            actual = torch_qops.cast_from_block_scaled(
                *map(apply_layout, operand), "nvfp4", dtype=dtype, **options
            )
            assert_same_bits(actual, expected_values, f"for {name} {shape}")


@pytest.mark.parametrize("layout", ["contiguous", "channels_first"])
def test_large_casts_at_every_thread_count(isa, layout):
    x = LAYOUTS[layout](torch.randn(3, 29, 31, 80))
    tensor_scale = torch_qops.compute_tensor_scale(x)
    expected_operand, expected_values = round_trip(reference, x, tensor_scale)
    for operand, values in run_at_each_thread_count(lambda: round_trip(torch_qops, x, tensor_scale)):
        assert_same_bits((*operand, values), (*expected_operand, expected_values))


def test_casts_ignore_the_flush_denormal_setting(isa):
    x = make_random_blocks(50, -130, -124)
    tensor_scale = torch.tensor(2.0**-120)
    expected_operand, expected_values = round_trip(reference, x, tensor_scale)
    with flush_denormals():
        operand, values = round_trip(torch_qops, x, tensor_scale)
    assert_same_bits((*operand, values), (*expected_operand, expected_values))
