"""Convolution and linear layer on 8-bit integers, and the table lookup for the activations between them.

The sums are exact. `bias` is int32, in accumulator units, or float32, in real units. `weight_scale` and
`weight_zero_point` have one element, or one per output channel. `compute`, `rounding`, `quant_min` and
`quant_max` are those of `requantize`. A float `dtype` returns the result without rounding it to an integer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._dispatch import OverloadDispatcher

_CONV2D = OverloadDispatcher("quantized_conv2d")
_LINEAR = OverloadDispatcher("quantized_linear")
_LOOKUP_TABLE = OverloadDispatcher("lookup_table")


def quantized_conv2d(
    x: Tensor,
    x_scale: float | Tensor,
    x_zero_point: int | Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    out_scale: float | Tensor,
    out_zero_point: int | Tensor,
    dtype: torch.dtype,
    *,
    weight_zero_point: Tensor | None = None,
    groups: int = 1,
    compute: str | None = None,
    rounding: str = "half_even",
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Tensor:
    """Convolves `x` [N, IH, IW, IC] with `weight` [OC, KH, KW, IC / groups] into [N, OH, OW, OC].

    `pad` is `(top, bottom, left, right)` and pads with `x_zero_point`. `stride` and `dilation` are `(y, x)`.
    """
    call = _CONV2D.call_traced if is_dynamo_compiling() else _CONV2D.call_direct
    return call(
        x, x_scale, x_zero_point, weight, weight_scale, bias, pad, stride, dilation,
        out_scale, out_zero_point, dtype,
        weight_zero_point, groups, compute, rounding, quant_min, quant_max,
    )  # fmt: skip


def quantized_linear(
    x: Tensor,
    x_scale: float | Tensor,
    x_zero_point: int | Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_scale: float | Tensor,
    out_zero_point: int | Tensor,
    dtype: torch.dtype,
    *,
    weight_zero_point: Tensor | None = None,
    compute: str | None = None,
    rounding: str = "half_even",
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for `x` [..., K] and `weight` [N, K].

    `x_scale` and `x_zero_point` may have shape [..., 1], with one value per row of `x`.
    """
    call = _LINEAR.call_traced if is_dynamo_compiling() else _LINEAR.call_direct
    return call(
        x, x_scale, x_zero_point, weight, weight_scale, bias, out_scale, out_zero_point, dtype,
        weight_zero_point, compute, rounding, quant_min, quant_max,
    )  # fmt: skip


def lookup_table(x: Tensor, table: Tensor) -> Tensor:
    """`table[x - iinfo(x.dtype).min]`, for an 8-bit `x` and an 8-bit `table` of 256 entries."""
    call = _LOOKUP_TABLE.call_traced if is_dynamo_compiling() else _LOOKUP_TABLE.call_direct
    return call(x, table)
