"""The block-scaled operators. A tensor is data, plus one scale byte for each block along its last axis.

Blocks have 32 elements in the MX formats. In nvfp4 they have 16, and a one-element tensor scale, by default
1, multiplies them all. For NCHW and any channel count, see `torch_qops.mx`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._dispatch import OverloadDispatcher
from .formats import MIN_TENSOR_SCALE, NVFP4

_CAST_TO = OverloadDispatcher("cast_to_block_scaled")
_CAST_FROM = OverloadDispatcher("cast_from_block_scaled")
_CONV2D = OverloadDispatcher("conv2d_block_scaled")
_MATMUL_T = OverloadDispatcher("matmul_t_block_scaled")


def compute_tensor_scale(x: Tensor) -> Tensor:
    """The float32 tensor scale that maps the largest finite magnitude of `x` to the largest nvfp4 value."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.element_size() < 2:
        actual = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise RuntimeError(
            f"compute_tensor_scale: expected x to be a float tensor of 16 to 64 bits, got {actual}"
        )
    magnitudes = x.detach().abs().nan_to_num_(nan=0.0, posinf=0.0)
    max_magnitude = (magnitudes.amax() if x.numel() else magnitudes.sum()).float()
    # The divisor is a tensor, because on CUDA a division by a number multiplies by its reciprocal.
    divisor = torch.full_like(max_magnitude, NVFP4.largest * torch.finfo(NVFP4.scale_dtype).max)
    return (max_magnitude / divisor).clamp_min(MIN_TENSOR_SCALE)


def cast_to_block_scaled(
    x: Tensor,
    format: str,
    *,
    scale_rule: str = "tosa",
    block_size: int | None = None,
    tensor_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Floats to data and scales, both contiguous uint8.

    `scale_rule` selects an MX block's scale: `"tosa"`, `"floor"` (OCP MX), `"even"`, `"rceil"` or `"ceil"`.
    """
    call = _CAST_TO.call_traced if is_dynamo_compiling() else _CAST_TO.call_direct
    return call(x, format, scale_rule, block_size, tensor_scale)


def cast_from_block_scaled(
    data: Tensor,
    scale: Tensor,
    format: str,
    *,
    dtype: torch.dtype = torch.float32,
    block_size: int | None = None,
    tensor_scale: Tensor | None = None,
) -> Tensor:
    """Data and scales to floats: each element times its block's scale."""
    call = _CAST_FROM.call_traced if is_dynamo_compiling() else _CAST_FROM.call_direct
    return call(data, scale, format, dtype, block_size, tensor_scale)


def conv2d_block_scaled(
    input: Tensor,
    input_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    format: str,
    *,
    weight_format: str | None = None,
    groups: int = 1,
    block_size: int | None = None,
    strict: bool = False,
    weight_tensor_scale: Tensor | None = None,
) -> Tensor:
    """Convolves `input` [N, IH, IW, IC] with `weight` [OC, KH, KW, IC / groups] into float32 [N, OH, OW, OC].

    `pad` is (top, bottom, left, right); `stride` and `dilation` are (y, x). `weight_format` defaults to
    `format`. `strict` accepts only what TOSA's `CONV2D_BLOCK_SCALED` accepts.
    """
    call = _CONV2D.call_traced if is_dynamo_compiling() else _CONV2D.call_direct
    return call(
        input, input_scale, weight, weight_scale, bias, pad, stride, dilation,
        format, weight_format, groups, block_size, strict, weight_tensor_scale,
    )  # fmt: skip


def matmul_t_block_scaled(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    format: str,
    *,
    b_format: str | None = None,
    block_size: int | None = None,
    b_tensor_scale: Tensor | None = None,
) -> Tensor:
    """`a @ b.mT + bias` in float32, for `a` [..., M, K] and `b` [..., N, K].

    `b_format` defaults to `format`.
    """
    call = _MATMUL_T.call_traced if is_dynamo_compiling() else _MATMUL_T.call_direct
    return call(a, a_scale, b, b_scale, bias, format, b_format, block_size, b_tensor_scale)
