"""The gradients of the layer operators: those of the float product of the rounded operands.

The autograd kernel in csrc/cpu/autograd.cpp calls these as the operators `<name>_backward`. They receive
`input` and `float_weight` only if the latter requires a gradient.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._torch_private import get_schema
from .block_scaled import cast_from_block_scaled
from .layer_ops import mx_fake_quantize, reverse_pad_axes

type Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]

_LIBRARY = torch.library.Library("torch_qops", "FRAGMENT")


def _decode_weight(
    data: Tensor,
    scale: Tensor,
    tensor_scale: Tensor | None,
    float_weight: Tensor | None,
    channels: int,
    format: str,
) -> Tensor:
    weight = cast_from_block_scaled(data, scale, format, tensor_scale=tensor_scale)
    weight = weight[..., :channels].movedim(-1, 1)
    # The difference is zero, but makes second derivatives reach the float weight.
    return weight if float_weight is None else weight + (float_weight - float_weight.detach())


def _compute_linear_gradients(
    grad: Tensor,
    input_sizes: Sequence[int],
    needs_grad: Sequence[bool],
    input: Tensor,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: None,
    float_weight: Tensor | None,
    channels: int,
    weights: str,
    activations: str,
    scale_rule: str,
    weight_tensor_scale: Tensor | None = None,
) -> Gradients:
    rows = grad.float()[None].flatten(0, -2)
    grad_input = grad_weight = None
    if needs_grad[0]:
        weight = _decode_weight(
            weight_data, weight_scale, weight_tensor_scale, float_weight, channels, weights
        )
        grad_input = (rows @ weight).view(input_sizes)
    if needs_grad[2]:
        rounded = mx_fake_quantize(input.float(), activations, -1, scale_rule)
        grad_weight = rows.mT @ rounded[None].flatten(0, -2)
    return grad_input, rows.sum(0) if needs_grad[1] else None, grad_weight


def _compute_conv_gradients(
    grad: Tensor,
    input_sizes: Sequence[int],
    needs_grad: Sequence[bool],
    input: Tensor,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: None,
    float_weight: Tensor | None,
    channels: int,
    weights: str,
    activations: str,
    scale_rule: str,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    weight_tensor_scale: Tensor | None = None,
) -> Gradients:
    axis_count = len(stride)
    axes = range(2, 2 + axis_count)
    grad = grad.float() if grad.dim() == weight_data.dim() else grad.float()[None]
    grad_bias = grad.sum((0, *axes)) if needs_grad[1] else None
    if not needs_grad[0] and not needs_grad[2]:
        return None, grad_bias, None

    # torch's convolution gradients support only symmetric padding, so this pads and crops explicitly.
    sizes = [grad.shape[0], *input_sizes[-axis_count - 1 :]]
    if needs_grad[2]:
        grouped = input.float().reshape(sizes[0], groups, channels, *sizes[2:])
        rounded = mx_fake_quantize(grouped, activations, 2, scale_rule).flatten(1, 2)
        padded = F.pad(rounded, reverse_pad_axes(pad))
    else:
        padded_sizes = [sizes[2 + i] + pad[2 * i] + pad[2 * i + 1] for i in range(axis_count)]
        padded = grad.new_empty(()).expand(*sizes[:2], *padded_sizes)
    weight = _decode_weight(weight_data, weight_scale, weight_tensor_scale, float_weight, channels, weights)
    zeros = [0] * axis_count
    grad_input, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, padded, weight, None, stride, zeros, dilation, False, zeros, groups,
        [needs_grad[0], needs_grad[2], False],
    )  # fmt: skip
    if needs_grad[0]:
        for axis, before in zip(axes, pad[::2], strict=True):
            grad_input = grad_input.narrow(axis, before, sizes[axis])
        grad_input = grad_input.reshape(input_sizes)
    return grad_input if needs_grad[0] else None, grad_bias, grad_weight if needs_grad[2] else None


def register_gradients() -> None:
    for name, function in (("mx_linear", _compute_linear_gradients), ("mx_conv", _compute_conv_gradients)):
        schema = str(get_schema(getattr(torch.ops.torch_qops, name).default))
        arguments = schema[schema.index("(") + 1 : schema.rindex(")")].replace(
            "Tensor input", "Tensor? input"
        )
        _LIBRARY.define(
            f"{name}_backward(Tensor grad, SymInt[] input_sizes, bool[] needs_grad, {arguments})"
            " -> (Tensor?, Tensor?, Tensor?)"
        )
        for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
            _LIBRARY.impl(f"{name}_backward", function, key)
