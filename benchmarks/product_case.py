"""One convolution or matrix product with realistic data, in a form that every implementation can run."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_qops
from benchmarks import limits
from benchmarks.harness import Call
from benchmarks.interfaces import make_compiled_call, make_exported_call, make_operator_call
from torch_qops import mx
from torch_qops.formats import BLOCK_SIZE, WEIGHT_FORMATS

# As in pretrained networks, where pruned channels decay to about 2^-74 and ReLU zeroes whole blocks.
_PRUNED_CHANNEL_FRACTION = 0.03
_PRUNED_CHANNEL_SCALE = 2.0**-74
_ZERO_BLOCK_FRACTION = 0.05


def permute_to_nchw(x: Tensor) -> Tensor:
    """PyTorch's view of an NHWC tensor. A matrix is the same in both."""
    return x.movedim(-1, 1)


def permute_to_nhwc(x: Tensor) -> Tensor:
    return x.movedim(1, -1)


class Conv(NamedTuple):
    """A square convolution, padded to keep the size at stride 1."""

    size: int
    in_channels: int
    out_channels: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    batch: int = 1

    def __str__(self) -> str:
        shape = f"{self.batch}x{self.size}x{self.size}x{self.in_channels}>{self.out_channels} k{self.kernel}"
        options = {"s": self.stride, "d": self.dilation, "g": self.groups}
        return shape + "".join(f" {letter}{value}" for letter, value in options.items() if value > 1)

    @property
    def padding(self) -> int:
        return self.kernel // 2 * self.dilation

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, self.size, self.size, self.in_channels

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.kernel, self.kernel, self.in_channels // self.groups

    @property
    def multiplication_count(self) -> int:
        """Without the taps that fall on padding, which a kernel may skip."""
        taps_per_axis = sum(
            0 <= start + tap * self.dilation - self.padding < self.size
            for start in range(0, self.size, self.stride)
            for tap in range(self.kernel)
        )
        return self.batch * taps_per_axis**2 * self.out_channels * self.in_channels // self.groups

    def run_float(self, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        geometry = self.stride, self.padding, self.dilation, self.groups
        return permute_to_nhwc(F.conv2d(permute_to_nchw(input), permute_to_nchw(weight), bias, *geometry))

    def make_module(self) -> nn.Conv2d:
        geometry = self.kernel, self.stride, self.padding, self.dilation, self.groups
        return nn.Conv2d(self.in_channels, self.out_channels, *geometry)


class Matmul(NamedTuple):
    rows: int
    in_channels: int
    out_channels: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.in_channels}>{self.out_channels}"

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.rows, self.in_channels

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels

    @property
    def multiplication_count(self) -> int:
        return self.rows * self.in_channels * self.out_channels

    def run_float(self, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(input, weight, bias)

    def make_module(self) -> nn.Linear:
        return nn.Linear(self.in_channels, self.out_channels)


Layer = Conv | Matmul


class Formats(NamedTuple):
    input: str
    weight: str

    def __str__(self) -> str:
        return self.input if self.input == self.weight else f"{self.input}*{self.weight}"


class Operand(NamedTuple):
    data: Tensor
    scale: Tensor
    format: str
    #: The decoded float32 values: the peers' operand.
    values: Tensor
    tensor_scale: Tensor | None


def select_tensor_scale(x: Tensor, format: str) -> Tensor | None:
    return torch_qops.compute_tensor_scale(x) if WEIGHT_FORMATS[format].has_tensor_scale else None


def encode_operand(x: Tensor, format: str) -> Operand:
    tensor_scale = select_tensor_scale(x, format)
    data, scale = torch_qops.cast_to_block_scaled(x, format, tensor_scale=tensor_scale)
    values = torch_qops.cast_from_block_scaled(data, scale, format, tensor_scale=tensor_scale)
    return Operand(data, scale, format, values, tensor_scale)


def _make_scaled_gaussian(shape: tuple[int, ...], scale_rank: int) -> Tensor:
    """A log-normal magnitude for each index of the first `scale_rank` axes."""
    scale_shape = shape[:scale_rank] + (1,) * (len(shape) - scale_rank)
    return torch.randn(shape).mul_(torch.randn(scale_shape).mul(0.5).exp())


def make_activations(shape: tuple[int, ...]) -> Tensor:
    x = _make_scaled_gaussian(shape, len(shape) - 1).relu_()
    blocks = x.view(-1, BLOCK_SIZE)
    blocks[torch.rand(len(blocks)) < _ZERO_BLOCK_FRACTION] = 0
    return x


def _make_weights(shape: tuple[int, ...]) -> Tensor:
    weight = _make_scaled_gaussian(shape, 1).mul_(0.05)
    weight[torch.rand(len(weight)) < _PRUNED_CHANNEL_FRACTION] *= _PRUNED_CHANNEL_SCALE
    return weight


@lru_cache(maxsize=1)  # Consecutive rows run one layer in each format.
def _make_float_operands(layer: Layer) -> tuple[Tensor, Tensor, Tensor]:
    return (
        make_activations(layer.input_shape),
        _make_weights(layer.weight_shape),
        torch.randn(layer.out_channels),
    )


@dataclass(frozen=True)
class ProductCase:
    layer: Layer
    input: Operand
    weight: Operand
    bias: Tensor

    @classmethod
    def build(cls, layer: Layer, formats: Formats) -> ProductCase:
        input, weight, bias = _make_float_operands(layer)
        return cls(layer, encode_operand(input, formats.input), encode_operand(weight, formats.weight), bias)

    def make_call(self, interface: str = "function") -> Call:
        layer = self.layer
        input = self.input
        weight = self.weight
        operands = input.data, input.scale, weight.data, weight.scale, self.bias
        if isinstance(layer, Matmul):
            return make_operator_call(
                interface,
                "matmul_t_block_scaled",
                *operands,
                input.format,
                b_format=weight.format,
                b_tensor_scale=weight.tensor_scale,
            )
        geometry = [layer.padding] * 4, [layer.stride] * 2, [layer.dilation] * 2
        return make_operator_call(
            interface,
            "conv2d_block_scaled",
            *operands,
            *geometry,
            input.format,
            weight_format=weight.format,
            groups=layer.groups,
            weight_tensor_scale=weight.tensor_scale,
        )

    def make_module_call(self, dtype: torch.dtype, interface: str = "eager") -> Call:
        """A converted layer on float input, which it casts itself. The result has its channels first."""
        module = self.layer.make_module()
        module.load_state_dict({"weight": permute_to_nchw(self.weight.values), "bias": self.bias})
        converted = mx.convert(module.eval(), self.weight.format, self.input.format)
        input = permute_to_nchw(self.input.values.to(dtype))
        if interface == "eager":
            return partial(converted, input)
        return (make_compiled_call if interface == "compiled" else make_exported_call)(converted, input)

    def compute_limit(self) -> Call | float:
        layer = self.layer
        input = self.input
        weight = self.weight
        accessed_data = input.data
        if isinstance(layer, Conv) and layer.kernel == 1:
            accessed_data = accessed_data[:, :: layer.stride, :: layer.stride]
        memory_baseline = limits.make_memory_baseline(
            [accessed_data, input.scale, weight.data, weight.scale], self.make_call()().nbytes
        )
        return limits.compute_product_limit(
            layer.multiplication_count, {input.format, weight.format}, memory_baseline
        )
