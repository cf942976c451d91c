"""Conversion between block-scaled bytes and float64, in which every scaled element is exact."""

import torch
from torch import Tensor

from ..formats import FORMATS, NAN_SCALE, NVFP4, SCALE_BIAS, Format

NVFP4_SCALE_FORMAT = FORMATS["mxfp8_e4m3"]
NVFP4_NAN_SCALE = 0x7F
"""The NaN of e4m3. The bytes above it would be negative scales, and also mean NaN."""


def compute_power_of_two(exponent: Tensor) -> Tensor:
    """Built from bits, because `exp2` and `ldexp` do not guarantee exact results on every device."""
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def split_blocks(values: Tensor, format: Format) -> Tensor:
    return values.unflatten(-1, (values.shape[-1] // format.block_size, format.block_size))


def encode_elements(values: Tensor, format: Format) -> Tensor:
    """Rounds float64 values other than NaN half to even, saturating, and returns their bytes."""
    magnitude = values.abs().clamp(max=format.largest)
    exponent = torch.frexp(magnitude.clamp(min=2.0**format.emin)).exponent.long() - 1
    significand = (magnitude * compute_power_of_two(format.mantissa_bits - exponent)).round().long()
    # `significand` includes the leading one, so rounding up carries into the exponent field.
    codes = ((exponent - format.emin) << format.mantissa_bits) + significand
    negated = -codes & 0xFF if format.is_integer else codes | (1 << (format.bits - 1))
    codes = torch.where(values.signbit(), negated, codes)
    if format.elements_per_byte == 2:
        codes = codes[..., 0::2] | (codes[..., 1::2] << 4)
    return codes.to(torch.uint8)


def decode_scales(scale: Tensor, format: Format) -> Tensor:
    """The exact value of each block's scale."""
    codes = scale.view(torch.uint8).long()
    if format == NVFP4:
        return _build_decode_table(NVFP4_SCALE_FORMAT, scale.device)[codes.clamp(max=NVFP4_NAN_SCALE)]
    return compute_power_of_two(codes - SCALE_BIAS).masked_fill(codes == NAN_SCALE, torch.nan)


def decode_operand(data: Tensor, scale: Tensor, format: Format) -> Tensor:
    """The exact value of each element times its block's scale."""
    return decode_elements(data, decode_scales(scale, format), format)


def decode_elements(data: Tensor, block_factors: Tensor, format: Format) -> Tensor:
    """Each element times its block's entry in `block_factors`, in float64."""
    codes = data.view(torch.uint8).long()
    if format.elements_per_byte == 2:
        codes = torch.stack([codes & 0xF, codes >> 4], dim=-1).flatten(-2)
    blocks = split_blocks(_build_decode_table(format, data.device)[codes], format)
    return (blocks * block_factors.unsqueeze(-1)).flatten(-2)


def _build_decode_table(format: Format, device: torch.device) -> Tensor:
    codes = torch.arange(256, device=device)
    if format.is_integer:
        return codes.to(torch.int8).double() / 2**format.mantissa_bits
    sign_bit = 1 << (format.bits - 1)
    leading_one = 1 << format.mantissa_bits
    exponent_field = codes % sign_bit // leading_one
    mantissa = codes % leading_one
    significand = mantissa + leading_one * (exponent_field > 0)
    magnitude = significand * compute_power_of_two(
        format.emin + (exponent_field - 1).clamp(min=0) - format.mantissa_bits
    )
    # Codes above the largest value are not finite. As in IEEE 754, one with a zero mantissa is infinity.
    not_finite = torch.where(mantissa == 0, torch.inf, torch.nan)
    magnitude = torch.where(magnitude > format.largest, not_finite, magnitude)
    return torch.where(codes & sign_bit != 0, -magnitude, magnitude)
