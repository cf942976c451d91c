"""The demo and the first example, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_qops

pytestmark = pytest.mark.slow


def run_module(module):
    result = subprocess.run(
        [sys.executable, "-m", module], cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def parse_table_rows(output):
    """Maps the first cell of each line to the others."""
    return {name: cells for name, *cells in (re.split(r"\s{2,}", line) for line in output.splitlines())}


def parse_number(cell):
    return 0.0 if cell == "equal" else float(re.search(r"-?\d[\d.]*(e[-+]\d+)?", cell)[0])


@pytest.fixture(scope="module")
def demo():
    return run_module("torch_qops")


@pytest.fixture(scope="module")
def resnet_rows():
    for package in ("huggingface_hub", "safetensors", "skimage"):
        pytest.importorskip(package)
    return parse_table_rows(run_module("examples.resnet18_operators").stdout)


def test_demo_names_the_instruction_set_without_warnings(demo):
    assert f"instruction set: {torch_qops.isa()} " in demo.stdout
    assert "Warning" not in demo.stderr


@pytest.mark.parametrize(
    ("operator", "tolerance"),
    [
        ("quantized_add_per_tensor", 1),
        ("quantized_conv2d", 1),
        ("requantize", 1),
        ("quantize", 1),
        ("dequantize", 1e-6),
        ("conv2d_block_scaled mxfp8_e4m3", 1e-5),
        ("conv2d_block_scaled mxfp4", 1e-5),
        ("matmul_t_block_scaled mxfp8_e4m3", 1e-5),
        ("matmul_t_block_scaled mxfp4", 1e-5),
    ],
)
def test_demo_agrees_with_pytorch(demo, operator, tolerance):
    _, _, eager_speedup, eager_error, compiled_speedup, compiled_error = parse_table_rows(demo.stdout)[
        operator
    ]
    assert parse_number(eager_error) <= tolerance
    assert compiled_error == eager_error
    assert re.fullmatch(r"\d+\.\dx \d+\.\dx", f"{eager_speedup} {compiled_speedup}")


@pytest.mark.network
@pytest.mark.parametrize(
    ("format", "min_sqnr"),
    [
        ("mxint8", 22),
        ("mxfp8_e4m3", 14),
        ("mxfp8_e5m2", 8),
        ("mxfp6_e2m3", 14),
        ("mxfp6_e3m2", 8),
        ("mxfp4", 2),
    ],
)
def test_resnet_top1_class(resnet_rows, format, min_sqnr):
    prediction, _, sqnr, *_ = resnet_rows[format]
    assert prediction.endswith(" cat")
    assert parse_number(sqnr) > min_sqnr


@pytest.mark.network
@pytest.mark.parametrize("step", ["uint8 add + ReLU", "requantize to int8"])
def test_resnet_residual_stays_close_to_float(resnet_rows, step):
    sqnr, _ = resnet_rows[step]
    assert parse_number(sqnr) > 30
