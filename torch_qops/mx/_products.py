"""Calls the operators with the arguments of PyTorch's functional layers."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_qops._torch_private import get_ragged_dim
from torch_qops.block_scaled import cast_from_block_scaled
from torch_qops.formats import BLOCK_SIZE
from torch_qops.layer_ops import mx_conv, mx_linear
from torch_qops.mx._recipe import Recipe
from torch_qops.mx._storage import encode_weight
from torch_qops.mx._tensor import fake_quantize, select_tensor_scale

type Operands = tuple[Tensor, Tensor, Tensor | None, Tensor | None, int, Recipe]
"""The fields of a `StoredWeight`, its float source (if trainable), unpadded channel count and recipe."""


class Geometry(NamedTuple):
    """A convolution's arguments, as `mx_conv` takes them."""

    pad: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


def cast_weight(weight: Tensor, recipe: Recipe, tensor_scale: Tensor | None = None) -> Operands:
    """The operands of a float weight of shape [outputs, channels, *kernel]."""
    return *encode_weight(weight, recipe, tensor_scale), weight, weight.shape[1], recipe


def run_linear(input: Tensor, operands: Operands, bias: Tensor | None) -> Tensor:
    if isinstance(input, Tensor) and input.is_nested:
        return _run_nested_linear(input, operands, bias)
    data, scale, tensor_scale, float_weight, channels, (weights, activations, scale_rule) = operands
    # The operator takes one bias per output, whereas `F.linear` takes any shape that broadcasts.
    if bias is not None and isinstance(bias, Tensor) and bias.dim() != 1:
        output = run_linear(input, operands, None)
        return (output + bias.expand_as(output)).to(output.dtype)
    return mx_linear(
        input, data, scale, bias, float_weight, channels, weights, activations, scale_rule, tensor_scale
    )


def _run_nested_linear(input: Any, operands: Operands, bias: Tensor | None) -> Tensor:
    if input.layout != torch.jagged:
        return torch.nested.as_nested_tensor([run_linear(item, operands, bias) for item in input.unbind()])
    values = run_linear(input.values(), operands, bias)
    return torch.nested.nested_tensor_from_jagged(
        values, input.offsets(), input.lengths(), get_ragged_dim(input)
    )


def run_conv(
    input: Tensor, operands: Operands, bias: Tensor | None, geometry: Geometry, channels_last: bool
) -> Tensor:
    data, scale, tensor_scale, float_weight, channels, recipe = operands
    settings: tuple[Any, ...] = *recipe, *geometry, channels_last, tensor_scale
    return mx_conv(input, data, scale, bias, float_weight, channels, *settings)


def look_up_rows(indices: Tensor, operands: Operands, dtype: torch.dtype) -> Tensor:
    """`F.embedding` on a frozen weight. Only the selected rows are decoded."""
    data, scale, tensor_scale, _, channels, recipe = operands
    rows = cast_from_block_scaled(
        F.embedding(indices, data),
        F.embedding(indices, scale),
        recipe.weights,
        dtype=dtype,
        tensor_scale=tensor_scale,
    )
    if channels % BLOCK_SIZE == 0:
        return rows
    return rows[..., :channels].clone(memory_format=torch.contiguous_format)


def round_rows(rows: Tensor, weight: Tensor, recipe: Recipe, tensor_scale: Tensor | None = None) -> Tensor:
    """Rounds `rows` of the trainable `weight` as freezing would."""
    tensor_scale = select_tensor_scale(weight, recipe.weights, tensor_scale)
    return fake_quantize(rows, recipe.weights, -1, recipe.scale_rule, tensor_scale=tensor_scale)


def is_channels_last(weight: Tensor) -> bool:
    """Judged by strides, because a 1x1 kernel is contiguous in both formats."""
    return weight.dim() == 4 and weight.stride(1) == 1 and weight.stride(3) > 1


def make_geometry(
    kernel_size: Sequence[int],
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    groups: int,
) -> Geometry:
    axis_count = len(kernel_size)
    stride = _expand_to_axes("stride", stride, axis_count)
    dilation = _expand_to_axes("dilation", dilation, axis_count)
    if not isinstance(padding, str):
        totals = [2 * size for size in _expand_to_axes("padding", padding, axis_count)]
    elif padding == "valid":
        totals = [0] * axis_count
    elif padding != "same":
        raise RuntimeError(f"expected padding to be 'same', 'valid' or sizes, got {padding!r}")
    elif max(stride) > 1:
        raise RuntimeError(f"expected stride to be 1 with padding='same', got {stride}")
    else:
        totals = [step * (size - 1) for step, size in zip(dilation, kernel_size, strict=True)]
    pad = tuple(size for total in totals for size in (total // 2, total - total // 2))
    return Geometry(pad, stride, dilation, groups)


def _expand_to_axes(argument: str, value: Any, axis_count: int) -> tuple[int, ...]:
    values = value if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, axis_count):
        raise RuntimeError(f"expected {argument} to have 1 or {axis_count} values, got {len(values)}")
    return tuple(operator.index(item) for item in values) * (axis_count // len(values))
