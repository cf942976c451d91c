"""The formulas of the affine operators. Each tensor operation rounds once, so nothing is fused."""

import torch
from torch import Tensor

from ._affine_checks import MAX_SHIFT


def get_working_dtype(
    input_dtype: torch.dtype, result_dtype: torch.dtype, compute: str | None = None
) -> torch.dtype:
    """The type of the float arithmetic. The integer flow rounds its scales to float32."""
    if compute is not None:
        return torch.float64 if compute in ("float64", "tvm_float64") else torch.float32
    needs_float64 = result_dtype == torch.int32 or torch.float64 in (input_dtype, result_dtype)
    return torch.float64 if needs_float64 else torch.float32


def dequantize_values(q: Tensor, scale: Tensor, zero_point: Tensor, working_dtype: torch.dtype) -> Tensor:
    """`(q - zero_point) * scale` in `working_dtype`."""
    return (q.to(working_dtype) - zero_point.to(working_dtype)) * scale.to(working_dtype)


def quantize_values(
    r: Tensor, scale: Tensor, zero_point: Tensor, bounds: tuple[int, int], rounding: str = "half_even"
) -> Tensor:
    """`round(r * (1 / scale)) + zero_point`, clamped. `r` has the working dtype, and `scale` is float64."""
    return (round_values(r * (1.0 / scale).to(r.dtype), rounding) + zero_point).clamp(*bounds)


def round_values(values: Tensor, rounding: str = "half_even") -> Tensor:
    """Rounds floats to int64. NaN counts as 0."""
    # Every result has saturated by 2^33, and below it the conversion to int64 is exact.
    values = values.detach().double().nan_to_num(nan=0.0).clamp(-(2.0**33), 2.0**33)
    floor = values.floor()
    return _round_to_nearest(floor.long(), values - (floor + 0.5), rounding)


def divide_float32_scales(numerator: Tensor, denominator: Tensor) -> Tensor:
    """The float64 quotient of two scales, each rounded to float32 first."""
    return numerator.detach().float().double() / denominator.detach().float().double()


def compute_fixed_point(scale: Tensor) -> tuple[Tensor, Tensor]:
    """The 31-bit multiplier and the shift for which `multiplier / 2^shift` is nearest to `scale`."""
    fraction, exponent = torch.frexp(scale.detach().double())
    multiplier = (fraction * 2**31 + 0.5).floor().long()
    carry = multiplier == 2**31
    multiplier = multiplier.masked_fill(carry, 2**30)
    shift = 31 - (exponent.long() + carry)

    underflows = (scale == 0) | (shift > MAX_SHIFT)
    multiplier = multiplier.masked_fill(shift < 0, 2**31 - 1).masked_fill(underflows, 0)
    return multiplier, shift.clamp(min=0).masked_fill(underflows, MAX_SHIFT)


def multiply_fixed_point(value: Tensor, multiplier: Tensor, shift: Tensor, rounding: str) -> Tensor:
    """`round(value * multiplier / 2^shift)` in int64, for `|value| < 2^32`."""
    product = value * multiplier
    if rounding == "double":
        product = product + torch.where(value < 0, -(2**30), 2**30) * (shift > 31)
        rounding = "half_up"
    # Adding `divisor / 2` before the shift could overflow, so the remainder selects the rounding direction.
    divisor = 1 << shift
    return _round_to_nearest(product >> shift, 2 * (product & (divisor - 1)) - divisor, rounding)


def requantize_as_tvm(
    x: Tensor,
    ratio: Tensor,
    in_zero_point: Tensor,
    out_zero_point: Tensor,
    working_dtype: torch.dtype,
    rounding: str,
) -> Tensor:
    """TVM's float flow, before the clamp: one multiplier, and `out_zero_point` added before rounding."""
    multiplier = ratio.clamp(max=torch.finfo(working_dtype).max)
    value = dequantize_values(x, multiplier, in_zero_point, working_dtype) + out_zero_point.to(working_dtype)
    if rounding == "half_up":
        value = (value + 0.5).floor()  # The sum is itself rounded, so this is not the exact half_up.
    return round_values(value, rounding)


def add_as_xnnpack(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out_scale: Tensor) -> Tensor:
    """Two multipliers of up to 21 bits share one shift. `a`, `b` and the result have no zero point."""
    a_ratio = a_scale.detach().float() / out_scale.detach().float()
    b_ratio = b_scale.detach().float() / out_scale.detach().float()
    shift = 21 - torch.frexp(torch.maximum(a_ratio, b_ratio)).exponent.long()
    divisor = 1 << shift
    accumulator = a * round_values(a_ratio * divisor) + b * round_values(b_ratio * divisor)
    return (accumulator + divisor // 2) >> shift


def add_as_litert(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, out_scale: Tensor) -> Tensor:
    """Rescales both operands to a common scale, then their sum. None of the three has a zero point."""

    def multiply_by_ratio(value: Tensor, ratio: Tensor) -> Tensor:
        return multiply_fixed_point(value, *compute_fixed_point(ratio), "double")

    max_scale = torch.maximum(a_scale, b_scale)
    a_term = multiply_by_ratio(a << 20, divide_float32_scales(a_scale, max_scale) / 2)
    b_term = multiply_by_ratio(b << 20, divide_float32_scales(b_scale, max_scale) / 2)
    return multiply_by_ratio(a_term + b_term, divide_float32_scales(max_scale, out_scale) / 2**19)


def _round_to_nearest(floor: Tensor, tie_distance: Tensor, rounding: str) -> Tensor:
    """Rounds a number, given its floor and a value with the sign of `number - (floor + 1/2)`."""
    if rounding == "half_up":
        return floor + (tie_distance >= 0)
    rounds_tie_up = floor % 2 == 1 if rounding == "half_even" else floor >= 0
    return floor + ((tie_distance > 0) | ((tie_distance == 0) & rounds_tie_up))
