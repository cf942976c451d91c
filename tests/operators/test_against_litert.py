"""The affine operators against LiteRT's reference kernels, optimized kernels and XNNPACK delegate."""

import math
import signal
import subprocess
import sys

import pytest
import torch

import torch_qops

from .support.compare import assert_same_bits
from .support.inputs import (
    BYTE_DTYPES,
    make_all_pairs,
    make_all_values,
    make_edge_case_integers,
    make_random_scale,
    make_random_zero_point,
    repeat_values,
)
from .support.runtime_inputs import make_add_arguments, make_add_scales, make_near_ties, round_to_float32

pytest.importorskip("ai_edge_litert")

from .support.litert import Model, Operand

ADD_KERNELS = {"xnnpack": "xnnpack", "litert": "reference"}
each_byte_dtype = pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)


def make_add_model(a, a_scale, a_zero_point, b, b_scale, b_zero_point, out_scale, out_zero_point):
    inputs = [Operand(a, a_scale, a_zero_point), Operand(b, b_scale, b_zero_point)]
    return Model("ADD", inputs, out_scale, out_zero_point, a.dtype, options=("AddOptions", {}))


@each_byte_dtype
@pytest.mark.parametrize(("compute", "kernels"), ADD_KERNELS.items())
def test_add(isa, dtype, compute, kernels):
    values = make_all_values(dtype)
    for scales in make_add_scales(compute, 10):
        for a, b in [make_all_pairs(dtype), (values[:, None], values)]:
            arguments = make_add_arguments(a, b, scales, [make_random_zero_point(dtype) for _ in range(3)])
            actual = torch_qops.quantized_add_per_tensor(*arguments, compute=compute)
            assert_same_bits(actual, make_add_model(*arguments).run(kernels), f"for scales {scales}")


@pytest.mark.parametrize(
    ("compute", "a", "expected", "float_result"),
    [("xnnpack", -127, -127, -128), ("litert", -125, -127, -126)],
)
def test_add_rounds_a_tie_unlike_the_float_formula(compute, a, expected, float_result):
    operands = repeat_values([a], torch.int8), repeat_values([-128], torch.int8)
    arguments = make_add_arguments(*operands, (0.5, 0.5, 1.0))
    assert (make_add_model(*arguments).run(ADD_KERNELS[compute]) == expected).all()
    assert (torch_qops.quantized_add_per_tensor(*arguments, compute=compute) == expected).all()
    assert (torch_qops.quantized_add_per_tensor(*arguments) == float_result).all()


@each_byte_dtype
def test_optimized_add_is_within_one(dtype):
    for _ in range(20):
        scales = [make_random_scale(-6, -2) for _ in range(3)]
        zero_points = [make_random_zero_point(dtype) for _ in range(3)]
        arguments = make_add_arguments(*make_all_pairs(dtype), scales, zero_points)
        actual = torch_qops.quantized_add_per_tensor(*arguments, compute="litert")
        assert (actual.int() - make_add_model(*arguments).run("optimized")).abs().max() <= 1


@pytest.mark.parametrize("ratio", [2.0**-10 * (1 - 2.0**-24), 2.0**8])
def test_add_rejects_the_ratios_that_xnnpack_rejects(ratio):
    x = make_all_values(torch.int8)
    for name, scales in [("a_scale", (ratio, 1.0, 1.0)), ("b_scale", (1.0, ratio, 1.0))]:
        arguments = make_add_arguments(x, x, scales)
        assert not make_add_model(*arguments).is_accepted_by_xnnpack()
        with pytest.raises(RuntimeError, match=name):
            torch_qops.quantized_add_per_tensor(*arguments, compute="xnnpack")


PREPARE_MODEL = """
import resource, sys
from ai_edge_litert.interpreter import Interpreter, OpResolverType
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resolver = OpResolverType.BUILTIN_REF
Interpreter(model_content=sys.stdin.buffer.read(), experimental_op_resolver_type=resolver).allocate_tensors()
"""


@pytest.mark.parametrize("a_scale", [0.0, 2.0**19])
def test_add_rejects_the_scales_on_which_litert_aborts(a_scale):
    x = make_all_values(torch.int8)
    arguments = make_add_arguments(x, x, (a_scale, 1.0, 1.0))
    command = [sys.executable, "-c", PREPARE_MODEL]
    process = subprocess.run(command, input=make_add_model(*arguments).content, timeout=120)
    assert process.returncode == -signal.SIGABRT
    with pytest.raises(RuntimeError, match="a_scale"):
        torch_qops.quantized_add_per_tensor(*arguments, compute="litert")


