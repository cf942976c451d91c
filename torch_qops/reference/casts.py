"""Casts between floats and block-scaled data with its scales."""

import torch
from torch import Tensor

from ..formats import MIN_TENSOR_SCALE, NAN_SCALE, NVFP4, SCALE_BIAS, SCALE_RULES, Format
from ._block_checks import DATA_DTYPES, FLOAT_DTYPES, BlockChecker
from ._elements import (
    NVFP4_NAN_SCALE,
    NVFP4_SCALE_FORMAT,
    compute_power_of_two,
    decode_elements,
    decode_scales,
    encode_elements,
    split_blocks,
)


def cast_to_block_scaled(
    x: Tensor,
    format: str,
    *,
    scale_rule: str = "tosa",
    block_size: int | None = None,
    tensor_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives each block a scale from its largest magnitude, and rounds `x / scale`."""
    checker = BlockChecker("cast_to_block_scaled", "x", x, FLOAT_DTYPES)
    element_format = checker.check_format("format", format, allow_nvfp4=True)
    checker.check_choice("scale_rule", scale_rule, SCALE_RULES)
    checker.check_block_size(block_size, element_format)
    checker.check_rank("x", x, 1, allow_higher=True)
    checker.check_block_multiple("x", x.shape[-1], element_format)
    tensor_scale = checker.check_tensor_scale("tensor_scale", tensor_scale, element_format, is_divisor=True)

    blocks = split_blocks(x.detach().double(), element_format)
    finite = blocks.isfinite().all(dim=-1, keepdim=True)
    blocks = torch.where(finite, blocks, 0.0)
    if element_format == NVFP4:
        scaled, scale = _scale_nvfp4_blocks(blocks.float(), tensor_scale.float())
        scale = torch.where(finite, scale, NVFP4_NAN_SCALE)
    else:
        scaled, scale = _scale_mx_blocks(blocks, element_format, scale_rule)
        scale = torch.where(finite, scale, NAN_SCALE)
    data = encode_elements(scaled.flatten(-2), element_format)
    return data.contiguous(), scale.squeeze(-1).contiguous()


def cast_from_block_scaled(
    data: Tensor,
    scale: Tensor,
    format: str,
    *,
    dtype: torch.dtype = torch.float32,
    block_size: int | None = None,
    tensor_scale: Tensor | None = None,
) -> Tensor:
    """Each element times its block's scale. MX values are rounded once; nvfp4 is computed in float32."""
    checker = BlockChecker("cast_from_block_scaled", "data", data, DATA_DTYPES)
    element_format = checker.check_format("format", format, allow_nvfp4=True)
    checker.check_choice("dtype", dtype, FLOAT_DTYPES)
    checker.check_block_size(block_size, element_format)
    checker.check_operand("data", data, "scale", scale, element_format)
    tensor_scale = checker.check_tensor_scale("tensor_scale", tensor_scale, element_format)

    block_factors = decode_scales(scale, element_format)
    if element_format == NVFP4:
        values = decode_elements(data, (block_factors * tensor_scale).float(), element_format).float()
    else:
        values = decode_elements(data, block_factors, element_format)
    return values.to(dtype).contiguous()


def _scale_nvfp4_blocks(blocks: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The scaled blocks in float64, and their scale bytes. Each step rounds to float32, as in torchao."""
    tensor_scale = tensor_scale.clamp(min=MIN_TENSOR_SCALE)
    # The divisor is a tensor, because on CUDA a division by a number multiplies by its reciprocal.
    ratio = blocks.abs().amax(dim=-1, keepdim=True) / blocks.new_full((), NVFP4.largest) / tensor_scale
    scale = encode_elements(ratio.clamp(min=2.0**NVFP4_SCALE_FORMAT.emin).double(), NVFP4_SCALE_FORMAT)
    multiplier = tensor_scale.reciprocal() / decode_scales(scale, NVFP4).float()
    return (blocks * multiplier).double(), scale


def _scale_mx_blocks(blocks: Tensor, format: Format, scale_rule: str) -> tuple[Tensor, Tensor]:
    """The blocks divided exactly by their power-of-two scales, and the scale bytes."""
    exponent = _compute_scale_exponent(blocks.abs().amax(dim=-1, keepdim=True), format, scale_rule)
    return blocks * compute_power_of_two(-exponent), (exponent + SCALE_BIAS).to(torch.uint8)


def _compute_scale_exponent(max_magnitude: Tensor, format: Format, scale_rule: str) -> Tensor:
    """The exponent of the scale for a block whose largest magnitude is `max_magnitude = m * 2^k`."""
    fraction, exponent = torch.frexp(max_magnitude)
    m = 2 * fraction
    k = exponent.long() - 1
    max_significand = format.largest / 2**format.emax
    half_step = 2.0 ** -(format.mantissa_bits + 1)
    rounded_m = (m * 2**format.mantissa_bits).round() / 2**format.mantissa_bits
    increment = {
        "tosa": rounded_m > max_significand,
        "floor": 0,
        "even": m >= 2 - half_step,
        "rceil": m > max_significand,
        "ceil": m > 1,
    }[scale_rule]
    return (
        (k - format.emax + increment)
        .clamp(-SCALE_BIAS, SCALE_BIAS)
        .masked_fill(max_magnitude == 0, -SCALE_BIAS)
    )
