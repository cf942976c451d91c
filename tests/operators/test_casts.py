"""Both MX casts against their references."""

import pytest
import torch

import torch_qops
from torch_qops import reference
from torch_qops.formats import FORMATS, SCALE_RULES

from .support.blocks import (
    CAST_DTYPES,
    Operand,
    make_exhaustive_operand,
    make_random_blocks,
    make_random_operand,
    make_threshold_blocks,
    make_tie_blocks,
)
from .support.compare import assert_matches_reference, assert_same_bits
from .support.inputs import make_all_16_bit_floats
from .support.layouts import LAYOUTS
from .support.state import run_at_each_thread_count

pytestmark = pytest.mark.parametrize("format", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", CAST_DTYPES, ids=str)


def check_every_rule(x, format):
    for rule in SCALE_RULES:
        assert_matches_reference("cast_to_block_scaled", x, format, scale_rule=rule)


@each_dtype
def test_random_blocks(isa, format, dtype):
    check_every_rule(make_random_blocks(203).to(dtype), format)


@pytest.mark.parametrize("exponent", [-140, -127, -126, -120, -112, 0, 126, 127])
def test_thresholds_and_ties_at_every_magnitude(isa, format, exponent):
    ties = make_tie_blocks(format).double() / 2 ** FORMATS[format].emax
    check_every_rule((torch.cat([make_threshold_blocks().double(), ties]) * 2.0**exponent).float(), format)


def test_random_blocks_from_subnormal_to_largest(isa, format):
    check_every_rule(
        torch.cat([make_random_blocks(150, -149, -105), make_random_blocks(150, -105, 126)]), format
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(isa, format, dtype):
    x = make_all_16_bit_floats(dtype)
    assert_matches_reference("cast_to_block_scaled", x, format)
    assert_matches_reference(
        "cast_to_block_scaled", x.view(-1, 64, 32).mT.flatten(), format, scale_rule="floor"
    )


@each_dtype
def test_one_special_value_at_each_index(isa, format, dtype):
    """Every other block has no special value, to check that adjacent blocks are unaffected."""
    info = torch.finfo(dtype)
    for background in (torch.randn(64, 32), torch.zeros(64, 32)):
        for value in (torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, -info.max, info.tiny * info.eps):
            x = background.to(dtype, copy=True)
            x[::2].fill_diagonal_(value)
            assert_matches_reference("cast_to_block_scaled", x, format)


@each_dtype
def test_every_byte_at_every_scale(isa, format, dtype):
    operand = make_exhaustive_operand(format)
    expected = operand.decode_values(format).to(dtype)
    for module in (torch_qops, reference):
        assert_same_bits(module.cast_from_block_scaled(*operand, format, dtype=dtype), expected)
        assert_same_bits(
            module.cast_from_block_scaled(*operand.view_native_dtypes(format), format, dtype=dtype), expected
        )


def test_any_number_of_blocks(isa, format):
    for count in [*range(1, 19), 31, 32, 33, 65]:
        assert_matches_reference("cast_to_block_scaled", make_random_blocks(count).flatten(), format)
        assert_matches_reference("cast_from_block_scaled", *make_random_operand([32 * count], format), format)


@pytest.mark.parametrize("shape", [[0], [0, 32], [3, 0], [2, 0, 64]], ids=str)
def test_empty(format, shape):
    assert_matches_reference("cast_to_block_scaled", torch.zeros(shape), format)
    assert_matches_reference("cast_from_block_scaled", *make_random_operand(shape, format), format)


@each_dtype
def test_any_strides(isa, format, dtype):
    for shape in ([2, 7, 7, 64], [1, 3, 37, 96], [70, 32]):
        x = torch.randn(shape).to(dtype)
        operand = make_random_operand(shape, format)
        for apply_layout in [*LAYOUTS.values(), lambda tensor: tensor[..., :1].expand_as(tensor)]:
            assert_matches_reference("cast_to_block_scaled", apply_layout(x), format)
            for data, scale in (map(apply_layout, operand), (operand.data, apply_layout(operand.scale))):
                assert_matches_reference("cast_from_block_scaled", data, scale, format, dtype=dtype)


@pytest.mark.parametrize("layout", ["contiguous", "channels_first"])
def test_large_inputs_at_every_thread_count(isa, format, layout):
    x = LAYOUTS[layout](make_random_blocks(2 * 29 * 31 * 5).view(2, 29, 31, 160))
    operand = Operand(*reference.cast_to_block_scaled(x, format))
    expected = (*operand, operand.decode_values(format).float())

    def round_trip():
        data, scale = torch_qops.cast_to_block_scaled(x, format)
        return data, scale, torch_qops.cast_from_block_scaled(data, scale, format)

    for results in run_at_each_thread_count(round_trip):
        assert_same_bits(results, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "shape", [(3, 32, 1, 2), (301, 64, 2, 2), (2, 4128, 2, 2), (5, 608, 5, 6), (2, 96, 4, 8)], ids=str
)
def test_permuted_nchw_with_small_planes(isa, format, shape, dtype):
    x = torch.randn(shape).to(dtype).permute(0, 2, 3, 1)
    assert_matches_reference("cast_to_block_scaled", x, format)
