"""The casts, the products and rescale against Arm's TOSA reference model."""

import functools
import random

import pytest
import torch

import torch_qops
from torch_qops.formats import FORMATS

from .support.blocks import (
    FLOAT_FORMATS,
    make_random_blocks,
    make_random_operand,
    make_threshold_blocks,
    make_tie_blocks,
    unpack_codes,
)
from .support.compare import assert_same_bits
from .support.inputs import make_random_integers, make_random_zero_point
from .support.products import FORMAT_PAIRS, make_convolution, make_matmul
from .support.state import reseed

pytest.importorskip("tosa_tools")

from .support import tosa

E4M3 = ("mxfp8_e4m3", "mxfp8_e4m3")


def make_cast_input(format):
    blocks = [make_random_blocks(300, -80, 80), make_threshold_blocks(), make_tie_blocks(format)]
    return torch.cat([*blocks, torch.zeros(1, 32)])


@functools.cache
def cast_with_tosa_model(format):
    """Cached, because the model's cast runs in a process of its own."""
    reseed(format)
    x = make_cast_input(format)
    return x, tosa.cast_to_block_scaled(x, format)


def assert_both_within_error_bound(product, actual, expected):
    """Both lie within the error bound of the exact result, so within twice that of each other."""
    product.assert_within_error_bound(actual)
    product.assert_within_error_bound(expected)


@pytest.mark.parametrize("format", FORMATS)
def test_cast_to_block_scaled(isa, format):
    x, expected = cast_with_tosa_model(format)
    data, scale = torch_qops.cast_to_block_scaled(x, format)
    assert_same_bits((unpack_codes(data, format), scale), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_cast_from_block_scaled(isa, format):
    operand = make_random_operand([40, 96], format, 30, 220)
    assert_same_bits(
        torch_qops.cast_from_block_scaled(*operand, format), tosa.cast_from_block_scaled(operand, format)
    )


@pytest.mark.parametrize("format", FLOAT_FORMATS)
@pytest.mark.parametrize(
    "geometry",
    [{}, {"pad": (1, 2, 0, 1), "stride": (2, 3)}, {"pad": (2, 0, 1, 3), "dilation": (2, 3)}],
    ids=str,
)
def test_convolution(isa, format, geometry):
    product = make_convolution([2, 6, 7, 64], [5, 3, 2, 64], (format, format), **geometry)
    product.bias = torch.randn(5)
    actual = product.run()
    assert_both_within_error_bound(product, actual, tosa.conv2d_block_scaled(product, actual.shape))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("b_batch", [1, 2])
def test_matmul(isa, format, b_batch):
    product = make_matmul([2, 9, 96], [b_batch, 17, 96], (format, format))
    product.bias = None
    actual = product.run()
    assert_both_within_error_bound(product, actual, tosa.matmul_t_block_scaled(product, actual.shape))


@pytest.mark.parametrize("format", FORMATS)
def test_cast_on_mx_types(isa, format):
    x = make_cast_input(format)
    actual = torch_qops.cast_from_block_scaled(*torch_qops.cast_to_block_scaled(x, format), format)
    assert_same_bits(actual, tosa.cast_through_mx_type(x, format))


def test_convolution_on_mx_types_with_any_two_formats(isa):
    for formats in FORMAT_PAIRS:
        geometry = {"pad": (1, 2, 0, 2), "stride": (2, 3), "dilation": (1, 2)}
        product = make_convolution([2, 6, 7, 64], [5, 3, 2, 64], formats, **geometry)
        product.bias = torch.randn(5)
        actual = product.run()
        assert_both_within_error_bound(product, actual, tosa.conv2d(product, actual.shape))


def test_matmul_on_mx_types_with_any_two_formats(isa):
    for formats in FORMAT_PAIRS:
        product = make_matmul([2, 9, 96], [random.choice([1, 2]), 17, 96], formats)
        product.bias = None
        actual = product.run()
        assert_both_within_error_bound(product, actual, tosa.matmul_t(product, actual.shape))


def test_intermediate_scale_overflow_differs():
    """The result is 32 * 448^2, but the model multiplies by 2^127 before it multiplies by 2^-127."""
    product = make_convolution([1, 1, 1, 32], [1, 1, 1, 32], E4M3)
    product.bias = torch.zeros(1)
    for operand, scale in [(product.input, 254), (product.weight, 0)]:
        operand.data.fill_(0x7E)
        operand.scale.fill_(scale)
    assert tosa.conv2d_block_scaled(product, [1, 1, 1, 1]).item() == torch.inf
    assert product.run().item() == 32 * 448**2


@pytest.mark.parametrize(("rounding", "mode"), [("half_up", "SINGLE_ROUND"), ("double", "DOUBLE_ROUND")])
@pytest.mark.parametrize("channels", [1, 37], ids=["per_tensor", "per_channel"])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(
            (s, t)
            for s in (torch.int8, torch.int16, torch.int32)
            for t in (torch.int8, torch.int16, torch.int32)
        ),
        (torch.uint8, torch.int8),
        (torch.int8, torch.uint8),
    ],
    ids=str,
)
def test_rescale(isa, source, target, channels, rounding, mode):
    # TOSA allows zero points only for 8 bits, and requires that |x| < 2^(shift - 1).
    x = make_random_integers([40, 37], source)
    zero_points = [make_random_zero_point(dtype) if dtype.itemsize == 1 else 0 for dtype in (source, target)]
    multiplier = torch.randint(2**30, 2**31, [channels], dtype=torch.int32)
    multiplier[::2] = 2**30  # A power of two makes ties.
    shift = torch.randint(32, 36, [channels], dtype=torch.int8)
    arguments = x, multiplier, shift, *zero_points, target
    assert_same_bits(
        torch_qops.rescale(*arguments, axis=-1, rounding=rounding), tosa.rescale(*arguments, mode)
    )
