"""The convolution and the matrix product with NVFP4 weights."""

import dataclasses
import functools
import itertools

import pytest
import torch

import torch_qops
from torch_qops import reference
from torch_qops.formats import FORMATS

from .support.blocks import (
    NVFP4_NAN_SCALE,
    Operand,
    decode_elements,
)
from .support.compare import assert_same_bits
from .support.layouts import LAYOUTS
from .support.products import make_convolution, make_matmul, make_random_convolution, make_random_matmul
from .support.state import reseed

each_activation_format = pytest.mark.parametrize("format", FORMATS)


def make_fixed_products(format, row_counts=(1, 3, 41)):
    """Matrix products and a convolution without padding."""
    formats = format, "nvfp4"
    return [
        *(make_matmul([row_count, 160], [37, 160], formats) for row_count in row_counts),
        make_convolution([1, 5, 6, 64], [38, 2, 2, 32], formats, stride=(2, 1), groups=2),
    ]


@functools.lru_cache(maxsize=len(FORMATS))
def make_geometry_products(format):
    """Cached, so that each is computed in float64 once for all instruction sets."""
    reseed(format)
    formats = format, "nvfp4"
    products = [
        *make_fixed_products(format, (1, 2, 3, 4, 5, 41)),
        *(make_matmul([row_count, 1056], [19, 1056], formats) for row_count in (1, 4, 23)),
        *(make_matmul([row_count, 96], [1, 96], formats) for row_count in (1, 50)),
        make_matmul([2, 1, 5, 96], [3, 7, 96], formats),
        make_matmul([3, 1, 32], [3, 18, 32], formats),
        make_matmul([3, 9, 64], [18, 64], formats),
        make_convolution([2, 6, 5, 64], [1, 3, 3, 64], formats, pad=(1, 1, 1, 1)),
        make_convolution([1, 1, 1, 96], [20, 1, 1, 96], formats),
        make_convolution([1, 3, 3, 32], [20, 3, 3, 32], formats),
        make_convolution([2, 6, 7, 96], [21, 3, 2, 32], formats, pad=(2, 0, 1, 3), dilation=(1, 2), groups=3),
        *(make(formats, None) for make in (make_random_convolution, make_random_matmul) for _ in range(4)),
    ]
    for product in products[::2]:
        product.weight.scale.random_(NVFP4_NAN_SCALE)
    for product in products[::3]:
        product.tensor_scale = None
    return products


@each_activation_format
def test_products_of_any_geometry(isa, format):
    for product in make_geometry_products(format):
        product.check()


@each_activation_format
def test_product_reference_is_the_float64_result_rounded_once(format):
    for product in make_geometry_products(format):
        exact, magnitude = product.exact_and_magnitude
        tolerance = 2.0**-24 * exact.abs() + 2.0**-44 * magnitude
        assert ((product.run(reference) - exact).abs() <= tolerance).all(), str(product)


@each_activation_format
def test_products_at_every_thread_count(isa, format):
    """The activations are normal values, for which mxfp8 takes the split int16 kernel."""
    for input_shape, weight_shape, make in (
        ([1, 1024], [530, 1024], make_matmul),
        ([1, 12, 12, 96], [40, 3, 3, 96], make_convolution),
    ):
        product = make(input_shape, weight_shape, (format, "nvfp4"))
        product.input = Operand(*torch_qops.cast_to_block_scaled(torch.randn(input_shape), format))
        product.check_at_each_thread_count()


@each_activation_format
@pytest.mark.parametrize("row_count", [1, 4, 23])
def test_products_with_every_scale_byte_in_isolation(isa, format, row_count):
    """One block of each weight row is not zero, so a large scale cannot mask an error in a small one."""
    for block in range(4):
        product = make_matmul([row_count, 64], [256, 64], (format, "nvfp4"))
        product.bias = None
        product.weight.view_blocks()[:, torch.arange(4) != block] = 0
        product.weight.scale[:, block] = torch.arange(256)
        product.check()


@each_activation_format
def test_largest_codes_and_scales_saturate_no_partial_sum(isa, format):
    codes = torch.arange(256, dtype=torch.uint8).unsqueeze(1)
    values = decode_elements(codes, format).sum(dim=1).nan_to_num(0, 0, 0)
    for row_count, code, weight_byte in itertools.product(
        (1, 23), (values.argmin(), values.argmax()), (0x77, 0xFF)
    ):
        product = make_matmul([row_count, 1056], [17, 1056], (format, "nvfp4"))
        product.input.data.fill_(code)
        product.weight.data.fill_(weight_byte)
        product.weight.scale.fill_(NVFP4_NAN_SCALE - 1)
        product.check()


@each_activation_format
@pytest.mark.parametrize(
    ("tensor_scale", "min_scale", "max_scale"),
    [
        (torch.tensor(0.0), 0, 254),
        (torch.tensor(1e-40), 240, 254),
        (torch.tensor(1e-40), 0, 254),
        (torch.tensor(1e-60, dtype=torch.float64), 240, 254),
        (torch.tensor(1e30), 0, 14),
        (torch.tensor(1e30), 0, 110),
        (torch.tensor(3e38), 0, 14),
        (None, 215, 218),
        (None, 20, 50),
    ],
    ids=lambda value: f"{value:.3g}" if isinstance(value, torch.Tensor) else str(value),
)
def test_products_with_extreme_tensor_and_activation_scales(isa, format, tensor_scale, min_scale, max_scale):
    for product in make_fixed_products(format):
        product.input.scale.random_(min_scale, max_scale + 1)
        product.weight.scale.random_(NVFP4_NAN_SCALE)
        dataclasses.replace(product, tensor_scale=tensor_scale, bias=None).check()


@pytest.mark.parametrize(
    ("format", "side", "field", "byte"),
    [
        *((format, "input", "scale", 255) for format in ("mxint8", "mxfp4", "mxfp8_e4m3")),
        *(("mxint8", "weight", "scale", byte) for byte in (NVFP4_NAN_SCALE, 0x80, 0xB8)),
        ("mxfp8_e4m3", "input", "data", 0x7F),
        ("mxfp8_e5m2", "input", "data", 0xFC),
    ],
)
def test_non_finite_values_reach_only_dependent_outputs(isa, format, side, field, byte):
    for product in make_fixed_products(format):
        tensor = getattr(getattr(product, side), field)
        tensor.view(-1)[torch.randint(tensor.numel(), [])] = byte
        product.check()
        product.check(reference)


def test_products_give_the_same_bits_with_native_dtypes_and_any_strides(isa):
    for product in make_fixed_products("mxint8"):
        weights = [Operand(*map(apply_layout, product.weight)) for apply_layout in LAYOUTS.values()]
        for weight in (*weights, product.weight.view_native_dtypes("nvfp4")):
            assert_same_bits(dataclasses.replace(product, weight=weight).run(), product.run())
