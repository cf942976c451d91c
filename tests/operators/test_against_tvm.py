"""requantize against the formulas of TVM's `qnn.requantize`, which current releases no longer have."""

import numpy as np
import pytest
import torch

import torch_qops

from .support import exact
from .support.compare import assert_same_bits
from .support.inputs import (
    INTEGER_DTYPES,
    get_limits,
    make_edge_case_integers,
    make_random_scale,
    make_random_zero_points,
    repeat_values,
)

ROUNDINGS = {"UPWARD": "half_up", "TONEAREST": "half_away"}
COMPUTE_MODES = {"float32": "tvm_float32", "float64": "tvm_float64", "int64": "int64"}


def run_float_flow(x, ratio, in_zero_point, out_zero_point, rounding, dtype):
    values = (x.astype(dtype) - dtype(in_zero_point)) * dtype(ratio) + dtype(out_zero_point)
    if rounding == "UPWARD":
        return np.floor(values + dtype(0.5))
    fraction, integer = np.modf(values.astype(np.float64))
    return integer + np.trunc(2 * fraction)


def run_integer_flow(x, ratio, in_zero_point, out_zero_point, rounding):
    multiplier, shift = exact.quantize_multiplier(ratio)
    product = (x.astype(np.int64) - in_zero_point) * multiplier
    offset = 2 ** (shift - 1) - ((product < 0) & (rounding == "TONEAREST"))
    return ((product + offset) >> shift) + out_zero_point


def requantize_as_tvm(x, in_scale, in_zero_point, out_scale, out_zero_point, dtype, compute_dtype, rounding):
    ratio = float(np.float32(in_scale)) / float(np.float32(out_scale))
    arguments = x.numpy(), ratio, in_zero_point, out_zero_point, rounding
    if compute_dtype == "int64":
        result = run_integer_flow(*arguments)
    else:
        result = run_float_flow(*arguments, getattr(np, compute_dtype))
    return torch.from_numpy(result).double().clamp(*get_limits(dtype)).to(dtype)


@pytest.mark.parametrize("compute_dtype", COMPUTE_MODES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_requantize_per_tensor_and_per_channel(isa, compute_dtype, rounding):
    options = {"compute": COMPUTE_MODES[compute_dtype], "rounding": ROUNDINGS[rounding]}
    for source in INTEGER_DTYPES:
        x = make_edge_case_integers(source)
        for target in INTEGER_DTYPES:
            for out_scale in [1.0, 0.6, 22.0]:
                in_scales = [0.1, 0.3, 0.5, 3.0, 2.0**-25, out_scale, make_random_scale()]
                in_zero_points = make_random_zero_points([len(in_scales)], source)
                output = out_scale, make_random_zero_points([], target).item(), target
                expected_rows = []
                for parameters in zip(in_scales, in_zero_points.tolist(), strict=True):
                    expected = requantize_as_tvm(x, *parameters, *output, compute_dtype, rounding)
                    actual = torch_qops.requantize(x, *parameters, *output, **options)
                    assert_same_bits(actual, expected, f"for {source}, {parameters}, {output}")
                    expected_rows.append(expected)
                rows = x.repeat(len(in_scales), 1)
                actual = torch_qops.requantize(
                    rows, torch.tensor(in_scales), in_zero_points, *output, axis=0, **options
                )
                assert_same_bits(actual, torch.stack(expected_rows), f"for {source}, {output}")


@pytest.mark.parametrize(
    ("dtype", "rounding", "x", "in_scale", "out_scale", "out_zero_point", "expected", "other_result"),
    [
        pytest.param("float32", "half_up", 9, 0.1, 0.6, 0, 1, 2, id="one_float32_ratio"),
        pytest.param("float32", "half_away", -1, 1.0, 2.0, 1, 1, 0, id="zero_point_before_rounding"),
        pytest.param("float64", "half_up", 55, 3.0, 22.0, 0, 7, 8, id="one_float64_ratio"),
        pytest.param("float32", "half_up", 1, 0.5 - 2.0**-25, 1.0, 0, 1, 0, id="adding_a_half_rounds"),
    ],
)
def test_float_flow_differs_from_the_plain_formula(
    isa, dtype, rounding, x, in_scale, out_scale, out_zero_point, expected, other_result
):
    arguments = repeat_values([x], torch.int8), in_scale, 0, out_scale, out_zero_point, torch.int8
    assert (torch_qops.requantize(*arguments, compute=f"tvm_{dtype}", rounding=rounding) == expected).all()
    assert (torch_qops.requantize(*arguments, compute=dtype, rounding=rounding) == other_result).all()
