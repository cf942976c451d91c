"""The values of requantize in each of its flows. Layouts are in test_affine_layouts.py."""

import itertools
import random

import pytest
import torch

import torch_qops

from .support.compare import assert_matches_reference, assert_same_bits
from .support.inputs import (
    BYTE_DTYPES,
    FLOAT_ROUNDINGS,
    INTEGER_DTYPES,
    INTEGER_ROUNDINGS,
    LARGE_SIZE,
    get_limits,
    make_all_values,
    make_edge_case_integers,
    make_random_bounds,
    make_random_integers,
    make_random_scale,
    make_random_scales,
    make_random_zero_point,
    make_random_zero_points,
)

FLOAT_MODES = [None, "float32", "float64", "tvm_float32", "tvm_float64"]
FLOWS = [
    *({"compute": compute, "rounding": rounding} for compute in FLOAT_MODES for rounding in FLOAT_ROUNDINGS),
    *({"compute": "int64", "rounding": rounding} for rounding in INTEGER_ROUNDINGS),
    {"rounding": "double"},
]
SCALES = [(1.0, 1.0), (1.0, 2.0), (0.1, 0.2), (3.0, 16.0), (4.0, 1.0), (2.0**-18, 1.0), (0.0, 1.0)]
EXTREME_SCALES = [(1e-42, 2.0**-126), (3e38, 3e38), (1e30, 1e-30), (1e-30, 1e30), (2.0**31, 1.0)]

each_source = pytest.mark.parametrize("source", INTEGER_DTYPES, ids=str)
each_target = pytest.mark.parametrize("target", INTEGER_DTYPES, ids=str)


@each_source
@each_target
def test_every_flow_per_tensor(isa, source, target):
    x = make_edge_case_integers(source)
    for flow in FLOWS:
        for in_scale, out_scale in [*SCALES, *EXTREME_SCALES, (make_random_scale(), make_random_scale())]:
            in_zero_point = random.choice([0, make_random_zero_point(source), *get_limits(source)])
            out_zero_point = random.choice([0, 1, make_random_zero_point(target), *get_limits(target)])
            bounds = random.choice([{}, {}, make_random_bounds(target)])
            parameters = in_scale, in_zero_point, out_scale, out_zero_point
            assert_matches_reference("requantize", x, *parameters, target, **flow, **bounds)


@each_source
@each_target
@pytest.mark.parametrize("axis", [0, 1])
def test_every_flow_per_channel(isa, source, target, axis):
    x = make_random_integers([19, 67], source)
    channels = [x.shape[axis]]
    for flow in FLOWS:
        # Power-of-two ratios in half of the channels make ties common.
        in_scale = make_random_scales(channels)
        out_scale = torch.where(torch.rand(channels) < 0.5, 4 * in_scale, make_random_scales(channels))
        parameters = (
            in_scale,
            make_random_zero_points(channels, source),
            out_scale,
            make_random_zero_points(channels, target),
        )
        assert_matches_reference("requantize", x, *parameters, target, axis=axis, **flow)


@each_source
@pytest.mark.parametrize("target", BYTE_DTYPES, ids=str)
def test_large_inputs(isa, source, target):
    x = make_random_integers([LARGE_SIZE], source)
    for flow in [{}, *random.sample(FLOWS, 3), {"rounding": "double"}, {"compute": "tvm_float32"}]:
        in_scale, out_scale = random.choice(
            [(0.1, 0.2), (make_random_scale(-3, 0), make_random_scale(-1, 1))]
        )
        parameters = in_scale, make_random_zero_point(source), out_scale, make_random_zero_point(target)
        assert_matches_reference("requantize", x, *parameters, target, **flow)


@pytest.mark.parametrize("rounding", INTEGER_ROUNDINGS)
def test_integer_flow_is_rescale_by_the_ratio_of_float32_scales(isa, rounding):
    x = make_edge_case_integers(torch.int32)
    for _ in range(10):
        scales = make_random_scale(), make_random_scale()
        in_scale, out_scale = torch.tensor(scales, dtype=torch.float32).double()
        multiplier, shift = torch_qops.quantize_multiplier(in_scale / out_scale)
        assert_same_bits(
            torch_qops.requantize(
                x, scales[0], 5, scales[1], -7, torch.int32, compute="int64", rounding=rounding
            ),
            torch_qops.rescale(x, multiplier, shift, 5, -7, torch.int32, rounding=rounding),
        )


@pytest.mark.parametrize("source", BYTE_DTYPES, ids=str)
@pytest.mark.parametrize("target", BYTE_DTYPES, ids=str)
def test_byte_mappings(isa, source, target):
    """Round scales give ties, which need the nibble mapping or the corrected linear one."""
    x = make_all_values(source).repeat(9)
    round_scales = itertools.product([0.01, 0.025, 0.03, 0.05, 0.1, 0.125, 0.2, 1.0], repeat=2)
    random_pairs = [(make_random_scale(), make_random_scale()) for _ in range(40)]
    for in_scale, out_scale in [*round_scales, *random_pairs, *SCALES, *EXTREME_SCALES, (63.0, 1.0)]:
        centers = [sum(get_limits(dtype)) // 2 + random.randint(-3, 3) for dtype in (source, target)]
        zero_points = random.choice(
            [centers, [make_random_zero_point(source), make_random_zero_point(target)]]
        )
        options = random.choice([{}, *FLOWS]) | random.choice([{}, {}, make_random_bounds(target)])
        parameters = in_scale, zero_points[0], out_scale, zero_points[1]
        assert_matches_reference("requantize", x, *parameters, target, **options)


@pytest.mark.parametrize("rounding", INTEGER_ROUNDINGS)
@pytest.mark.parametrize("shape", [(40, 1100), (300, 70), (6000, 3), (150, 130, 35)], ids=str)
def test_integer_flow_with_scales_on_different_axes(isa, rounding, shape):
    trailing = [1] * (len(shape) - 2)
    row_shape = [shape[0], 1, *trailing]
    column_shape = [1, shape[1], *trailing]
    x = make_random_integers(shape, torch.int16)
    in_scale = make_random_scales(column_shape)
    out_scale = make_random_scales(row_shape)
    zero_points = (
        make_random_zero_points(row_shape, torch.int8),
        make_random_zero_points(column_shape, torch.int8),
    )
    parameters = in_scale, zero_points[0], out_scale, zero_points[1]
    assert_matches_reference("requantize", x, *parameters, torch.int16, compute="int64", rounding=rounding)
    multiplier = torch_qops.quantize_multiplier(in_scale)[0]
    shift = torch.randint(28, 40, row_shape, dtype=torch.int8)
    assert_matches_reference("rescale", x, multiplier, shift, 1, -5, torch.int16, rounding=rounding)
