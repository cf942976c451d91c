"""Every operator defined in plain eager PyTorch, for reading, testing and devices without kernels.

Names, arguments, results and errors are those of the functions in `torch_qops`.
"""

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
from .casts import cast_from_block_scaled, cast_to_block_scaled
from .integer_products import lookup_table, quantized_conv2d, quantized_linear
from .layers import mx_conv, mx_fake_quantize, mx_linear
from .products import conv2d_block_scaled, matmul_t_block_scaled

__all__ = [
    "cast_from_block_scaled",
    "cast_to_block_scaled",
    "conv2d_block_scaled",
    "dequantize",
    "lookup_table",
    "matmul_t_block_scaled",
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
    "requantize",
    "rescale",
]
