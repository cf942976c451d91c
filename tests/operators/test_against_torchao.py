"""The casts against torchao's, byte for byte, and the inputs on which torchao is wrong."""

import pytest
import torch
from torchao.prototype.mx_formats import constants, mx_tensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode

import torch_qops
from torch_qops.formats import FORMATS

from .support.blocks import (
    FLOAT_FORMATS,
    Operand,
    make_blocks_with_prefix,
    make_random_blocks,
    make_threshold_blocks,
    make_tie_blocks,
)
from .support.compare import assert_same_bits

FP6_NAMES = {"mxfp6_e2m3": constants.DTYPE_FP6_E2M3, "mxfp6_e3m2": constants.DTYPE_FP6_E3M2}


def get_element_dtype(format):
    return FORMATS[format].native_dtype or FP6_NAMES[format]


def cast_with_torchao(x, format, rule="floor"):
    """In the dtypes that torchao returns."""
    scale, data = mx_tensor.to_mx(x, get_element_dtype(format), 32, ScaleCalculationMode[rule.upper()])
    return Operand(data, scale)


def cast_to_bytes_with_torchao(x, format, rule="floor"):
    return Operand(*(part.view(torch.uint8) for part in cast_with_torchao(x, format, rule)))


def decode_with_torchao(operand, format, dtype=torch.float32):
    return mx_tensor.to_dtype(*operand, get_element_dtype(format), 32, dtype)


def round_trip(x, format, dtype=torch.float32):
    operand = torch_qops.cast_to_block_scaled(x, format, scale_rule="floor")
    return torch_qops.cast_from_block_scaled(*operand, format, dtype=dtype)


@pytest.mark.parametrize("format", FLOAT_FORMATS)
@pytest.mark.parametrize("rule", ["floor", "even", "rceil", "ceil"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bytes_and_decoded_values_match(isa, format, rule, dtype):
    blocks = [make_random_blocks(300, -80, 80), make_tie_blocks(format), torch.zeros(1, 32)]
    if rule != "rceil":  # Its threshold has a test of its own.
        blocks.append(make_threshold_blocks())
    x = torch.cat(blocks).to(dtype)
    assert_same_bits(
        torch_qops.cast_to_block_scaled(x, format, scale_rule=rule),
        cast_to_bytes_with_torchao(x, format, rule),
    )
    torchao_operand = cast_with_torchao(x, format, rule)
    assert_same_bits(
        torch_qops.cast_from_block_scaled(*torchao_operand, format, dtype=dtype),
        decode_with_torchao(torchao_operand, format, dtype),
    )


def test_rceil_differs_just_above_its_threshold():
    """Under rceil no scaled element should exceed 448, but this one does with torchao's float32 log2."""
    x = make_blocks_with_prefix([448 * (1 + 2**-22) * 2.0**40])

    def exceeds_format_max(scale):
        return (x[:, :1].double() / 2 ** (scale.double() - 127) > 448).all()

    assert exceeds_format_max(cast_to_bytes_with_torchao(x, "mxfp8_e4m3", "rceil").scale)
    assert not exceeds_format_max(torch_qops.cast_to_block_scaled(x, "mxfp8_e4m3", scale_rule="rceil")[1])


def test_the_smallest_scale_differs():
    """The value is representable, but torchao divides by 2^-126 and then labels the block 2^-127."""
    x = make_blocks_with_prefix([2**-120])
    assert_same_bits(cast_to_bytes_with_torchao(x, "mxfp8_e4m3").decode_values("mxfp8_e4m3").float(), x / 2)
    assert_same_bits(round_trip(x, "mxfp8_e4m3"), x)


def test_infinity_differs():
    """The format cannot hold infinity, and torchao turns it into an ordinary finite block."""
    x = make_blocks_with_prefix([torch.inf, 1])
    assert cast_to_bytes_with_torchao(x, "mxfp8_e4m3").decode_values("mxfp8_e4m3").isfinite().all()
    assert round_trip(x, "mxfp8_e4m3").isnan().all()


def test_decoding_to_float16_differs():
    """The value is a float16, but torchao first narrows its scale of 2^-25, which is not."""
    x = make_blocks_with_prefix([2**-10])
    assert (decode_with_torchao(cast_with_torchao(x, "mxfp8_e5m2"), "mxfp8_e5m2", torch.float16) == 0).all()
    assert_same_bits(round_trip(x, "mxfp8_e5m2", torch.float16), x.half())
