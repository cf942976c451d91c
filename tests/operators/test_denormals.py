"""`torch.set_flush_denormal` changes no result, and no operator changes it."""

import contextlib
import subprocess
import sys

import pytest
import torch

import torch_qops
from torch_qops import reference
from torch_qops.formats import FORMATS

from .support.blocks import CAST_DTYPES, make_exhaustive_operand, make_random_blocks
from .support.calls import ALL_KEYS, make_sample_call
from .support.compare import assert_same_bits
from .support.inputs import LARGE_SIZE, make_random_integers
from .support.products import COMMON_PAIRS, make_convolution, make_matmul
from .support.state import flush_denormals, use_thread_count

MIN_NORMAL = 2.0**-126


def is_flush_denormal_enabled():
    return (torch.tensor(MIN_NORMAL) / 2).view(torch.int32).item() == 0


def assert_independent_of_flush_denormal(run):
    """`run` takes the module whose operators it calls."""
    expected = run(reference)
    for count in (1, 2):
        with use_thread_count(count), flush_denormals():
            result = run(torch_qops)
        assert_same_bits(result, expected)


@pytest.mark.parametrize("size", [131, LARGE_SIZE])
def test_affine_operators(isa, size):
    codes = make_random_integers([size], torch.int8)
    others = make_random_integers([size], torch.int8)
    x = torch.randn(size) * MIN_NORMAL
    subnormal = torch.tensor(MIN_NORMAL / 8)
    assert_independent_of_flush_denormal(
        lambda ops: [
            ops.quantize(x, MIN_NORMAL, 0, torch.int8),
            ops.quantize(x, MIN_NORMAL, 0, torch.int32),
            ops.quantize(codes * 2e36, 2e38, 0, torch.int8),  # The reciprocal is subnormal.
            ops.dequantize(codes, MIN_NORMAL / 8, 0),
            ops.dequantize(codes, subnormal, 0, torch.bfloat16),
            ops.dequantize(codes, 2.0**-24, 0, torch.float16),
            ops.dequantize(codes, 5e-324, 0, torch.float64),
            ops.requantize(codes, MIN_NORMAL / 8, 0, MIN_NORMAL, 0, torch.int8),
            ops.requantize(codes, subnormal, 0, MIN_NORMAL, 0, torch.int8, compute="int64"),
            ops.quantized_add_per_tensor(codes, MIN_NORMAL / 8, 0, others, MIN_NORMAL / 4, 0, MIN_NORMAL, 0),
        ]
    )


@pytest.mark.parametrize("format", FORMATS)
def test_casts(isa, format):
    operand = make_exhaustive_operand(format)
    x = make_random_blocks(300, -140, -110)
    inputs = x, x.bfloat16(), make_random_blocks(300, -24, -10).half()
    assert_independent_of_flush_denormal(
        lambda ops: [part for x in inputs for part in ops.cast_to_block_scaled(x, format)]
    )
    assert_independent_of_flush_denormal(
        lambda ops: [ops.cast_from_block_scaled(*operand, format, dtype=d) for d in CAST_DTYPES]
    )


@pytest.mark.parametrize("formats", COMMON_PAIRS, ids="-".join)
@pytest.mark.parametrize("scales", ["near_underflow", "huge_by_tiny", "pruned_channels"])
def test_products(isa, formats, scales):
    for product in (
        make_matmul([1, 96], [37, 96], formats, scales),
        make_convolution([1, 9, 9, 32], [37, 3, 3, 32], formats, scales),
    ):
        product.bias = torch.randn(37) * MIN_NORMAL
        expected = product.run()
        with flush_denormals():
            result = product.run()
        assert_same_bits(result, expected)


def test_a_negative_subnormal_scale_is_still_rejected():
    scale = torch.tensor(-MIN_NORMAL / 8)
    with flush_denormals(), pytest.raises(RuntimeError, match=r"^dequantize: .*\bscale\b"):
        torch_qops.dequantize(torch.ones(3, dtype=torch.int8), scale, 0)


@pytest.mark.parametrize("flushing", [False, True])
def test_flush_denormal_setting_is_preserved(isa, flushing):
    calls = [make_sample_call(key) for key in ALL_KEYS]
    invalid_call = make_sample_call("quantize.tensor").replace(scale=torch.zeros(6))
    with flush_denormals() if flushing else contextlib.nullcontext():
        for call in calls:
            call.run()
            assert is_flush_denormal_enabled() == flushing, call.name
        with pytest.raises(RuntimeError):
            invalid_call.run()
        assert is_flush_denormal_enabled() == flushing


FIRST_PARALLEL_CALL = """
import torch, torch_qops
torch.set_num_threads(2)
tiny = torch.frombuffer(bytearray([1, 0, 0, 0] * (1 << 18)), dtype=torch.float32)
torch.set_flush_denormal(True)
torch_qops.quantize(tiny, 1.0, 0, torch.int8)
print((tiny * 2).view(torch.int32).count_nonzero().item())
"""


def test_threads_that_an_operator_starts_inherit_the_setting():
    assert subprocess.check_output([sys.executable, "-c", FIRST_PARALLEL_CALL], text=True).strip() == "0"


@pytest.mark.slow
@pytest.mark.parametrize(("compute", "dtype"), [("float64", torch.float32), ("float32", torch.float64)])
def test_integer_product_keeps_denormals_on_threads_that_flush_them(compute, dtype):
    program = f"""
import torch, torch_qops
torch.set_flush_denormal(True)
torch.set_num_threads(2)
torch.ones(10**6).add(1)  # Starts the worker threads, which inherit the mode.
x = torch.ones(512, 32, dtype=torch.int8)
y = torch_qops.quantized_linear(
    x, 1e-20, 0, x, torch.tensor([1e-20]), None, 1.0, 0, {dtype}, compute="{compute}"
)
assert y.view(torch.uint8).unflatten(1, (512, -1)).any(2).all()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
