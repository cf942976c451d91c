"""The affine operators. An integer `q` with scale `s` and zero point `z` represents `(q - z) * s`.

Scales and zero points are numbers, tensors or a mixture. With `axis`, a 1-D tensor applies along that axis;
without it, tensors broadcast to `x`. `quant_min` and `quant_max` narrow the result's range. `out` receives
the result, and may be an input.
"""

from typing import Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._dispatch import OverloadDispatcher

_QUANTIZE = OverloadDispatcher("quantize")
_DEQUANTIZE = OverloadDispatcher("dequantize")
_REQUANTIZE = OverloadDispatcher("requantize")
_QUANTIZE_MULTIPLIER = OverloadDispatcher("quantize_multiplier")
_RESCALE = OverloadDispatcher("rescale")


def quantize(
    x: Tensor,
    scale: float | Tensor,
    zero_point: int | Tensor,
    dtype: torch.dtype,
    *,
    axis: int | None = None,
    compute: str | None = None,
    quant_min: int | None = None,
    quant_max: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Floats to integers: `round(x * (1 / scale)) + zero_point`, ties to even, saturating. NaN is 0.

    `compute="onnx"` divides by `scale`, as ONNX's `QuantizeLinear` does.
    """
    call = _QUANTIZE.call_traced if is_dynamo_compiling() else _QUANTIZE.call_direct
    return call(x, scale, zero_point, dtype, axis, compute, quant_min, quant_max, out)


def dequantize(
    x: Tensor,
    scale: float | Tensor,
    zero_point: int | Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    axis: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Integers to floats: `(x - zero_point) * scale`."""
    call = _DEQUANTIZE.call_traced if is_dynamo_compiling() else _DEQUANTIZE.call_direct
    return call(x, scale, zero_point, dtype, axis, out)


def requantize(
    x: Tensor,
    in_scale: float | Tensor,
    in_zero_point: int | Tensor,
    out_scale: float | Tensor,
    out_zero_point: int | Tensor,
    dtype: torch.dtype,
    *,
    axis: int | None = None,
    compute: str | None = None,
    rounding: str = "half_even",
    quant_min: int | None = None,
    quant_max: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Integers to integers of another scale, zero point or dtype: dequantize, then quantize, in one pass.

    `compute` is `"float32"`, `"float64"` or `"int64"`; by default float32, or float64 for an int32 result.
    `"tvm_float32"` and `"tvm_float64"` are TVM's float flows.
    `rounding` is `"half_even"`, `"half_up"`, `"half_away"` or `"double"`, which implies `"int64"`.
    """
    call = _REQUANTIZE.call_traced if is_dynamo_compiling() else _REQUANTIZE.call_direct
    return call(
        x, in_scale, in_zero_point, out_scale, out_zero_point, dtype,
        axis, compute, rounding, quant_min, quant_max, out,
    )  # fmt: skip


def quantize_multiplier(scale: Tensor) -> tuple[Tensor, Tensor]:
    """The int32 multiplier and int8 shift for which `multiplier / 2^shift` is nearest to each scale."""
    call = _QUANTIZE_MULTIPLIER.call_traced if is_dynamo_compiling() else _QUANTIZE_MULTIPLIER.call_direct
    return call(scale)


def rescale(
    x: Tensor,
    multiplier: Tensor,
    shift: Tensor,
    in_zero_point: int,
    out_zero_point: int,
    dtype: torch.dtype,
    *,
    axis: int | None = None,
    rounding: str = "half_up",
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Tensor:
    """`round((x - in_zero_point) * multiplier / 2^shift) + out_zero_point`, exact and saturating."""
    call = _RESCALE.call_traced if is_dynamo_compiling() else _RESCALE.call_direct
    return call(
        x, multiplier, shift, in_zero_point, out_zero_point, dtype, axis, rounding, quant_min, quant_max
    )


class _Add(Protocol):
    def __call__(
        self,
        a: Tensor,
        a_scale: float | Tensor,
        a_zero_point: int | Tensor,
        b: Tensor,
        b_scale: float | Tensor,
        b_zero_point: int | Tensor,
        out_scale: float | Tensor,
        out_zero_point: int | Tensor,
        *,
        compute: str | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor: ...


def _define_add(name: str) -> _Add:
    """The three adds differ only in the dtypes that their operators accept."""
    dispatcher = OverloadDispatcher(name)

    def add(
        a: Tensor,
        a_scale: float | Tensor,
        a_zero_point: int | Tensor,
        b: Tensor,
        b_scale: float | Tensor,
        b_zero_point: int | Tensor,
        out_scale: float | Tensor,
        out_zero_point: int | Tensor,
        *,
        compute: str | None = None,
        quant_min: int | None = None,
        quant_max: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Dequantizes `a` and `b`, which broadcast, adds them, and quantizes the sum to their dtype.

        `quant_min=out_zero_point` fuses a ReLU. `compute` is `"xnnpack"` or `"litert"` for the fixed-point
        arithmetic of those runtimes.
        """
        call = dispatcher.call_traced if is_dynamo_compiling() else dispatcher.call_direct
        return call(
            a,
            a_scale,
            a_zero_point,
            b,
            b_scale,
            b_zero_point,
            out_scale,
            out_zero_point,
            compute,
            quant_min,
            quant_max,
            out,
        )

    add.__name__ = add.__qualname__ = name
    return add


quantized_add_per_tensor = _define_add("quantized_add_per_tensor")
quantized_add_per_tensor_int8 = _define_add("quantized_add_per_tensor_int8")
quantized_add_per_tensor_uint8 = _define_add("quantized_add_per_tensor_uint8")
