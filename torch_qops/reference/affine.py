"""The affine operators: each checks its arguments, then applies formulas from `_arithmetic`."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._affine_checks import (
    COMPUTE_MODES,
    EIGHT_BIT_DTYPES,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    MAX_SHIFT,
    ROUNDINGS,
    SCALE_DTYPES,
    TVM_COMPUTE_MODES,
    AffineChecker,
)
from ._arithmetic import (
    add_as_litert,
    add_as_xnnpack,
    compute_fixed_point,
    dequantize_values,
    divide_float32_scales,
    get_working_dtype,
    multiply_fixed_point,
    quantize_values,
    requantize_as_tvm,
    round_values,
)

_INTEGER_ADDS = {"xnnpack": add_as_xnnpack, "litert": add_as_litert}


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
    """`quantize_values(x)`: floats to integers. With `compute="onnx"`, divides by `scale` instead."""
    checker = AffineChecker("quantize", "x", x, FLOAT_DTYPES, axis=axis)
    checker.check_choice("dtype", dtype, INTEGER_DTYPES)
    checker.check_choice("compute", compute, ("onnx", None))
    working_dtype = get_working_dtype(x.dtype, dtype)
    scale = checker.check_scale("scale", scale, working_dtype, is_divisor=True)
    zero_point = checker.check_zero_point("zero_point", zero_point, dtype)
    bounds = checker.check_bounds(dtype, quant_min, quant_max)
    out = checker.prepare_output(out, dtype, x=x)

    if compute == "onnx":
        quotient = x.to(working_dtype) / scale.to(working_dtype)
        return out.copy_((round_values(quotient) + zero_point).clamp(*bounds))
    return out.copy_(quantize_values(x.to(working_dtype), scale, zero_point, bounds))


def dequantize(
    x: Tensor,
    scale: float | Tensor,
    zero_point: int | Tensor,
    dtype: torch.dtype = torch.float32,
    *,
    axis: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`dequantize_values(x)`: integers to floats."""
    checker = AffineChecker("dequantize", "x", x, INTEGER_DTYPES, axis=axis)
    checker.check_choice("dtype", dtype, FLOAT_DTYPES)
    working_dtype = get_working_dtype(x.dtype, dtype)
    scale = checker.check_scale("scale", scale, working_dtype)
    zero_point = checker.check_zero_point("zero_point", zero_point, x.dtype)
    out = checker.prepare_output(out, dtype, x=x)

    return out.copy_(dequantize_values(x, scale, zero_point, working_dtype))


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
    """Dequantizes, then quantizes. The integer and TVM flows multiply by the ratio of the float32 scales."""
    checker = AffineChecker("requantize", "x", x, INTEGER_DTYPES, axis=axis)
    checker.check_choice("dtype", dtype, INTEGER_DTYPES)
    compute = checker.check_compute(compute, rounding, (*COMPUTE_MODES, *TVM_COMPUTE_MODES))
    working_dtype = get_working_dtype(x.dtype, dtype, compute)
    scale_dtype = torch.float32 if compute in TVM_COMPUTE_MODES else working_dtype
    in_scale = checker.check_scale("in_scale", in_scale, scale_dtype)
    in_zero_point = checker.check_zero_point("in_zero_point", in_zero_point, x.dtype)
    out_scale = checker.check_scale("out_scale", out_scale, scale_dtype, is_divisor=True)
    out_zero_point = checker.check_zero_point("out_zero_point", out_zero_point, dtype)
    bounds = checker.check_bounds(dtype, quant_min, quant_max)
    out = checker.prepare_output(out, dtype, x=x)

    if compute == "int64":
        multiplier, shift = compute_fixed_point(divide_float32_scales(in_scale, out_scale))
        scaled = multiply_fixed_point(x.long() - in_zero_point, multiplier, shift, rounding)
        return out.copy_((scaled + out_zero_point).clamp(*bounds))
    if compute in TVM_COMPUTE_MODES:
        ratio = divide_float32_scales(in_scale, out_scale)
        rounded = requantize_as_tvm(x, ratio, in_zero_point, out_zero_point, working_dtype, rounding)
        return out.copy_(rounded.clamp(*bounds))
    value = dequantize_values(x, in_scale, in_zero_point, working_dtype)
    return out.copy_(quantize_values(value, out_scale, out_zero_point, bounds, rounding))


