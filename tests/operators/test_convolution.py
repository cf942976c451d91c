"""The convolution's geometry. Formats and scales are in test_products.py."""

import dataclasses
import random

import pytest
import torch

import torch_qops
from torch_qops import reference
from torch_qops.formats import FORMATS

from .support.blocks import FLOAT_FORMATS
from .support.compare import assert_same_bits
from .support.products import COMMON_PAIRS, make_convolution
from .support.state import reseed

SAME_PADDING = (1, 1, 1, 1)
FP4 = ("mxfp4", "mxfp4")
LAYERS = {
    "wide": ([1, 30, 29, 32], [33, 3, 3, 32], {"pad": SAME_PADDING}),
    "deep": ([1, 4, 3, 544], [70, 3, 3, 544], {"pad": SAME_PADDING}),
    "batched": ([9, 5, 5, 64], [40, 3, 3, 64], {"pad": SAME_PADDING}),
    "pointwise": ([2, 7, 7, 96], [255, 1, 1, 96], {}),
    "downsampling": ([2, 14, 14, 64], [48, 1, 1, 64], {"stride": (2, 2)}),
    "strided": ([1, 16, 16, 64], [48, 3, 3, 64], {"pad": SAME_PADDING, "stride": (2, 2)}),
    "7x7": ([1, 11, 12, 32], [16, 7, 7, 32], {"pad": (3, 3, 3, 3)}),
    "dilated": ([1, 9, 13, 32], [20, 3, 3, 32], {"pad": (6, 6, 4, 4), "dilation": (6, 4)}),
    "grouped": ([2, 6, 7, 256], [40, 3, 3, 32], {"pad": SAME_PADDING, "groups": 8}),
    "one_filter": ([1, 20, 21, 64], [1, 3, 3, 64], {"pad": SAME_PADDING}),
    "one_pixel": ([1, 3, 3, 128], [130, 3, 3, 128], {}),
    "long_row": ([1, 1, 1031, 32], [5, 1, 3, 32], {"pad": (0, 0, 1, 1)}),
    "long_column": ([1, 1031, 1, 32], [5, 3, 1, 32], {"pad": (1, 1, 0, 0)}),
    "mostly_padding": ([2, 1, 2, 32], [17, 3, 3, 32], {"pad": (5, 4, 3, 6)}),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_at_every_thread_count(isa, layer):
    reseed(layer)
    input_shape, weight_shape, geometry = LAYERS[layer]
    for formats in COMMON_PAIRS:
        scales = random.choice(
            ["narrow", "narrow", "one_scale_per_row", "wide", "zero_blocks", "one_outlier"]
        )
        make_convolution(input_shape, weight_shape, formats, scales, **geometry).check_at_each_thread_count()


@pytest.mark.parametrize("format", FORMATS)
def test_nan_input_adjacent_to_padding_propagates_only_to_dependent_outputs(isa, format):
    product = make_convolution([2, 6, 7, 64], [18, 3, 3, 32], (format, format), pad=SAME_PADDING, groups=2)
    product.input.scale[0, 0, -1, 0] = product.input.scale[1, -1, 0, 1] = 255
    product.check()


@pytest.mark.parametrize("format", FORMATS)
def test_nan_input_that_the_stride_skips_does_not_propagate(isa, format):
    product = make_convolution([1, 7, 7, 32], [18, 1, 1, 32], (format, format), stride=(2, 2))
    product.input.scale[0, 1::2] = product.input.scale[0, :, 1::2] = 255
    product.check()


@pytest.mark.parametrize(
    ("input_shape", "weight_shape"),
    [
        ([0, 5, 5, 32], [4, 3, 3, 32]),
        ([2, 5, 5, 32], [0, 3, 3, 32]),
        ([2, 5, 5, 0], [4, 3, 3, 0]),
        ([2, 0, 5, 32], [4, 1, 1, 32]),
    ],
    ids=["no_images", "no_filters", "no_channels", "only_padding"],
)
@pytest.mark.parametrize("module", [torch_qops, reference], ids=["kernel", "reference"])
def test_empty_reduction_returns_the_bias(isa, module, input_shape, weight_shape):
    product = make_convolution(input_shape, weight_shape, FP4, pad=SAME_PADDING)
    sizes = [size + 3 - kernel for size, kernel in zip(input_shape[1:3], weight_shape[1:3], strict=True)]
    zeros = torch.zeros(input_shape[0], *sizes, weight_shape[0])
    bias = torch.randn(weight_shape[0])
    assert_same_bits(dataclasses.replace(product, bias=None).run(module), zeros)
    assert_same_bits(dataclasses.replace(product, bias=bias).run(module), zeros + bias)


def test_strides_and_dilations_work_up_to_the_limit(isa):
    product = make_convolution([1, 4, 5, 32], [3, 1, 1, 32], FP4, stride=(4, 5))
    largest = (2**31 - 1,) * 2
    product.assert_within_error_bound(dataclasses.replace(product, stride=largest, dilation=largest).run())
    for value in (2**31, 2**32 + 1, 2**62, 2**63 - 1):
        for name in ("stride", "dilation"):
            with pytest.raises(RuntimeError, match=f"conv2d_block_scaled: expected {name} to be at most"):
                dataclasses.replace(product, **{name: (value, value)}).run()


def test_weight_format_defaults_to_format():
    product = make_convolution([1, 4, 5, 32], [3, 3, 3, 32], ("mxfp6_e3m2", "mxfp6_e3m2"))
    assert_same_bits(dataclasses.replace(product, weight_format=None).run(), product.run())


@pytest.mark.parametrize("format", FLOAT_FORMATS)
def test_strict_changes_no_result(format):
    product = make_convolution([1, 7, 7, 32], [3, 3, 3, 32], (format, format))
    arguments = *product.input, *product.weight, torch.randn(3), [1, 1, 1, 1], [2, 3], [1, 1], format
    for module in (torch_qops, reference):
        assert_same_bits(
            module.conv2d_block_scaled(*arguments, strict=True), module.conv2d_block_scaled(*arguments)
        )


def test_scratch_memory_does_not_grow_with_taps_on_the_padding():
    """The elements are 256, so the data alone would select the split kernel, with 38 GiB of lists."""
    size = 2047
    operands = [
        torch.full(shape, byte, dtype=torch.uint8)
        for leading in ((1, 22, 22), (1, size, size))
        for shape, byte in (((*leading, 32), 0x78), ((*leading, 1), 119))
    ]
    actual = torch_qops.conv2d_block_scaled(*operands, None, [size // 2] * 4, [1, 1], [1, 1], "mxfp8_e4m3")
    assert (actual == 22 * 22 * 32).all()
