"""The layer operators: the casts and the products, with padding to whole blocks and PyTorch's layouts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_private import suggest_memory_format
from ..formats import BLOCK_SIZE, WEIGHT_FORMATS
from ._block_checks import FLOAT_DTYPES, BlockChecker
from ._convolution import check_groups
from .casts import cast_from_block_scaled, cast_to_block_scaled
from .products import conv2d_block_scaled, matmul_t_block_scaled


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
    """`float_weight` affects only the gradient."""
    checker = BlockChecker("mx_linear", "input", input, FLOAT_DTYPES)
    _check_layer_formats(checker, weights, activations, weight_tensor_scale)
    checker.check_rank("weight_data", weight_data, 2)
    _check_layer_parameters(checker, weight_data, weight_scale, bias, float_weight, channels, weights)
    checker.expect(input.shape[-1:] == (channels,), "input", f"have {channels} features", list(input.shape))
    rows = _cast_groups(input[None].flatten(0, -2), 1, activations, scale_rule)
    bias = None if bias is None else bias.float()
    result = matmul_t_block_scaled(
        *rows,
        weight_data,
        weight_scale,
        bias,
        activations,
        b_format=weights,
        b_tensor_scale=weight_tensor_scale,
    )
    return result.view(*input.shape[:-1], len(weight_data)).to(input.dtype)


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
    """A 1-D convolution runs as a 2-D one with a height of 1."""
    checker = BlockChecker("mx_conv", "input", input, FLOAT_DTYPES)
    _check_layer_formats(checker, weights, activations, weight_tensor_scale)
    rank = weight_data.dim()
    checker.expect(rank in (3, 4), "weight_data", "have 3 or 4 dimensions", rank)
    _check_layer_parameters(checker, weight_data, weight_scale, bias, float_weight, channels, weights)
    expectation = f"have {rank - 1} or {rank} dimensions"
    checker.expect(input.dim() in (rank - 1, rank), "input", expectation, input.dim())
    pad = checker.check_integer_list("pad", pad, 2 * (rank - 2), low=0)
    stride = checker.check_integer_list("stride", stride, rank - 2, low=1)
    dilation = checker.check_integer_list("dilation", dilation, rank - 2, low=1)
    check_groups(checker, groups, channels * groups, channels, len(weight_data))
    is_batched = input.dim() == rank
    is_1d = rank == 3
    images = input if is_batched else input[None]
    if is_1d:
        images = images[:, :, None]
        weight_data = weight_data[:, None]
        weight_scale = weight_scale[:, None]
        pad = (0, 0, *pad)
        stride = (1, *stride)
        dilation = (1, *dilation)
    checker.expect(
        images.shape[1] == channels * groups, "input", f"have {channels * groups} channels", images.shape[1]
    )
    result = conv2d_block_scaled(
        *_cast_groups(images.movedim(1, -1), groups, activations, scale_rule),
        weight_data, weight_scale, None if bias is None else bias.float(), pad, stride, dilation, activations,
        weight_format=weights, groups=groups, weight_tensor_scale=weight_tensor_scale,
    ).movedim(-1, 1)  # fmt: skip
    result = result[:, :, 0] if is_1d else result
    result = result if is_batched else result[0]
    if input.dim() == 4 and (channels_last or suggest_memory_format(input) == torch.channels_last):
        return result.to(input.dtype, memory_format=torch.channels_last, copy=True)
    return result.to(input.dtype, memory_format=torch.contiguous_format, copy=True)


def mx_fake_quantize(
    x: Tensor, format: str, axis: int, scale_rule: str, tensor_scale: Tensor | None = None
) -> Tensor:
    """Casts to `format` and back."""
    checker = BlockChecker("mx_fake_quantize", "x", x, FLOAT_DTYPES)
    element_format = checker.check_format("format", format, allow_nvfp4=True)
    checker.check_tensor_scale("tensor_scale", tensor_scale, element_format, is_divisor=True)
    rank = max(x.dim(), 1)
    checker.check_integer("axis", axis, -rank, rank - 1)
    rows = torch.atleast_1d(x).movedim(axis, -1)
    data, scale = _cast_groups(rows, 1, format, scale_rule, tensor_scale)
    rounded = cast_from_block_scaled(data, scale, format, dtype=x.dtype, tensor_scale=tensor_scale)
    return torch.empty_like(x).copy_(rounded[..., : rows.shape[-1]].movedim(-1, axis).reshape(x.shape))


def _check_layer_formats(
    checker: BlockChecker, weights: str, activations: str, weight_tensor_scale: Tensor | None
) -> None:
    checker.check_format("activations", activations)
    weight_format = checker.check_format("weights", weights, allow_nvfp4=True)
    checker.check_tensor_scale("weight_tensor_scale", weight_tensor_scale, weight_format)


def _check_layer_parameters(
    checker: BlockChecker,
    data: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    float_weight: Tensor | None,
    channels: int,
    weights: str,
) -> None:
    padded = checker.check_operand("weight_data", data, "weight_scale", scale, WEIGHT_FORMATS[weights])
    expectation = f"round up to weight_data's {padded} channels"
    checker.expect(channels + -channels % BLOCK_SIZE == padded, "channels", expectation, channels)
    if bias is not None:
        checker.check_tensor("bias", bias, FLOAT_DTYPES)
        checker.check_bias(bias.float(), len(data), "weight's outputs")
    if float_weight is not None:
        checker.check_tensor("float_weight", float_weight, FLOAT_DTYPES)
        expected = [len(data), channels, *data.shape[1:-1]]
        actual = list(float_weight.shape)
        checker.expect(actual == expected, "float_weight", f"have shape {expected}", actual)


def _cast_groups(
    x: Tensor, groups: int, format: str, scale_rule: str, tensor_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Pads each group of the last axis with zeros to whole blocks, and casts."""
    size = x.shape[-1] // groups
    padded = F.pad(x.unflatten(-1, (groups, size)), (0, -size % BLOCK_SIZE)).flatten(-2)
    return cast_to_block_scaled(padded, format, scale_rule=scale_rule, tensor_scale=tensor_scale)
