"""oneDNN's convolution and matrix product, on channels_last input and weights reordered beforehand."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.affine_case import format_dtype
from benchmarks.harness import Call, Peer, select_fastest_call
from benchmarks.product_case import Conv, Matmul, ProductCase, permute_to_nchw, permute_to_nhwc

_mkldnn = torch.ops.mkldnn
_NO_FUSION: tuple = ("none", [], "")


def _get_geometry(layer: Conv) -> tuple[list[int], list[int], list[int], int]:
    return [layer.padding] * 2, [layer.stride] * 2, [layer.dilation] * 2, layer.groups


def _make_convolution_call(layer: Conv, input: Tensor, weight: Tensor, bias: Tensor) -> Call:
    input = permute_to_nchw(input)
    weight = permute_to_nchw(weight)
    geometry = _get_geometry(layer)
    packed = _mkldnn._reorder_convolution_weight(weight, *geometry, input.shape)
    return partial(_mkldnn._convolution_pointwise.default, input, packed, bias, *geometry, *_NO_FUSION)


def _make_matmul_call(layer: Matmul, input: Tensor, weight: Tensor, bias: Tensor) -> Call:
    """On some shapes a 1x1 convolution over a column of pixels is faster than the inner product."""
    packed = _mkldnn._reorder_linear_weight(weight, layer.rows)
    pointwise = Conv(1, layer.in_channels, layer.out_channels, kernel=1)
    return select_fastest_call(
        partial(_mkldnn._linear_pointwise.default, input, packed, bias, *_NO_FUSION),
        _make_convolution_call(pointwise, input[None, :, None], weight[:, None, None], bias),
    )


def make_onednn_peers(case: ProductCase, dtype: torch.dtype = torch.float32) -> Iterator[Peer]:
    """Yields nothing if the CPU has no kernel for `dtype`."""
    if dtype == torch.bfloat16 and not _mkldnn._is_mkldnn_bf16_supported():
        return
    name = f"oneDNN {format_dtype(dtype)}"
    layer = case.layer
    operands = (x.to(dtype) for x in (case.input.values, case.weight.values, case.bias))
    if isinstance(layer, Conv):
        yield Peer(name, _make_convolution_call(layer, *operands), convert_output=permute_to_nhwc)
    else:
        yield Peer(
            name,
            _make_matmul_call(layer, *operands),
            convert_output=lambda y: permute_to_nhwc(y).flatten(0, -2),
        )


def make_int8_convolution_peer(case: ProductCase) -> Peer:
    """PyTorch's quantized convolution, with weights scaled per channel and a float32 result."""
    assert isinstance(case.layer, Conv)
    padding, stride, dilation, groups = _get_geometry(case.layer)
    input = permute_to_nchw(case.input.values)
    weight = permute_to_nchw(case.weight.values)
    # Seven bits of input, as PyTorch's observers choose: without VNNI, sums of two products saturate.
    input_scale = input.max().item() / 127
    weight_scale = weight.abs().amax((1, 2, 3)) / 127
    input = (input / input_scale).round().to(torch.uint8)
    weight = (weight / weight_scale.view(-1, 1, 1, 1)).round().to(torch.int8).contiguous()
    geometry = stride, padding, dilation, groups
    packed = torch.ops.onednn.qconv_prepack(weight, weight_scale, input_scale, 0, *geometry, input.shape)
    operands = input, input_scale, 0, packed, weight_scale, torch.zeros_like(weight_scale).long(), case.bias
    call = partial(
        torch.ops.onednn.qconv_pointwise.default, *operands, *geometry, 1.0, 0, torch.float32, *_NO_FUSION
    )
    return Peer("built-in int8", call, convert_output=permute_to_nhwc, tolerance=0.2)
