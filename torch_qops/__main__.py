"""`python -m torch_qops`: each operator, eager and compiled, beside its equivalent in PyTorch."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_qops
from torch_qops._table import format_table
from torch_qops._timing import measure_min_times

ACTIVATION_SHAPE = (1, 64, 112, 112)


class DemoCase(NamedTuple):
    name: str
    candidate: Callable[[], Tensor]
    baseline_name: str
    baseline: Callable[[], Tensor]


def make_affine_cases() -> Iterator[DemoCase]:
    x = torch.randn(ACTIVATION_SHAPE)
    qa = torch.quantize_per_tensor(x, 0.031, 128, torch.quint8)
    qb = torch.quantize_per_tensor(torch.randn_like(x), 0.027, 120, torch.quint8)
    a = qa.int_repr()
    b = qb.int_repr()
    yield DemoCase(
        "quantized_add_per_tensor",
        lambda: torch_qops.quantized_add_per_tensor(a, 0.031, 128, b, 0.027, 120, 0.047, 125),
        "quantized.add",
        lambda: torch.ops.quantized.add(qa, qb, 0.047, 125),
    )
    yield DemoCase(
        "requantize",
        lambda: torch_qops.requantize(a, 0.031, 128, 0.047, -3, torch.int8),
        "dequantize + quantize",
        lambda: torch.quantize_per_tensor(qa.dequantize(), 0.047, -3, torch.qint8),
    )
    yield DemoCase(
        "quantize",
        lambda: torch_qops.quantize(x, 0.031, 128, torch.uint8),
        "quantize_per_tensor",
        lambda: torch.quantize_per_tensor(x, 0.031, 128, torch.quint8),
    )
    yield DemoCase("dequantize", lambda: torch_qops.dequantize(a, 0.031, 128), "dequantize", qa.dequantize)


def make_conv2d_case() -> DemoCase:
    # Inputs have 7 bits, because the built-in saturates in int16 on CPUs without VNNI.
    image = torch.quantize_per_tensor(torch.rand(1, 28, 28, 128), 1 / 127, 0, torch.quint8)
    kernel = torch.quantize_per_tensor(torch.randn(128, 3, 3, 128), 0.03, 0, torch.qint8)
    x = image.int_repr()
    weight = kernel.int_repr()
    weight_scale = torch.tensor(0.03)
    packed = torch.ops.quantized.conv2d_prepack(kernel.permute(0, 3, 1, 2), None, [1, 1], [1, 1], [1, 1], 1)
    return DemoCase(
        "quantized_conv2d",
        lambda: torch_qops.quantized_conv2d(
            x, 1 / 127, 0, weight, weight_scale, None, [1, 1, 1, 1], [1, 1], [1, 1], 0.5, 128, torch.uint8
        ),
        "quantized.conv2d",
        lambda: torch.ops.quantized.conv2d(image.permute(0, 3, 1, 2), packed, 0.5, 128).permute(0, 2, 3, 1),
    )


def make_block_scaled_cases(format: str) -> Iterator[DemoCase]:
    encode = partial(torch_qops.cast_to_block_scaled, format=format)
    decode = partial(torch_qops.cast_from_block_scaled, format=format)
    image = encode(torch.randn(1, 28, 28, 128).relu())
    kernel = encode(torch.randn(128, 3, 3, 128))
    tokens = encode(torch.randn(197, 768))
    matrix = encode(torch.randn(768, 768))

    def emulate_conv2d() -> Tensor:
        input = decode(*image).permute(0, 3, 1, 2)
        weight = decode(*kernel).permute(0, 3, 1, 2)
        return F.conv2d(input, weight, padding=1).permute(0, 2, 3, 1)

    yield DemoCase(
        f"conv2d_block_scaled {format}",
        lambda: torch_qops.conv2d_block_scaled(*image, *kernel, None, [1, 1, 1, 1], [1, 1], [1, 1], format),
        "dequantize + F.conv2d",
        emulate_conv2d,
    )
    yield DemoCase(
        f"matmul_t_block_scaled {format}",
        lambda: torch_qops.matmul_t_block_scaled(*tokens, *matrix, None, format),
        "dequantize + F.linear",
        lambda: F.linear(decode(*tokens), decode(*matrix)),
    )


def format_error(actual: Tensor, expected: Tensor) -> str:
    if expected.is_quantized:
        expected = expected.int_repr()
    error = (actual.double() - expected.double()).abs().max().item()
    if error == 0:
        return "equal"
    if actual.is_floating_point():
        return f"within {error / expected.abs().max().item():.0e}"
    return f"within {error:.0f}"


def measure_row(case: DemoCase) -> list[str]:
    name, candidate, baseline_name, baseline = case
    compiled = torch.compile(candidate, fullgraph=True)
    expected = baseline()
    errors = {"eager": format_error(candidate(), expected), "compiled": format_error(compiled(), expected)}
    seconds = measure_min_times({"baseline": baseline, "eager": candidate, "compiled": compiled})
    cells = [name, baseline_name, f"{seconds['baseline'] * 1e6:.0f} us"]
    for mode, error in errors.items():
        cells += [f"{seconds['baseline'] / seconds[mode]:.1f}x", error]
    return cells


def main() -> None:
    # The baselines need PyTorch's quantized tensors, which are deprecated.
    warnings.filterwarnings("ignore", message=".*deprecated")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, one thread")
    print(f"instruction set: {torch_qops.isa()} (available: {', '.join(torch_qops.available_isas())})")
    print("Compiling and timing...\n", flush=True)
    cases = [
        *make_affine_cases(),
        make_conv2d_case(),
        *make_block_scaled_cases("mxfp8_e4m3"),
        *make_block_scaled_cases("mxfp4"),
    ]
    header = ["operator", "baseline", "time", "eager", "agreement", "compiled", "agreement"]
    print(format_table([header, *map(measure_row, cases)], "<<>>>>>"))
    print("\neager, compiled: speed-up over the baseline. Compiled calls include torch.compile's overhead.")
    print(
        "agreement: largest difference from the baseline, in integer steps or relative to the largest float."
    )


if __name__ == "__main__":
    main()
