"""torchao's MX and NVFP4 casts, and the emulated convolution built from them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import torch_qops
from benchmarks.harness import Call, Peer
from benchmarks.product_case import Operand, ProductCase
from torch_qops.formats import BLOCK_SIZE, FORMATS

_ELEMENT_TYPES = {
    name: format.native_dtype or name.removeprefix("mx")
    for name, format in FORMATS.items()
    if not format.is_integer
}


def _make_decode_call(operand: Operand, dtype: torch.dtype) -> Call:
    element_type = _ELEMENT_TYPES[operand.format]
    data = (
        operand.data.view(element_type)
        if element_type in (torch.float8_e4m3fn, torch.float8_e5m2)
        else operand.data
    )
    return partial(to_dtype, data, operand.scale.view(torch.float8_e8m0fnu), element_type, BLOCK_SIZE, dtype)


def _make_nvfp4_cast_to_peer(x: Tensor, tensor_scale: Tensor | None) -> Peer:
    call = partial(NVFP4Tensor.to_nvfp4, x.flatten(0, -2), per_tensor_scale=tensor_scale)
    return Peer(
        "torchao", call, lambda result: result.dequantize(torch.float32).view(x.shape), tolerance=0.01
    )


def _make_nvfp4_cast_from_peer(operand: Operand, dtype: torch.dtype) -> Peer:
    encoded = NVFP4Tensor.to_nvfp4(operand.values.flatten(0, -2), per_tensor_scale=operand.tensor_scale)
    return Peer(
        "torchao", partial(encoded.dequantize, dtype), lambda result: result.view(operand.values.shape)
    )


def make_cast_to_peers(
    x: Tensor, format: str, scale_rule: str, tensor_scale: Tensor | None
) -> Iterator[Peer]:
    """Yields nothing for what torchao lacks. Its `floor` rule, the cheapest, substitutes for `tosa`."""
    if format == "mxint8" or x.dtype == torch.float16:
        return
    if format == "nvfp4":
        yield _make_nvfp4_cast_to_peer(x, tensor_scale)
        return
    mode = ScaleCalculationMode("floor" if scale_rule == "tosa" else scale_rule)

    def convert_output(result: tuple[Tensor, Tensor]) -> Tensor:
        scale, data = (part.view(torch.uint8) for part in result)
        return torch_qops.cast_from_block_scaled(data, scale.view(*data.shape[:-1], -1), format)

    call = partial(to_mx, x, _ELEMENT_TYPES[format], BLOCK_SIZE, mode)
    yield Peer("torchao", call, convert_output, tolerance=0.2 if scale_rule == "tosa" else 0.01)


def make_cast_from_peers(operand: Operand, dtype: torch.dtype) -> Iterator[Peer]:
    if operand.format == "nvfp4":
        yield _make_nvfp4_cast_from_peer(operand, dtype)
    elif operand.format in _ELEMENT_TYPES:
        yield Peer("torchao", _make_decode_call(operand, dtype))


def make_emulation_peer(case: ProductCase) -> Peer:
    input, weight = (_make_decode_call(operand, torch.float32) for operand in (case.input, case.weight))
    return Peer("torchao emulation", lambda: case.layer.run_float(input(), weight(), case.bias))
