"""Block-scaled convolution and matrix product against oneDNN's float32, whose weights are packed beforehand.

On a CPU with AVX-512, measure AVX2 with `TORCH_QOPS_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import torch_qops
from benchmarks.harness import BenchmarkCase, Peer, Row, assign_goal
from benchmarks.peers.onednn import make_int8_convolution_peer, make_onednn_peers
from benchmarks.peers.openvino_mx import make_openvino_peers
from benchmarks.peers.torchao_mx import make_emulation_peer
from benchmarks.product_case import (
    Conv,
    Formats,
    Layer,
    Matmul,
    Operand,
    ProductCase,
    encode_operand,
    permute_to_nhwc,
)

FP4 = Formats("mxfp4", "mxfp4")
INT8 = Formats("mxint8", "mxint8")
FP8 = Formats("mxfp8_e4m3", "mxfp8_e4m3")
E5M2 = Formats("mxfp8_e5m2", "mxfp8_e5m2")
NVFP4 = Formats("mxint8", "nvfp4")

# Speed-up over oneDNN's float32: (with AVX-512 VNNI and BF16, without).
GOALS = {
    FP4: (3.8, 2.9),
    Formats("mxfp6_e2m3", "mxfp6_e2m3"): (3.8, 2.1),
    INT8: (3.7, 1.7),
    Formats("mxfp6_e3m2", "mxfp6_e3m2"): (2.1, 1.7),
    FP8: (2.1, 1.4),
    E5M2: (2.1, 1.05),
    Formats("mxfp8_e4m3", "mxfp4"): (2.1, 1.4),
}
# GOALS assume x86's narrow instructions. Elsewhere, the goal is this fraction of the peak rate.
MIN_PEAK_FRACTION = 0.75
ONE_ROW_GOALS = {FP4: 6.0, INT8: 2.5, FP8: 2.5}
OPENVINO_GOAL = 2.0
# Speed of nvfp4 weights, relative to mxfp4 weights with the same input.
NVFP4_GOAL = 0.7
TWO_THREAD_GOAL = 1.7
# No data may make a product slower than this many times its usual time.
MAX_DATA_SLOWDOWN = 3

CONV_56X56 = Conv(56, 64, 64, 3)
CONV_28X28 = Conv(28, 128, 128, 3)
CONV_7X7 = Conv(7, 512, 512, 3)
ONE_ROW = Matmul(1, 4608, 3584)
# SmolLM2-135M's attention and MLP projections, for one token.
DECODE_LAYERS = [Matmul(1, 576, 192), Matmul(1, 576, 576), Matmul(1, 576, 1536), Matmul(1, 1536, 576)]
FEW_ROWS = [Matmul(rows, 768, 3072) for rows in (2, 5, 8, 16, 32, 50)]
ONE_CHANNEL: list[Layer] = [Matmul(256, 768, 1), Conv(56, 64, 1, 1), Conv(56, 64, 1, 3)]
OUTLIER_LAYER = Matmul(256, 768, 768)
# Attention's projections (one, and all three fused) and the MLP, on 197 tokens.
VIT_B = [Matmul(197, 768, 768), Matmul(197, 768, 2304), Matmul(197, 768, 3072), Matmul(197, 3072, 768)]
BFLOAT16_LAYERS: list[Layer] = [*VIT_B[:2], CONV_56X56, CONV_7X7, Conv(28, 128, 512, 1)]


def list_resnet_convolutions() -> list[Conv]:
    """The distinct convolutions of ResNet-18 and ResNet-50, without the stem."""
    layers = [Conv(56, 64, 64, 1)]
    for size, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
        layers += [
            Conv(size, width, width, 3),
            Conv(size, width, 4 * width, 1),
            Conv(size, 4 * width, width, 1),
        ]
        if width > 64:
            entry = partial(Conv, 2 * size)
            layers += [entry(width // 2, width, 3, stride=2), entry(width // 2, width, 1, stride=2)]
            layers += [
                entry(2 * width, width, 1),
                entry(width, width, 3, stride=2),
                entry(2 * width, 4 * width, 1, stride=2),
            ]
    return layers


def select_goal(goals: tuple[float, float]) -> float:
    return goals[0] if torch_qops.isa() == "avx512_vnni_bf16" else goals[1]


def build_float32_case(layer: Layer, formats: Formats) -> BenchmarkCase:
    case = ProductCase.build(layer, formats)
    max_limit_ratio = None if torch_qops.isa().startswith("avx") else 1 / MIN_PEAK_FRACTION
    return BenchmarkCase(
        case.make_call(),
        assign_goal(select_goal(GOALS[formats]), make_onednn_peers(case)),
        case.compute_limit(),
        max_limit_ratio,
    )


def build_one_row_case(formats: Formats) -> BenchmarkCase:
    case = ProductCase.build(ONE_ROW, formats)
    peers = assign_goal(ONE_ROW_GOALS[formats], make_onednn_peers(case))
    if formats == FP4:
        peers += assign_goal(OPENVINO_GOAL, make_openvino_peers(case))
    return BenchmarkCase(case.make_call(), peers, case.compute_limit())


def build_nvfp4_case(layer: Layer) -> BenchmarkCase:
    case = ProductCase.build(layer, NVFP4)
    mxfp4_case = ProductCase.build(layer, NVFP4._replace(weight="mxfp4"))
    # The tolerance covers the rounding errors of two 4-bit formats.
    mxfp4_peer = Peer("torch_qops, mxfp4 weights", mxfp4_case.make_call(), tolerance=0.3, goal=NVFP4_GOAL)
    return BenchmarkCase(case.make_call(), [mxfp4_peer, *make_onednn_peers(case)], case.compute_limit())


def build_two_thread_case(layer: Layer, formats: Formats) -> BenchmarkCase:
    case = ProductCase.build(layer, formats)
    peers = [
        Peer("one thread", case.make_call(), goal=TWO_THREAD_GOAL, threads=1),
        *make_onednn_peers(case),
    ]
    return BenchmarkCase(case.make_call(), peers, case.compute_limit())


def build_context_case(layer: Layer, formats: Formats) -> BenchmarkCase:
    """torchao's emulation, and other number formats for comparison."""
    case = ProductCase.build(layer, formats)
    peers = [
        *assign_goal(1.0, [make_emulation_peer(case)]),
        *make_onednn_peers(case),
        *make_onednn_peers(case, torch.bfloat16),
        make_int8_convolution_peer(case),
    ]
    return BenchmarkCase(case.make_call(), peers, case.compute_limit())


