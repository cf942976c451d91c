"""Exact, fast quantized and MX block-scaled CPU operators for PyTorch."""

from . import _registration, mx, reference
from ._extension import available_isas, isa
from .affine import (
    dequantize,
    quantize,
    quantize_multiplier,
    quantized_add_per_tensor,
    quantized_add_per_tensor_int8,
    quantized_add_per_tensor_uint8,
    requantize,
    rescale,
)
from .block_scaled import (
    cast_from_block_scaled,
    cast_to_block_scaled,
    compute_tensor_scale,
    conv2d_block_scaled,
    matmul_t_block_scaled,
)
from .integer_products import lookup_table, quantized_conv2d, quantized_linear
from .layer_ops import mx_conv, mx_fake_quantize, mx_linear

__all__ = [
    "available_isas",
    "cast_from_block_scaled",
    "cast_to_block_scaled",
    "compute_tensor_scale",
    "conv2d_block_scaled",
    "dequantize",
    "isa",
    "lookup_table",
    "matmul_t_block_scaled",
    "mx",
    "mx_conv",
    "mx_fake_quantize",
    "mx_linear",
    "quantize",
    "quantize_multiplier",
    "quantized_add_per_tensor",
    "quantized_add_per_tensor_int8",
    "quantized_add_per_tensor_uint8",
    "quantized_conv2d",
    "quantized_linear",
    "reference",
    "requantize",
    "rescale",
]

_registration.register_operators()
