"""The values of quantize and dequantize. Layouts are in test_affine_layouts.py."""

import pytest
import torch

from .support.compare import assert_matches_reference
from .support.inputs import (
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    LARGE_SIZE,
    get_limits,
    make_edge_case_floats,
    make_edge_case_integers,
    make_random_bounds,
    make_random_integers,
    make_random_scale,
    make_random_scales,
    make_random_zero_point,
    make_random_zero_points,
)
from .support.runtime_inputs import make_near_ties

pytestmark = [
    pytest.mark.parametrize("float_dtype", FLOAT_DTYPES, ids=str),
    pytest.mark.parametrize("integer_dtype", INTEGER_DTYPES, ids=str),
]


@pytest.mark.parametrize("compute", [None, "onnx"])
def test_quantize(isa, float_dtype, integer_dtype, compute):
    x = make_edge_case_floats(float_dtype)

    def check_quantize(scale, zero_point, **bounds):
        assert_matches_reference("quantize", x, scale, zero_point, integer_dtype, compute=compute, **bounds)

    for scale in [1.0, 0.1, 2.0**-126, 3e38, make_random_scale()]:
        check_quantize(scale, make_random_zero_point(integer_dtype))
    for zero_point in [0, 1, *get_limits(integer_dtype)]:
        check_quantize(1.0, zero_point)
    check_quantize(0.5, 1, **make_random_bounds(integer_dtype))


def test_dequantize(isa, float_dtype, integer_dtype):
    x = make_edge_case_integers(integer_dtype)
    for scale in [1.0, 0.1, 0.0, 1e-7, 1e-42, 300.0, 3e38, 1 + 2.0**-8, 1 + 2.0**-11, make_random_scale()]:
        for zero_point in [0, make_random_zero_point(integer_dtype), *get_limits(integer_dtype)]:
            assert_matches_reference("dequantize", x, scale, zero_point, float_dtype)


def test_large_inputs(isa, float_dtype, integer_dtype):
    assert_matches_reference("quantize", torch.randn(LARGE_SIZE).to(float_dtype), 0.02, 5, integer_dtype)
    assert_matches_reference(
        "dequantize", make_random_integers([LARGE_SIZE], integer_dtype), 0.02, 5, float_dtype
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_per_channel(isa, float_dtype, integer_dtype, axis):
    shape = [37, 67]
    x = (8 * torch.randn(shape)).to(float_dtype)
    codes = make_random_integers(shape, integer_dtype)
    for scale_dtype in (torch.float32, torch.float64):
        parameters = (
            make_random_scales(shape[axis], scale_dtype),
            make_random_zero_points([shape[axis]], integer_dtype),
        )
        assert_matches_reference("quantize", x, *parameters, integer_dtype, axis=axis)
        assert_matches_reference("dequantize", codes, *parameters, float_dtype, axis=axis)


def test_onnx_division_near_ties(isa, float_dtype, integer_dtype):
    """Only near a tie does a division give another result than a multiplication by the reciprocal."""
    scales = make_random_scales([19], torch.float64)
    x = torch.stack([make_near_ties(scale.item()) for scale in scales]).to(float_dtype)
    zero_points = make_random_zero_points([19], integer_dtype)
    for values, parameters, axis in [
        (x[0].repeat(LARGE_SIZE // x.shape[1] + 1), (scales[0].item(), 5), None),
        (x, (scales, zero_points), 0),
        (x[:, ::7].T.contiguous(), (scales.float(), zero_points), 1),
        (x[:, 300:303].contiguous(), (scales[:, None], 5), None),
    ]:
        assert_matches_reference("quantize", values, *parameters, integer_dtype, axis=axis, compute="onnx")
