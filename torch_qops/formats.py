"""The block-scaled formats and the rules that select a block's scale."""

from dataclasses import dataclass, replace

import torch

BLOCK_SIZE = 32
"""Elements along the last axis that share one scale byte in the MX formats."""

SCALE_BIAS = 127
"""An MX scale byte `c` represents `2 ** (c - SCALE_BIAS)`."""

NAN_SCALE = 255
"""The MX scale byte that makes its whole block NaN."""

MIN_TENSOR_SCALE = 2.0**-120
"""With a smaller tensor scale, the reciprocal of a block's scale could overflow float32."""

SCALE_RULES = ("tosa", "floor", "even", "rceil", "ceil")


@dataclass(frozen=True)
class Format:
    """One block-scaled format."""

    name: str
    bits: int
    """Width of an element's code, sign included."""
    mantissa_bits: int
    emin: int
    """Exponent of the smallest normal value."""
    emax: int
    """Exponent of the largest value."""
    largest: float
    native_dtype: torch.dtype | None
    """PyTorch's dtype with the same bytes, which operators accept in place of uint8."""
    block_size: int = BLOCK_SIZE
    scale_dtype: torch.dtype = torch.float8_e8m0fnu

    @property
    def has_tensor_scale(self) -> bool:
        """Whether each block's scale is multiplied by one scale for the whole tensor."""
        return self.scale_dtype == torch.float8_e4m3fn

    @property
    def elements_per_byte(self) -> int:
        return 8 // self.bits

    @property
    def bytes_per_block(self) -> int:
        """Data bytes in one block, without its scale byte."""
        return self.block_size // self.elements_per_byte

    @property
    def is_integer(self) -> bool:
        """Whether codes are two's complement, rather than sign and magnitude."""
        return self.native_dtype == torch.int8


FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        # name, bits, mantissa bits, emin, emax, largest, native dtype
        Format("mxfp8_e4m3", 8, 3, -6, 8, 448.0, torch.float8_e4m3fn),
        Format("mxfp8_e5m2", 8, 2, -14, 15, 57344.0, torch.float8_e5m2),
        Format("mxfp6_e2m3", 6, 3, 0, 2, 7.5, None),
        Format("mxfp6_e3m2", 6, 2, -2, 4, 28.0, None),
        Format("mxfp4", 4, 1, 0, 2, 6.0, torch.float4_e2m1fn_x2),
        Format("mxint8", 8, 6, 0, 0, 127 / 64, torch.int8),
    )
}
"""The MX formats, which either operand of a product may have."""

NVFP4 = replace(FORMATS["mxfp4"], name="nvfp4", block_size=16, scale_dtype=torch.float8_e4m3fn)

WEIGHT_FORMATS: dict[str, Format] = FORMATS | {NVFP4.name: NVFP4}
"""The formats of the casts, and of a product's second operand."""