def build_layer_case(layer: Layer, formats: Formats, dtype: torch.dtype) -> BenchmarkCase:
    """A converted layer, which also casts its input."""
    case = ProductCase.build(layer, formats)
    peers = assign_goal(1.0, [*make_onednn_peers(case), *make_onednn_peers(case, torch.bfloat16)])
    return BenchmarkCase(case.make_module_call(dtype), peers, convert_output=permute_to_nhwc)


def fill_column(operand: Operand, value: float) -> Operand:
    return encode_operand(operand.values.index_fill(-1, torch.tensor([5]), value), operand.format)


def randomize_bytes(operand: Operand) -> Operand:
    """Includes NaN, infinity, and scales whose products overflow."""
    return operand._replace(
        data=torch.randint_like(operand.data, 256), scale=torch.randint_like(operand.scale, 256)
    )


OUTLIERS: dict[str, Callable[[Operand], Operand]] = {
    "a column of 1e10": partial(fill_column, value=1e10),
    "a column of 3e38": partial(fill_column, value=3e38),
    "a column of -inf": partial(fill_column, value=-math.inf),
    "denormal values": lambda operand: encode_operand(operand.values * 1e-39, operand.format),
    "random bytes": randomize_bytes,
}


def build_outlier_case(layer: Layer, formats: Formats, modify: Callable[[Operand], Operand]) -> BenchmarkCase:
    case = ProductCase.build(layer, formats)
    modified = replace(case, input=modify(case.input), weight=modify(case.weight))
    peer = Peer("ordinary data", case.make_call(), convert_output=None, goal=1 / MAX_DATA_SLOWDOWN)
    return BenchmarkCase(modified.make_call(), [peer])


def generate_rows(seed: int) -> Iterator[Row]:
    convolutions = [layer._replace(batch=batch) for batch in (1, 8) for layer in list_resnet_convolutions()]
    for network, layers in (("resnet", convolutions), ("vit", VIT_B)):
        for layer in layers:
            for formats in GOALS:
                yield Row(f"{network} {formats}", str(layer), partial(build_float32_case, layer, formats))
            yield Row(f"{network} {NVFP4}", str(layer), partial(build_nvfp4_case, layer))
    for group, matmuls in (("one row", [ONE_ROW]), ("decode", DECODE_LAYERS), ("few rows", FEW_ROWS)):
        for layer in matmuls:
            yield Row(f"{group} {NVFP4}", str(layer), partial(build_nvfp4_case, layer))
    for formats in (FP4, INT8, FP8):
        yield Row(f"one row {formats}", str(ONE_ROW), partial(build_one_row_case, formats))
        for layer in FEW_ROWS:
            yield Row(f"few rows {formats}", str(layer), partial(build_float32_case, layer, formats))
        for layer in BFLOAT16_LAYERS:
            yield Row(
                f"bfloat16 layer {formats}",
                str(layer),
                partial(build_layer_case, layer, formats, torch.bfloat16),
            )
        for layer in ONE_CHANNEL:
            yield Row(
                f"one channel {formats}", str(layer), partial(build_layer_case, layer, formats, torch.float32)
            )
    for formats in (FP4, INT8, FP8, E5M2, NVFP4):
        for layer in (OUTLIER_LAYER, OUTLIER_LAYER._replace(rows=1)):
            for name, modify in OUTLIERS.items():
                yield Row(
                    f"outliers {formats}",
                    f"{layer}, {name}",
                    partial(build_outlier_case, layer, formats, modify),
                )
    for formats in (FP4, FP8):
        for layer in (CONV_56X56, CONV_28X28, CONV_7X7):
            yield Row(f"context {formats}", str(layer), partial(build_context_case, layer, formats))
        for layer in (CONV_56X56, CONV_7X7):
            yield Row(
                f"scaling {formats}", str(layer), partial(build_two_thread_case, layer, formats), threads=2
            )
