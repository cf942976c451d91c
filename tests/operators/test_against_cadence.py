"""The add and requantize against ExecuTorch's Cadence backend: its Python reference and its C++ formula."""

import numpy as np
import pytest
import torch

import torch_qops

from .support.compare import assert_same_bits
from .support.inputs import (
    BYTE_DTYPES,
    INTEGER_DTYPES,
    get_limits,
    make_all_pairs,
    make_edge_case_integers,
    make_random_scale,
    make_random_zero_point,
    repeat_values,
)
from .support.runtime_inputs import make_add_arguments, round_to_float32

pytest.importorskip("executorch")

from executorch.backends.cadence.aot import ref_implementations as cadence

NARROW_DTYPES = [*BYTE_DTYPES, torch.int16]


@pytest.mark.parametrize("dtype", NARROW_DTYPES, ids=str)
def test_add(isa, dtype):
    a, b = (
        make_all_pairs(dtype)
        if dtype in BYTE_DTYPES
        else (make_edge_case_integers(dtype)[:, None], make_edge_case_integers(dtype)[::9])
    )
    for scales in [
        (0.5, 0.5, 1.0),
        (0.1, 0.1, 0.2),
        *([make_random_scale(-6, -3) for _ in "abo"] for _ in range(4)),
    ]:
        arguments = make_add_arguments(a, b, scales, [make_random_zero_point(dtype) for _ in scales])
        assert_same_bits(
            torch_qops.quantized_add_per_tensor(*arguments), cadence.quantized_add_per_tensor(*arguments)
        )


def add_as_cadence_cpp(a, a_scale, a_zero_point, b, b_scale, b_zero_point, out_scale, out_zero_point):
    """The formula of the generic C++ kernel. Unlike the Python reference, it inverts a float32 scale."""
    a_values = np.float32(a_scale) * (a.float().numpy() - a_zero_point)
    b_values = np.float32(b_scale) * (b.float().numpy() - b_zero_point)
    total = np.rint((a_values + b_values) * (1 / np.float32(out_scale))) + out_zero_point
    return torch.from_numpy(total).clamp(*get_limits(a.dtype)).to(a.dtype)


@pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)
def test_cpp_add(isa, dtype):
    for out_scale in [0.001, *(make_random_scale() for _ in range(10))]:
        scales = out_scale / 2, out_scale / 2, out_scale
        zero_points = [make_random_zero_point(dtype) for _ in scales]
        *inputs, _, out_zero_point = make_add_arguments(*make_all_pairs(dtype), scales, zero_points)
        assert_same_bits(
            torch_qops.quantized_add_per_tensor(*inputs, round_to_float32(out_scale), out_zero_point),
            add_as_cadence_cpp(*inputs, out_scale, out_zero_point),
        )


def test_cpp_add_differs_from_the_python_reference():
    inputs = repeat_values([-127], torch.int8), 0.0005, 0, repeat_values([-128], torch.int8), 0.0005, 0
    assert (cadence.quantized_add_per_tensor(*inputs, 0.001, 0) == -128).all()
    assert (torch_qops.quantized_add_per_tensor(*inputs, 0.001, 0) == -128).all()
    assert (add_as_cadence_cpp(*inputs, 0.001, 0) == -127).all()
    assert (torch_qops.quantized_add_per_tensor(*inputs, round_to_float32(0.001), 0) == -127).all()


@pytest.mark.parametrize("source", INTEGER_DTYPES, ids=str)
@pytest.mark.parametrize("target", NARROW_DTYPES, ids=str)
def test_requantize(isa, source, target):
    x = make_edge_case_integers(source)
    for in_scale, out_scale in [
        (0.5, 1.0),
        (0.1, 0.2),
        *((make_random_scale(), make_random_scale()) for _ in range(6)),
    ]:
        arguments = (
            x,
            in_scale,
            make_random_zero_point(source),
            out_scale,
            make_random_zero_point(target),
            target,
        )
        assert_same_bits(torch_qops.requantize(*arguments), cadence.requantize_per_tensor(*arguments))


def test_an_int32_result_differs_because_cadence_works_in_float32():
    """Equal scales must return the input. `compute="float32"` reproduces Cadence's loss of bits."""
    x = repeat_values([2**24 + 1, -(2**30) - 1], torch.int32)
    arguments = x, 1.0, 0, 1.0, 0, torch.int32
    cadence_result = cadence.requantize_per_tensor(*arguments)
    assert (cadence_result != x).all()
    assert_same_bits(torch_qops.requantize(*arguments), x)
    assert_same_bits(torch_qops.requantize(*arguments, compute="float32"), cadence_result)
