"""Affine int8: single layers against the built-in operators, and `int8.convert` against other int8 models."""

import math
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn

import torch_qops
from benchmarks.harness import BenchmarkCase, Peer, Row
from benchmarks.interfaces import make_operator_call
from benchmarks.peers import torch_int8
from examples.resnet import fold_batch_norm, load_photos
from torch_qops import int8


class Convolution(NamedTuple):
    size: int
    channels: int
    filters: int
    kernel: int
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        return f"{self.size}x{self.size} {self.channels}->{self.filters} k{self.kernel} s{self.stride}"


CONVOLUTIONS = {
    "resnet 3x3": [
        *(Convolution(56 >> stage, 64 << stage, 64 << stage, 3) for stage in range(4)),
        *(Convolution(56 >> stage, 64 << stage, 128 << stage, 3, 2) for stage in range(3)),
    ],
    "resnet 1x1": [
        *(Convolution(56 >> stage, 64 << stage, 256 << stage, 1) for stage in range(4)),
        *(Convolution(56 >> stage, 256 << stage, 64 << stage, 1) for stage in range(4)),
        Convolution(28, 128, 256, 1, 2),
    ],
    "mobilenet 1x1": [
        Convolution(size, channels, filters, 1)
        for size, channels, filters in [
            (112, 32, 16), (112, 16, 96), (56, 24, 144), (56, 144, 24), (28, 32, 192),
            (14, 384, 64), (14, 96, 576), (7, 960, 160), (7, 320, 1280),
        ]
    ],
    "depthwise": [
        Convolution(size, channels, channels, kernel, stride, channels)
        for size, channels, kernel, stride in [
            (112, 32, 3, 1), (112, 96, 3, 2), (56, 144, 3, 1),
            (14, 384, 3, 1), (7, 960, 3, 1), (28, 240, 5, 1),
        ]
    ],
    "grouped": [Convolution(56, 128, 128, 3, 1, 32)],
    "stem": [Convolution(224, 3, 64, 7, 2), Convolution(224, 3, 32, 3, 2)],
}  # fmt: skip
# Rows, input channels and output channels.
LINEAR_LAYERS = [(128, 768, 768), (128, 768, 3072), (128, 3072, 768), (8, 768, 3072), (1, 2048, 1000)]
# Speed-ups: (with VNNI, without).
LAYER_GOALS = (1.2, 1.5)
DISTILBERT = "distilbert"
MODEL_GOALS = {
    "resnet18.a1_in1k": (1.0, 1.5),
    "resnet50.a1_in1k": (1.0, 1.2),
    "mobilenetv2_100": (1.0, 1.0),
    "efficientnet_b0": (1.0, 1.0),
    DISTILBERT: (1.0, 1.0),
}
BATCH_SIZES = (1, 8)
# Two quantizations of a network agree only as far as the less accurate one agrees with float32.
MODEL_TOLERANCE = 1.0
X_SCALE = 0.02
OUT_ZERO_POINT = 128


def select_goal(goals: tuple[float, float]) -> float:
    return goals[0] if "vnni" in torch_qops.isa() else goals[1]


class LayerOperands:
    """A layer's data, as plain tensors with channels last."""

    def __init__(self, x_shape: tuple[int, ...], weight_shape: tuple[int, ...]) -> None:
        filters = weight_shape[0]
        # Inputs have 7 bits, because the built-ins saturate in int16 on CPUs without VNNI.
        self.x = torch.randint(128, x_shape, dtype=torch.uint8)
        self.weight = torch.randint(-127, 128, weight_shape, dtype=torch.int8)
        self.weight_scale = (torch.rand(filters) + 0.5) / 100
        self.bias = torch.randn(filters)
        self.out_scale = 0.03 * math.prod(weight_shape[1:]) ** 0.5

    def get_arguments(self) -> tuple[Tensor, float, int, Tensor, Tensor, Tensor]:
        return self.x, X_SCALE, 3, self.weight, self.weight_scale, self.bias

    def make_quantized_tensors(self) -> tuple[Tensor, Tensor]:
        """The input and the weight in PyTorch's dimension order."""
        zero_points = torch.zeros(len(self.weight), dtype=torch.int64)
        x = torch._make_per_tensor_quantized_tensor(self.x, X_SCALE, 3)
        weight = self.weight.movedim(-1, 1).contiguous()
        weight = torch._make_per_channel_quantized_tensor(weight, self.weight_scale.double(), zero_points, 0)
        return x.permute(0, 3, 1, 2) if x.dim() == 4 else x, weight


def convert_quantized_output(result: Tensor) -> Tensor:
    return result.int_repr().movedim(1, -1)


def make_layer_peers(operator: Any, x: Tensor, pack: Callable[[], Any], out_scale: float) -> list[Peer]:
    """One peer per engine. A row's score is against the fastest."""
    goal = select_goal(LAYER_GOALS)
    return [
        Peer(
            engine,
            partial(operator, x, packed, out_scale, OUT_ZERO_POINT),
            convert_quantized_output,
            goal=goal,
        )
        for engine, packed in torch_int8.pack_for_each_engine(pack).items()
    ]


