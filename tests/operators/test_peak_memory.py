"""At ten times the usual size, a call needs no more memory than its larger result."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_qops

pytestmark = pytest.mark.slow

PROCESS_DIRECTORY = Path("/proc/self")
MAX_OVERHEAD_BYTES = 2**20  # The smallest full-size temporary would be 7.7 MiB.


def make_calls(batch):
    format = "mxfp8_e4m3"
    x = torch.randn(batch, 56, 56, 256)
    codes = torch_qops.quantize(x, 0.05, 0, torch.int8)
    image = torch_qops.cast_to_block_scaled(x, format)
    weight = torch_qops.cast_to_block_scaled(torch.randn(64, 3, 3, 256), format)
    matrices = [part.flatten(0, 2) for part in (*image, *weight)]
    rows = codes.view(-1, 256)
    scales = torch.rand(1, 256) + 0.1, 0, torch.rand(len(rows), 1) + 0.1, 0
    return {
        "requantize, two axes": lambda: torch_qops.requantize(rows, *scales, torch.int8, compute="int64"),
        "add": lambda: torch_qops.quantized_add_per_tensor(codes, 0.05, 0, codes[0, 0, 0], 0.03, 0, 0.1, 0),
        "requantize": lambda: torch_qops.requantize(codes, 0.1, 0, 0.3, 3, torch.uint8, compute="int64"),
        "quantize": lambda: torch_qops.quantize(x, 0.05, 0, torch.int8),
        "dequantize": lambda: torch_qops.dequantize(codes, 0.05, 0),
        "to MX": lambda: torch_qops.cast_to_block_scaled(x, format)[0],
        "from MX": lambda: torch_qops.cast_from_block_scaled(*image, format),
        "conv2d": lambda: torch_qops.conv2d_block_scaled(
            *image, *weight, None, [1, 1, 1, 1], [1, 1], [1, 1], format
        ),
        "matmul": lambda: torch_qops.matmul_t_block_scaled(*matrices, None, format),
    }


def get_peak_resident_bytes():
    return int(re.search(r"VmHWM:\s*(\d+) kB", (PROCESS_DIRECTORY / "status").read_text())[1]) * 1024


def check_memory_growth():
    warmup_calls = make_calls(1)
    for name, large_call in make_calls(10).items():
        warmup_calls[name]()
        (PROCESS_DIRECTORY / "clear_refs").write_text("5")  # Resets the peak.
        before = get_peak_resident_bytes()
        result = large_call()
        overhead_bytes = get_peak_resident_bytes() - before - result.nbytes
        assert overhead_bytes < MAX_OVERHEAD_BYTES, (
            f"{name} took {overhead_bytes} bytes in addition to its result"
        )
        del result


@pytest.mark.skipif(not (PROCESS_DIRECTORY / "clear_refs").exists(), reason="needs /proc")
def test_only_the_result_grows_with_the_batch():
    # Without the threshold, malloc would serve a temporary from freed memory that is still resident.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    check_memory_growth()
