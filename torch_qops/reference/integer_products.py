"""Convolution and linear layer on 8-bit integers. The sums are below 2^31, so float64 holds them exactly."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from ._affine_checks import COMPUTE_MODES, EIGHT_BIT_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, AffineChecker
from ._arithmetic import compute_fixed_point, get_working_dtype, multiply_fixed_point, round_values
from ._checks import ArgumentChecker
from ._convolution import check_geometry, check_groups, convolve_values

MAX_REDUCTION_LENGTH = 32768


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
    """Convolves `x` [N, IH, IW, IC] with `weight` [OC, KH, KW, IC / groups] into [N, OH, OW, OC]."""
    checker = ArgumentChecker("quantized_conv2d", "x", x, EIGHT_BIT_DTYPES)
    checker.check_rank("x", x, 4)
    checker.check_tensor("weight", weight, EIGHT_BIT_DTYPES)
    checker.check_rank("weight", weight, 4)
    check_groups(checker, groups, x.shape[3], weight.shape[3], len(weight))
    axes = check_geometry(checker, weight, pad, stride, dilation)

    convolve = partial(convolve_values, axes=axes, groups=groups)
    return _compute_layer(
        "quantized_conv2d", convolve, None, x, x_scale, x_zero_point, weight, weight_scale, bias,
        out_scale, out_zero_point, dtype, weight_zero_point, compute, rounding, quant_min, quant_max,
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
    """`x @ weight.T + bias` for `x` [..., K] and `weight` [N, K]."""
    checker = ArgumentChecker("quantized_linear", "x", x, EIGHT_BIT_DTYPES)
    checker.check_rank("x", x, 1, allow_higher=True)
    checker.check_tensor("weight", weight, EIGHT_BIT_DTYPES)
    checker.check_rank("weight", weight, 2)
    channels = x.shape[-1]
    expectation = f"have {channels} channels (as x has)"
    checker.expect(weight.shape[1] == channels, "weight", expectation, weight.shape[1])

    return _compute_layer(
        "quantized_linear", torch.nn.functional.linear, [*x.shape[:-1], 1],
        x, x_scale, x_zero_point, weight, weight_scale, bias,
        out_scale, out_zero_point, dtype, weight_zero_point, compute, rounding, quant_min, quant_max,
    )  # fmt: skip


def lookup_table(x: Tensor, table: Tensor) -> Tensor:
    """`table[x - iinfo(x.dtype).min]`."""
    checker = AffineChecker("lookup_table", "x", x, EIGHT_BIT_DTYPES)
    checker.check_tensor("table", table, EIGHT_BIT_DTYPES)
    checker.expect(table.shape == (256,), "table", "have shape [256]", list(table.shape))

    return torch.empty_like(x, dtype=table.dtype).copy_(table[x.long() - torch.iinfo(x.dtype).min])


class _LayerChecker(AffineChecker):
    def __init__(self, operator: str, x: Tensor, shapes: dict[str, list[int] | None]) -> None:
        """`shapes` has the shape that each parameter may have if it has more than one element."""
        super().__init__(operator, "x", x, EIGHT_BIT_DTYPES)
        self.shapes = shapes

    def _check_parameter(self, name: str, value: Tensor, dtypes: Collection[torch.dtype]) -> Tensor:
        self.check_tensor(name, value, dtypes, allow_cpu_scalar=True)
        if value.numel() == 1:
            return value.reshape(())
        shape = self.shapes.get(name)
        expectation = "have one element" + (f" or shape {shape}" if shape else "")
        self.expect(list(value.shape) == shape, name, expectation, f"shape {list(value.shape)}")
        return value


def _compute_layer(
    operator: str,
    multiply: Callable[[Tensor, Tensor], Tensor],
    per_row_shape: list[int] | None,
    x: Tensor,
    x_scale: float | Tensor,
    x_zero_point: int | Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_scale: float | Tensor,
    out_zero_point: int | Tensor,
    dtype: torch.dtype,
    weight_zero_point: Tensor | None,
    compute: str | None,
    rounding: str,
    quant_min: int | None,
    quant_max: int | None,
) -> Tensor:
    """Checks the quantization parameters, sums the products with `multiply`, and requantizes."""
    filters = weight.shape[0]
    shapes = {"x_scale": per_row_shape, "x_zero_point": per_row_shape}
    shapes |= {"weight_scale": [filters], "weight_zero_point": [filters]}
    checker = _LayerChecker(operator, x, shapes)
    length = math.prod(weight.shape[1:])
    expectation = f"have at most {MAX_REDUCTION_LENGTH} elements per output channel"
    checker.expect(length <= MAX_REDUCTION_LENGTH, "weight", expectation, length)
    checker.check_choice("dtype", dtype, (*INTEGER_DTYPES, *FLOAT_DTYPES))
    compute = checker.check_compute(compute, rounding, COMPUTE_MODES)
    working_dtype = get_working_dtype(x.dtype, dtype, compute)
    x_scale = checker.check_scale("x_scale", x_scale, working_dtype)
    x_zero_point = checker.check_zero_point("x_zero_point", x_zero_point, x.dtype)
    weight_scale = checker.check_scale("weight_scale", weight_scale, working_dtype)
    weight_zero = 0 if weight_zero_point is None else weight_zero_point
    weight_zero_point = checker.check_zero_point("weight_zero_point", weight_zero, weight.dtype)
    if bias is not None:
        checker.check_tensor("bias", bias, (torch.int32, torch.float32))
        checker.expect(bias.shape == (filters,), "bias", f"have shape [{filters}]", list(bias.shape))
    float_bias = bias if bias is not None and bias.is_floating_point() else None
    out_scale = checker.check_scale("out_scale", out_scale, working_dtype, is_divisor=True)
    if dtype.is_floating_point:
        out_zero_point = checker.check_zero_point("out_zero_point", out_zero_point, torch.int32)
        checker.check_values(
            "out_zero_point", out_zero_point, out_zero_point == 0, "be 0 (dtype is a float type)"
        )
        checker.expect(quant_min is None, "quant_min", "be None (dtype is a float type)", quant_min)
        checker.expect(quant_max is None, "quant_max", "be None (dtype is a float type)", quant_max)
    else:
        out_zero_point = checker.check_zero_point("out_zero_point", out_zero_point, dtype)
        bounds = checker.check_bounds(dtype, quant_min, quant_max)
    if compute == "int64":
        checker.expect(not dtype.is_floating_point, "dtype", "be an integer type (compute is int64)", dtype)
        checker.expect(float_bias is None, "bias", "have dtype torch.int32 (compute is int64)", torch.float32)
        checker.expect(x_scale.dim() == 0, "x_scale", "have one element (compute is int64)", x_scale.numel())

    centered_weight = weight.double() - weight_zero_point.reshape(-1, *[1] * (weight.dim() - 1))
    accumulator = multiply(x.double() - x_zero_point, centered_weight).long()
    if bias is not None and float_bias is None:
        accumulator = accumulator + bias

    if compute == "int64":
        ratio = x_scale.float().double() * weight_scale.float().double() / out_scale.float().double()
        scaled = multiply_fixed_point(accumulator, *compute_fixed_point(ratio), rounding)
        return (scaled + out_zero_point).clamp(*bounds).to(dtype).contiguous()
    value = accumulator.to(working_dtype) * (
        x_scale.to(working_dtype) * weight_scale.to(working_dtype) / out_scale.to(working_dtype)
    )
    if float_bias is not None:
        value = value + float_bias.to(working_dtype) / out_scale.to(working_dtype)
    if not dtype.is_floating_point:
        value = (round_values(value, rounding) + out_zero_point).clamp(*bounds)
    elif dtype.itemsize == 2:
        value = value.float()
    return value.to(dtype).contiguous()