def build_convolution_case(layer: Convolution, interface: str = "function") -> BenchmarkCase:
    size, channels, filters, kernel, stride, groups = layer
    operands = LayerOperands((1, size, size, channels), (filters, kernel, kernel, channels // groups))
    x, weight = operands.make_quantized_tensors()
    strides = [stride] * 2
    padding = [kernel // 2] * 2
    call = make_operator_call(
        interface, "quantized_conv2d", *operands.get_arguments(), padding * 2, strides, [1, 1],
        operands.out_scale, OUT_ZERO_POINT, torch.uint8, groups=groups,
    )  # fmt: skip
    pack = partial(
        torch.ops.quantized.conv2d_prepack, weight, operands.bias, strides, padding, [1, 1], groups
    )
    return BenchmarkCase(call, make_layer_peers(torch.ops.quantized.conv2d.new, x, pack, operands.out_scale))


def build_linear_case(
    row_count: int, channels: int, filters: int, interface: str = "function"
) -> BenchmarkCase:
    operands = LayerOperands((row_count, channels), (filters, channels))
    x, weight = operands.make_quantized_tensors()
    output = operands.out_scale, OUT_ZERO_POINT, torch.uint8
    call = make_operator_call(interface, "quantized_linear", *operands.get_arguments(), *output)
    pack = partial(torch.ops.quantized.linear_prepack, weight, operands.bias)
    return BenchmarkCase(
        call, make_layer_peers(torch.ops.quantized.linear.default, x, pack, operands.out_scale)
    )


class TextEncoder(nn.Module):
    """DistilBERT with random weights, from token indices to hidden states."""

    def __init__(self) -> None:
        from transformers import DistilBertConfig, DistilBertModel

        super().__init__()
        self.model = DistilBertModel(DistilBertConfig())

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


@cache
def load_model(name: str) -> tuple[nn.Module, Tensor]:
    """The float model and its calibration batch. A timm name with a tag has pretrained weights."""
    if name == DISTILBERT:
        return TextEncoder().eval(), torch.randint(30000, (5, 128))
    return timm.create_model(name, pretrained="." in name).eval(), load_photos()


@cache
def convert_model(name: str) -> nn.Module:
    return int8.convert(*load_model(name), progress=False)


def make_batch(name: str, batch_size: int) -> Tensor:
    _, calibration = load_model(name)
    return calibration[torch.arange(batch_size) % len(calibration)]


def build_model_case(name: str, batch_size: int) -> BenchmarkCase:
    model, calibration = load_model(name)
    x = make_batch(name, batch_size)
    make_peer = partial(Peer, tolerance=MODEL_TOLERANCE, goal=select_goal(MODEL_GOALS[name]))
    is_text = name == DISTILBERT
    if is_text:
        peers = [make_peer("quantize_dynamic", partial(torch_int8.convert_dynamically(model), x))]
        peers.append(make_peer("float32", partial(model, x), goal=None))
    else:
        image = x.contiguous(memory_format=torch.channels_last)
        peers = [make_peer("quantize_fx", partial(torch_int8.convert_with_fx(model, calibration), image))]
        peers.append(make_peer("float32, folded", partial(fold_batch_norm(model), image), goal=None))
    if find_spec("onnxruntime") is None:
        warnings.warn("onnxruntime is not installed, so its peer is skipped", stacklevel=1)
    else:
        from benchmarks.peers import onnx_runtime_int8

        call = onnx_runtime_int8.make_call(onnx_runtime_int8.quantize_model(model, calibration, is_text), x)
        peers.append(make_peer("ONNX Runtime", call, has_own_threads=True))
    return BenchmarkCase(partial(convert_model(name), x), peers)


def build_inductor_case(name: str, batch_size: int) -> BenchmarkCase:
    x = make_batch(name, batch_size)
    call = torch_int8.compile_with_freezing(*load_model(name), x)
    peer = Peer("Inductor int8, frozen", call, tolerance=MODEL_TOLERANCE, goal=1.0)
    return BenchmarkCase(partial(convert_model(name), x), [peer])


def generate_rows(seed: int) -> Iterator[Row]:
    for group, layers in CONVOLUTIONS.items():
        for layer in layers:
            yield Row(f"int8 layer {group}", str(layer), partial(build_convolution_case, layer))
    for sizes in LINEAR_LAYERS:
        yield Row("int8 layer linear", "x".join(map(str, sizes)), partial(build_linear_case, *sizes))
    for group, build in (("int8 model", build_model_case), ("int8 inductor", build_inductor_case)):
        for batch_size in BATCH_SIZES:
            for name in MODEL_GOALS:
                yield Row(f"{group} batch {batch_size}", name, partial(build, name, batch_size))
