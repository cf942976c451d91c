"""What the convolution and the matrix product share: formats, scales, non-finite values and strides."""

import dataclasses
import functools
import itertools

import pytest
import torch

import torch_qops
from torch_qops import reference
from torch_qops.formats import FORMATS

from .support.blocks import Operand, decode_elements
from .support.compare import assert_same_bits
from .support.layouts import LAYOUTS
from .support.products import (
    COMMON_PAIRS,
    FORMAT_PAIRS,
    make_convolution,
    make_matmul,
    make_random_convolution,
    make_random_matmul,
)
from .support.scale_ranges import SCALE_RANGES
from .support.state import reseed

each_pair = pytest.mark.parametrize("formats", FORMAT_PAIRS, ids="-".join)
each_common_pair = pytest.mark.parametrize("formats", COMMON_PAIRS, ids="-".join)


@functools.lru_cache(maxsize=len(FORMAT_PAIRS))
def make_random_products(formats):
    """Cached, so that each is computed in float64 once for all instruction sets."""
    reseed(formats)
    return [
        make(formats, scales)
        for scales in SCALE_RANGES
        for make in (make_random_convolution, make_random_matmul)
    ]


def make_fixed_products(formats):
    """One row, a few rows, many rows, and a convolution without padding."""
    return [
        *(make_matmul([rows, 160], [37, 160], formats) for rows in (1, 3, 41)),
        make_convolution([2, 7, 8, 128], [38, 3, 2, 64], formats, stride=(2, 1), groups=2),
    ]


def scatter_values(tensor, values):
    """Writes each value at a random index."""
    tensor.view(-1)[torch.randperm(tensor.numel())[: len(values)]] = torch.tensor(values, dtype=tensor.dtype)


@each_pair
def test_random_geometry_at_every_scale_range(isa, formats):
    for product in make_random_products(formats):
        product.check()


@each_pair
def test_reference_is_the_float64_result_rounded_once(formats):
    for product in make_random_products(formats):
        exact, magnitude = product.exact_and_magnitude
        tolerance = 2.0**-24 * exact.abs() + 2.0**-44 * magnitude + 2.0**-150
        assert ((product.run(reference) - exact).abs() <= tolerance).all(), str(product)


@each_pair
def test_every_pair_of_codes_in_isolation(isa, formats):
    """Each output has one term, so a large element cannot mask a decoding error in a small one."""
    product = make_matmul([256, 32], [256, 32], formats, "equal")
    for operand in (product.input, product.weight):
        operand.data.zero_()[:, 5] = torch.arange(256)
    product.bias = None
    product.check()
    for row in (1, 0x37, 0x81):
        one_row = Operand(*(tensor[row : row + 1] for tensor in product.input))
        dataclasses.replace(product, input=one_row).check()


@each_pair
def test_largest_codes_saturate_no_partial_sum(isa, formats):
    codes = torch.arange(256, dtype=torch.uint8).unsqueeze(1)
    for rows, signs in itertools.product((1, 23), itertools.product((1, -1), repeat=2)):
        product = make_matmul([rows, 1056], [17, 1056], formats, "equal")
        for operand, format, sign in zip((product.input, product.weight), formats, signs, strict=True):
            values = decode_elements(codes, format).sum(dim=1).nan_to_num(0, 0, 0)
            operand.data.fill_((sign * values).argmax())
        product.check()


@each_common_pair
@pytest.mark.parametrize("side", ["input", "weight"])
def test_nan_scales_propagate_only_to_dependent_outputs(isa, formats, side):
    for product, over_zeros in itertools.product(make_fixed_products(formats), (False, True)):
        product = dataclasses.replace(product)
        operand = getattr(product, side)
        scatter_values(operand.scale, [255])
        if over_zeros:
            operand.view_blocks()[operand.scale == 255] = 0
        product.check()
        product.check(reference)


