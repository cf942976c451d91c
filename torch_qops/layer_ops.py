"""The operators that MX layers call: float input, MX weights, and a straight-through gradient.

`weight_data` and `weight_scale` hold [outputs, *kernel, channels], padded to a multiple of 32; `channels` is
the unpadded size. `float_weight` is the [outputs, channels, *kernel] tensor that they were cast from, if it
is to receive their gradient. `weights` and `activations` are formats. Only nvfp4 takes a tensor scale.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._dispatch import OverloadDispatcher

_LINEAR = OverloadDispatcher("mx_linear")
_CONV = OverloadDispatcher("mx_conv")
_FAKE_QUANTIZE = OverloadDispatcher("mx_fake_quantize")


def mx_linear(
    input: Tensor,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    float_weight: Tensor | None,
    channels: int,
    weights: str,
    activations: str,
    scale_rule: str,
    weight_tensor_scale: Tensor | None = None,
) -> Tensor:
    """`F.linear` of `input`, cast to `activations`. The result has the input's dtype."""
    call = _LINEAR.call_traced if is_dynamo_compiling() else _LINEAR.call_direct
    return call(
        input, weight_data, weight_scale, bias, float_weight, channels, weights, activations, scale_rule,
        weight_tensor_scale,
    )  # fmt: skip


def mx_conv(
    input: Tensor,
    weight_data: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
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
) -> Tensor:
    """`F.conv1d` or `F.conv2d` of `input`, cast to `activations`. `pad` has two values per axis.

    The result has the input's dtype. A 4-D result is channels_last if the input is, or if `channels_last`.
    """
    call = _CONV.call_traced if is_dynamo_compiling() else _CONV.call_direct
    return call(
        input, weight_data, weight_scale, bias, float_weight, channels, weights, activations, scale_rule,
        pad, stride, dilation, groups, channels_last, weight_tensor_scale,
    )  # fmt: skip


def mx_fake_quantize(
    x: Tensor, format: str, axis: int, scale_rule: str, tensor_scale: Tensor | None = None
) -> Tensor:
    """`x` rounded to `format` in blocks along `axis`, in its own dtype and layout."""
    call = _FAKE_QUANTIZE.call_traced if is_dynamo_compiling() else _FAKE_QUANTIZE.call_direct
    return call(x, format, axis, scale_rule, tensor_scale)


def reverse_pad_axes(pad: Sequence[int]) -> list[int]:
    """The operators' `pad`, for one or two axes, in the order of `F.pad`."""
    return [*pad[2:], *pad[:2]]
