"""Convolutions and matrix product test cases, with their float64 results and the documented error bound."""

import itertools
import math
import random
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F

import torch_qops
from torch_qops.formats import FORMATS, WEIGHT_FORMATS

from .blocks import Operand, make_random_operand, make_tensor_scale
from .compare import assert_same_bits
from .scale_ranges import SCALE_RANGES
from .state import run_at_each_thread_count

FORMAT_PAIRS = list(itertools.product(FORMATS, repeat=2))
COMMON_PAIRS = [*((format, format) for format in FORMATS), ("mxfp8_e4m3", "mxfp4")]


@dataclass
class Product:
    input: Operand
    weight: Operand
    bias: torch.Tensor | None
    format: str
    weight_format: str
    tensor_scale: torch.Tensor | None = field(default=None, kw_only=True)

    @cached_property
    def exact_and_magnitude(self):
        """Each output, and the sum of the magnitudes of its terms."""
        x = self.input.decode_values(self.format)
        w = self.weight.decode_values(self.weight_format)
        w = w if self.tensor_scale is None else w * self.tensor_scale.item()
        bias = torch.zeros(1, dtype=torch.float64) if self.bias is None else self.bias.double()
        return self.compute_float64(x, w) + bias, self.compute_float64(x.abs(), w.abs()) + bias.abs()

    def assert_within_error_bound(self, result):
        exact, magnitude = self.exact_and_magnitude
        assert (result.dtype, result.shape) == (torch.float32, exact.shape), f"{result.shape} for {self}"
        assert result.is_contiguous(), f"strides {result.stride()} for {self}"
        assert not (magnitude.nan_to_num(0, 0) >= 2.0**127).any(), "the bound does not cover this input"
        bound = (self.term_count + 1) * (2 * 2.0**-24 * magnitude + 2.0**-94)
        same_non_finite = (result == exact) | (result.isnan() & exact.isnan())
        mismatches = ~torch.where(exact.isfinite(), (result - exact).abs() <= bound, same_non_finite)
        if mismatches.any():
            first = tuple(mismatches.nonzero()[0].tolist())
            raise AssertionError(
                f"{int(mismatches.sum())} of {mismatches.numel()} outputs exceed the error bound; "
                f"at {first} got {result[first]}, expected {exact[first]} within {bound[first]}, for {self}"
            )

    def check(self, module=torch_qops):
        self.assert_within_error_bound(self.run(module))

    def check_at_each_thread_count(self):
        first, *others = run_at_each_thread_count(self.run)
        self.assert_within_error_bound(first)
        for result in others:
            assert_same_bits(result, first, f"between thread counts, for {self}")

    def __str__(self):
        shapes = [list(operand.data.shape) for operand in (self.input, self.weight)]
        suffix = "" if self.tensor_scale is None else f", tensor scale {self.tensor_scale.item()}"
        return f"{self.format} bytes {shapes[0]} by {self.weight_format} bytes {shapes[1]}{suffix}"


@dataclass
class Matmul(Product):
    @property
    def term_count(self):
        return WEIGHT_FORMATS[self.weight_format].block_size * self.weight.scale.shape[-1]

    def compute_float64(self, x, w):
        return x @ w.mT

    def run(self, module=torch_qops):
        options = {"b_format": self.weight_format, "b_tensor_scale": self.tensor_scale}
        return module.matmul_t_block_scaled(*self.input, *self.weight, self.bias, self.format, **options)


@dataclass
class Convolution(Product):
    pad: tuple = (0, 0, 0, 0)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    groups: int = 1

    @property
    def term_count(self):
        return WEIGHT_FORMATS[self.weight_format].block_size * math.prod(self.weight.scale.shape[1:])

    def compute_float64(self, x, w):
        top, bottom, left, right = self.pad
        padded = F.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
        result = F.conv2d(padded, w.permute(0, 3, 1, 2), None, self.stride, 0, self.dilation, self.groups)
        return result.permute(0, 2, 3, 1)

    def run(self, module=torch_qops):
        geometry = list(self.pad), list(self.stride), list(self.dilation)
        options = {
            "weight_format": self.weight_format,
            "groups": self.groups,
            "weight_tensor_scale": self.tensor_scale,
        }
        return module.conv2d_block_scaled(
            *self.input, *self.weight, self.bias, *geometry, self.format, **options
        )

    def __str__(self):
        geometry = f"pad {self.pad}, stride {self.stride}, dilation {self.dilation}, groups {self.groups}"
        return f"{super().__str__()}, {geometry}"


def _make_operands(input_shape, weight_shape, outputs, formats, scales):
    input = make_random_operand(input_shape, formats[0])
    weight = make_random_operand(weight_shape, formats[1])
    if scales is not None:
        SCALE_RANGES[scales](input, weight)
    bias = random.choice([None, torch.randn(1), torch.randn(outputs), torch.randn(outputs)])
    return input, weight, bias, *formats


def make_matmul(a_shape, b_shape, formats, scales=None):
    operands = _make_operands(a_shape, b_shape, b_shape[-2], formats, scales)
    return Matmul(*operands, tensor_scale=make_tensor_scale(formats[1]))


def make_convolution(input_shape, weight_shape, formats, scales=None, **geometry):
    operands = _make_operands(input_shape, weight_shape, weight_shape[0], formats, scales)
    return Convolution(*operands, **geometry, tensor_scale=make_tensor_scale(formats[1]))


def make_random_matmul(formats, scales):
    rows = random.choice([1, random.randint(2, 20), random.randint(21, 70)])
    columns = random.choice([random.randint(1, 20), random.randint(21, 140)])
    channels = 32 * random.choice([1, 2, 3, 5, 8, 17])
    return make_matmul([rows, channels], [columns, channels], formats, scales)


def make_random_convolution(formats, scales):
    def sample_pair(*choices):
        return random.choice(choices), random.choice(choices)

    groups = random.choice([1, 1, 1, 2, 3])
    channels = 32 * random.choice([1, 1, 2, 3])
    filters = groups * random.choice([random.randint(1, 9), random.randint(10, 70 // groups)])
    kernel = sample_pair(1, 1, 2, 3, 3, 5)
    stride = sample_pair(1, 1, 1, 2, 3)
    dilation = sample_pair(1, 1, 1, 2, 3)
    pad = (*sample_pair(0, 0, 1, 2, 4), *sample_pair(0, 0, 1, 2, 4))
    min_sizes = [max(1, (kernel[i] - 1) * dilation[i] + 1 - pad[2 * i] - pad[2 * i + 1]) for i in (0, 1)]
    input_shape = [
        random.randint(1, 2),
        *(size + random.randint(0, 8) for size in min_sizes),
        groups * channels,
    ]
    geometry = {"pad": pad, "stride": stride, "dilation": dilation, "groups": groups}
    return make_convolution(input_shape, [filters, *kernel, channels], formats, scales, **geometry)
