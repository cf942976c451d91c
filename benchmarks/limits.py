"""Hardware limits: the time to move an operator's bytes, or to issue its multiplications."""

import ctypes
import os
import platform
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

import torch_qops
from benchmarks.harness import Call, select_fastest_call
from torch_qops._timing import measure_min_times

# An operator that takes at most this many times the memory baseline is memory-bound.
MAX_LIMIT_RATIO = 1.25

_IS_ARM = platform.machine() in ("aarch64", "arm64")
_PROBE_FLAGS = {
    "scalar": ["-DVECTOR_BYTES=16"],
    "avx2": ["-DVECTOR_BYTES=32", "-mavx2", "-mfma"],
    "avx_vnni": ["-DVECTOR_BYTES=32", "-mavx2", "-mfma", "-mavxvnni"],
    "avx512": ["-DVECTOR_BYTES=64", "-mavx512f", "-mavx512bw"],
    "avx512_vnni": ["-DVECTOR_BYTES=64", "-mavx512f", "-mavx512bw", "-mavx512vnni"],
    "avx512_vnni_bf16": ["-DVECTOR_BYTES=64", "-mavx512f", "-mavx512bw", "-mavx512vnni", "-mavx512bf16"],
    "neon": ["-DVECTOR_BYTES=16"],
    "neon_bf16": ["-DVECTOR_BYTES=16"],
}
_PROBE_STEPS = 50_000

# The formats whose elements are exact in each narrow arithmetic.
_FOUR_BIT_FORMATS = {"mxfp4", "nvfp4"}
_FITS_7_BITS = _FOUR_BIT_FORMATS | {"mxfp6_e2m3"}
_FITS_INT8 = _FITS_7_BITS | {"mxint8"}


def make_memory_baseline(
    operands: Sequence[Tensor],
    output_bytes: int,
    *,
    equivalent_call: Call | None = None,
    reuse_output: bool = False,
) -> Call:
    """The fastest torch call that reads `operands` and writes an output, allocated unless `reuse_output`.

    `equivalent_call` is a single operator that moves the same bytes. It overlaps reads with writes,
    but not every such operator is vectorized, so it competes with a sum followed by a fill.
    """
    source = torch.ones(sum(operand.nbytes for operand in operands) // 4)
    word_count = output_bytes // 4
    output = torch.empty(word_count)

    def read_then_write() -> None:
        source.sum()
        (output if reuse_output else torch.empty(word_count)).fill_(1)

    return select_fastest_call(equivalent_call, read_then_write) if equivalent_call else read_then_write


@cache
def _build_probe_library() -> ctypes.CDLL:
    flags = _PROBE_FLAGS[torch_qops.isa()] + (["-march=armv8.2-a+dotprod"] if _IS_ARM else [])
    source = Path(__file__).with_name("peak.cpp")
    with tempfile.TemporaryDirectory() as build_directory:
        library = Path(build_directory, "peak.so")
        compiler = os.environ.get("CXX", "c++").split()
        subprocess.run(
            [*compiler, "-std=c++17", "-O3", "-shared", "-fPIC", *flags, source, "-o", library], check=True
        )
        return ctypes.CDLL(str(library))


def measure_peak_rate(instruction: str) -> float:
    """Multiply-accumulates per second on one core."""
    probe = getattr(_build_probe_library(), instruction)
    probe.argtypes = [ctypes.c_long]
    probe.restype = ctypes.c_long
    run_probe = partial(probe, _PROBE_STEPS)
    return run_probe() / measure_min_times({instruction: run_probe}, rounds=2)[instruction]


def _select_multiply_instruction(formats: set[str]) -> str:
    isa = torch_qops.isa()
    if _IS_ARM:
        return "sdot" if isa.startswith("neon") and formats <= _FITS_INT8 else "fmla"
    if isa == "scalar":
        return "mulps"
    if "vnni" in isa and formats <= _FITS_INT8:
        return "vpdpbusd"
    if "bf16" in isa:
        return "vdpbf16ps"
    if formats <= _FITS_7_BITS or (formats <= _FITS_INT8 and formats & _FOUR_BIT_FORMATS):
        return "vpmaddubsw"
    return "vpmaddwd"


def compute_product_limit(
    multiplication_count: int, formats: set[str], memory_baseline: Call
) -> Call | float:
    """The instruction peak on every thread, or `memory_baseline` if that takes longer."""
    rate = measure_peak_rate(_select_multiply_instruction(formats)) * torch.get_num_threads()
    seconds = multiplication_count / rate
    baseline_seconds = measure_min_times({"baseline": memory_baseline}, rounds=1)["baseline"]
    return seconds if seconds > baseline_seconds else memory_baseline
