"""The matrix product's geometry. Formats and scales are in test_products.py."""

import dataclasses
import random

import pytest
import torch

import torch_qops
from torch_qops import reference

from .support.blocks import Operand
from .support.compare import assert_same_bits
from .support.products import COMMON_PAIRS, make_matmul
from .support.scale_ranges import SCALE_RANGES
from .support.state import reseed

each_common_pair = pytest.mark.parametrize("formats", COMMON_PAIRS, ids="-".join)
each_module = pytest.mark.parametrize("module", [torch_qops, reference], ids=["kernel", "reference"])
MIXED = ("mxfp8_e4m3", "mxfp4")


@each_common_pair
def test_one_to_twenty_rows(isa, formats):
    reseed(formats)
    for rows in range(1, 21):
        channels = 32 * random.randint(1, 20)
        make_matmul([rows, channels], [random.randint(1, 70), channels], formats).check()


@each_common_pair
def test_few_rows_at_every_scale_range(isa, formats):
    for scales in SCALE_RANGES:
        for rows in (1, 4):
            make_matmul([rows, 608], [21, 608], formats, scales).check()


@each_common_pair
def test_columns_around_tile_widths(isa, formats):
    for columns in (1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 129):
        make_matmul([25, 64], [columns, 64], formats).check()


@each_common_pair
@pytest.mark.parametrize(
    ("rows", "columns", "channels"),
    [(1, 515, 1056), (5, 259, 544), (197, 100, 192), (1030, 3, 64), (1, 9, 16416), (23, 19, 8224)],
    ids=["one_row", "few_rows", "many_rows", "tall", "one_long_row", "long_rows"],
)
def test_large_products_at_every_thread_count(isa, formats, rows, columns, channels):
    reseed(formats, rows, columns)
    scales = random.choice(["narrow", "one_scale_per_row", "wide", "zero_blocks", "one_outlier"])
    make_matmul([rows, channels], [columns, channels], formats, scales).check_at_each_thread_count()


@each_module
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [
        ([3], []),
        ([], [3]),
        ([3], [3]),
        ([1], [3]),
        ([2, 1], [3]),
        ([2, 3], [2, 1]),
        ([2, 1, 3], [1, 4, 1]),
        ([0], [1]),
    ],
    ids=str,
)
def test_leading_sizes_broadcast(isa, module, a_batch, b_batch):
    for rows in (1, 13):
        make_matmul([*a_batch, rows, 64], [*b_batch, 18, 64], MIXED).check(module)


def test_expanded_operands(isa):
    product = make_matmul([1, 1, 64], [1, 18, 64], MIXED)
    product.input = Operand(*(tensor.expand(3, 9, -1) for tensor in product.input))
    product.weight = Operand(*(tensor.expand(3, -1, -1) for tensor in product.weight))
    product.check()


def test_an_expanded_batch_is_not_copied():
    product = make_matmul([1, 8, 1024], [1, 2, 1024], MIXED)
    expected = product.run().expand(50, -1, -1)
    product.input = Operand(*(tensor.expand(50, -1, -1) for tensor in product.input))
    product.weight = Operand(*(tensor.expand(50, -1, -1) for tensor in product.weight))
    with torch.profiler.profile() as profile:
        assert_same_bits(product.run(), expected)
    assert "aten::contiguous" not in {event.name for event in profile.events()}


@each_module
@pytest.mark.parametrize(("rows", "columns", "channels"), [(0, 4, 32), (3, 0, 32), (3, 4, 0), (1, 4, 0)])
def test_empty_reduction_returns_the_bias(isa, module, rows, columns, channels):
    product = make_matmul([rows, channels], [columns, channels], MIXED)
    zeros = torch.zeros(rows, columns)
    bias = torch.randn(columns)
    assert_same_bits(dataclasses.replace(product, bias=None).run(module), zeros)
    assert_same_bits(dataclasses.replace(product, bias=bias).run(module), zeros + bias)


def test_b_format_defaults_to_format():
    product = make_matmul([3, 32], [4, 32], ("mxfp6_e3m2", "mxfp6_e3m2"))
    assert_same_bits(dataclasses.replace(product, weight_format=None).run(), product.run())