@pytest.mark.parametrize("other_format", FORMATS)
@pytest.mark.parametrize("side", ["input", "weight"])
@pytest.mark.parametrize(
    ("format", "codes"),
    [
        ("mxfp8_e4m3", [0x7F, 0xFF]),
        ("mxfp8_e5m2", [0x7D, 0xFF]),
        ("mxfp8_e5m2", [0x7C]),
        ("mxfp8_e5m2", [0x7C, 0xFC] * 4),
    ],
    ids=["e4m3_nan", "e5m2_nan", "one_infinity", "opposite_infinities"],
)
def test_non_finite_elements_follow_ieee(isa, format, codes, side, other_format):
    formats = (format, other_format) if side == "input" else (other_format, format)
    for product in make_fixed_products(formats):
        scatter_values(getattr(product, side).data, codes)
        product.check()


@pytest.mark.parametrize("scales", ["zero_blocks", "pruned_channels", "huge_by_tiny", "tiny_by_huge"])
def test_infinity_propagates_at_any_scale(isa, scales):
    for rows in (1, 23):
        product = make_matmul([rows, 96], [37, 96], ("mxfp8_e5m2", "mxfp8_e5m2"), scales)
        scatter_values(product.input.data, [0x7C])
        product.check()


@each_common_pair
def test_non_finite_bias(isa, formats):
    for product in make_fixed_products(formats):
        product.bias = torch.zeros(len(product.weight.data))
        scatter_values(product.bias, [torch.nan, torch.inf, -torch.inf])
        product.check()


@each_common_pair
def test_native_dtypes_and_any_strides_give_the_same_bits(isa, formats):
    for product in make_fixed_products(formats):
        product.bias = torch.randn(len(product.weight.data))
        expected = product.run()
        native = {
            "input": product.input.view_native_dtypes(formats[0]),
            "weight": product.weight.view_native_dtypes(formats[1]),
        }
        assert_same_bits(dataclasses.replace(product, **native).run(), expected)
        strided_bias = product.bias.repeat_interleave(2)[::2]
        assert_same_bits(dataclasses.replace(product, bias=strided_bias).run(), expected)
        for side, apply_layout in itertools.product(("input", "weight"), LAYOUTS.values()):
            operand = Operand(*map(apply_layout, getattr(product, side)))
            assert_same_bits(dataclasses.replace(product, **{side: operand}).run(), expected)


def cast_normal_values(shape, format):
    return Operand(*torch_qops.cast_to_block_scaled(torch.randn(shape), format))


@pytest.mark.parametrize("formats", [pair for pair in FORMAT_PAIRS if "mxfp8" in "".join(pair)], ids="-".join)
def test_rare_small_elements_of_8_bit_floats_are_not_dropped(isa, formats):
    """Normal data takes the split int16 kernel. Output (0, 0) and filter 0 sum only its residuals."""
    product = make_convolution([1, 12, 12, 96], [40, 3, 3, 96], formats, pad=(1, 1, 1, 1))
    product.input = cast_normal_values((1, 12, 12, 96), formats[0])
    product.weight = cast_normal_values((40, 3, 3, 96), formats[1])
    product.bias = None
    for data in (product.input.data[0, :2, :2], product.weight.data[0]):
        data.zero_()[..., 0, 0] = 3
    product.check_at_each_thread_count()


@each_common_pair
@pytest.mark.parametrize("rows", [1, 23])
def test_a_sum_beyond_float32_is_infinite(isa, formats, rows):
    operands = [
        torch_qops.cast_to_block_scaled(torch.tensor([[1e30], [-1e30], [0]]).repeat(count, 256), format)
        for count, format in zip((rows, 5), formats, strict=True)
    ]
    actual = torch_qops.matmul_t_block_scaled(
        *operands[0], *operands[1], None, formats[0], b_format=formats[1]
    )
    signs = torch.tensor([1.0, -1.0, 0.0])
    assert torch.equal(
        actual, (signs.repeat(rows).outer(signs.repeat(5)) * torch.inf).nan_to_num(0, torch.inf, -torch.inf)
    )