def run_litert_requantize(kernels, x, in_scale, in_zero_point, out_scale, out_zero_point, dtype):
    model = Model("QUANTIZE", [Operand(x, in_scale, in_zero_point)], out_scale, out_zero_point, dtype)
    return model.run(kernels)


def generate_requantize_arguments(x, target):
    random_scales = [(make_random_scale(-7, 0), make_random_scale(-7, 0)) for _ in range(30)]
    for in_scale, out_scale in [(1.0, 4.0), (0.1, 0.2), (1.0, 256.0), (128.0, 1.0), *random_scales]:
        # LiteRT allows zero points only for 8 bits.
        in_zero_point, out_zero_point = (
            make_random_zero_point(dtype) if dtype in BYTE_DTYPES else 0 for dtype in (x.dtype, target)
        )
        yield x, in_scale, in_zero_point, out_scale, out_zero_point, target


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *((source, target) for source in [*BYTE_DTYPES, torch.int16] for target in (torch.int8, torch.int16)),
        (torch.int8, torch.uint8),
        (torch.uint8, torch.uint8),
        (torch.int16, torch.int32),
        (torch.int32, torch.int8),
    ],
    ids=str,
)
def test_reference_requantize(isa, source, target):
    # LiteRT's left shift wraps around in int32, so the inputs stay small enough for a ratio of 128.
    x = make_edge_case_integers(source).long().clamp(-(2**22), 2**22).to(source)
    for arguments in generate_requantize_arguments(x, target):
        actual = torch_qops.requantize(*arguments, rounding="double")
        assert_same_bits(actual, run_litert_requantize("reference", *arguments), f"for {arguments[1:]}")


def test_reference_requantize_wraps_where_requantize_saturates():
    arguments = repeat_values([2**30], torch.int32), 4.0, 0, 1.0, 0, torch.int8
    assert (run_litert_requantize("reference", *arguments) == 0).all()
    assert (torch_qops.requantize(*arguments, rounding="double") == 127).all()


@each_byte_dtype
def test_xnnpack_requantize(isa, dtype):
    for arguments in generate_requantize_arguments(make_all_values(dtype), dtype):
        x, in_scale, in_zero_point, out_scale, out_zero_point, _ = arguments
        ratio = round_to_float32(round_to_float32(in_scale) / round_to_float32(out_scale))
        shift = 15 - max(math.frexp(ratio)[1], 0)
        multiplier = torch.tensor(round(ratio * 2**shift), dtype=torch.int32)
        actual = torch_qops.rescale(
            x, multiplier, torch.tensor(shift, dtype=torch.int8), in_zero_point, out_zero_point, dtype
        )
        assert_same_bits(actual, run_litert_requantize("xnnpack", *arguments), f"for {arguments[1:]}")


def test_each_kernel_set_requantizes_differently():
    """The optimized kernels process 16 elements at a time, and the remainder as the reference kernels do."""
    arguments = repeat_values([1, 5, -2], torch.int8, 17), 1.0, 0, 4.0, 0, torch.int8
    assert run_litert_requantize("reference", *arguments).tolist() == [1, 2, -1] * 17
    assert run_litert_requantize("optimized", *arguments).tolist() == [1, 2, 0] * 16 + [1, 2, -1]
    assert run_litert_requantize("xnnpack", *arguments).tolist() == [0, 1, 0] * 17
    assert torch_qops.requantize(*arguments, rounding="double").tolist() == [1, 2, -1] * 17


@each_byte_dtype
def test_optimized_requantize_is_within_one(dtype):
    for arguments in generate_requantize_arguments(make_all_values(dtype), dtype):
        actual = torch_qops.requantize(*arguments, rounding="double")
        assert (actual.int() - run_litert_requantize("optimized", *arguments)).abs().max() <= 1


@each_byte_dtype
def test_xnnpack_quantize(isa, dtype):
    for _ in range(20):
        scale = round_to_float32(make_random_scale())
        zero_point = make_random_zero_point(dtype)
        x = make_near_ties(scale)
        expected = Model("QUANTIZE", [Operand(x)], scale, zero_point, dtype).run("xnnpack")
        assert_same_bits(torch_qops.quantize(x, scale, zero_point, dtype), expected)