def quantize_multiplier(scale: Tensor) -> tuple[Tensor, Tensor]:
    """The int32 multiplier and int8 shift with which `rescale` multiplies by `scale`."""
    checker = AffineChecker("quantize_multiplier", "scale", scale, SCALE_DTYPES)
    checker.check_scale_values("scale", scale, scale.dtype)

    multiplier, shift = compute_fixed_point(scale)
    return (
        torch.empty_like(scale, dtype=torch.int32).copy_(multiplier),
        torch.empty_like(scale, dtype=torch.int8).copy_(shift),
    )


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
    """`clamp(round((x - in_zero_point) * multiplier / 2^shift) + out_zero_point)`, exactly."""
    checker = AffineChecker("rescale", "x", x, INTEGER_DTYPES, axis=axis)
    checker.check_choice("dtype", dtype, INTEGER_DTYPES)
    checker.check_choice("rounding", rounding, ROUNDINGS)
    multiplier = checker.check_integer_tensor("multiplier", multiplier, (torch.int32,), 0, 2**31 - 1)
    shift = checker.check_integer_tensor("shift", shift, (torch.int8,), 0, MAX_SHIFT)
    checker.per_tensor = True
    in_zero_point_tensor = checker.check_zero_point("in_zero_point", in_zero_point, x.dtype)
    out_zero_point_tensor = checker.check_zero_point("out_zero_point", out_zero_point, dtype)
    bounds = checker.check_bounds(dtype, quant_min, quant_max)

    scaled = multiply_fixed_point(x.long() - in_zero_point_tensor, multiplier, shift, rounding)
    return torch.empty_like(x, dtype=dtype).copy_((scaled + out_zero_point_tensor).clamp(*bounds))


def _define_add(operator: str, dtypes: tuple[torch.dtype, ...]) -> Callable[..., Tensor]:
    """The three adds differ only in the dtypes that they accept."""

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
        """Dequantizes `a` and `b`, adds and quantizes them. `compute` names a runtime's integer add."""
        checker = AffineChecker(operator, "a", a, dtypes, per_tensor=True)
        checker.check_tensor("b", b, (a.dtype,))
        checker.check_broadcast(a.shape, b.shape)
        checker.check_choice("compute", compute, (*_INTEGER_ADDS, None))
        if compute is not None:
            expectation = f"have dtype torch.int8 or torch.uint8 (compute is {compute})"
            checker.expect(a.dtype in EIGHT_BIT_DTYPES, "a", expectation, a.dtype)
        working_dtype = get_working_dtype(a.dtype, a.dtype)
        # Kept as passed: `check_scale` moves a number to the data's device, and on meta it has no value.
        scale_pairs = {"a_scale": (a_scale, out_scale), "b_scale": (b_scale, out_scale)}
        a_scale = checker.check_scale("a_scale", a_scale, working_dtype)
        a_zero_point = checker.check_zero_point("a_zero_point", a_zero_point, a.dtype)
        b_scale = checker.check_scale("b_scale", b_scale, working_dtype)
        b_zero_point = checker.check_zero_point("b_zero_point", b_zero_point, a.dtype)
        out_scale = checker.check_scale("out_scale", out_scale, working_dtype, is_divisor=True)
        out_zero_point = checker.check_zero_point("out_zero_point", out_zero_point, a.dtype)
        if compute is not None:
            for name, scales in scale_pairs.items():
                checker.check_add_scale_ratio(name, *scales, compute)
        bounds = checker.check_bounds(a.dtype, quant_min, quant_max)
        out = checker.prepare_output(out, a.dtype, a=a, b=b)

        if compute is not None:
            operands = a.long() - a_zero_point, a_scale, b.long() - b_zero_point, b_scale
            total = _INTEGER_ADDS[compute](*operands, out_scale)
            return out.copy_((total + out_zero_point).clamp(*bounds))
        a_values = dequantize_values(a, a_scale, a_zero_point, working_dtype)
        b_values = dequantize_values(b, b_scale, b_zero_point, working_dtype)
        return out.copy_(quantize_values(a_values + b_values, out_scale, out_zero_point, bounds))

    add.__name__ = add.__qualname__ = operator
    return add


quantized_add_per_tensor = _define_add("quantized_add_per_tensor", INTEGER_DTYPES)
quantized_add_per_tensor_int8 = _define_add("quantized_add_per_tensor_int8", (torch.int8,))
quantized_add_per_tensor_uint8 = _define_add("quantized_add_per_tensor_uint8", (torch.uint8,))
