"""The affine operations inside PyTorch: quantized tensors, oneDNN's add, and the decomposed operators."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.ao.quantization.fx._decomposed  # Registers torch.ops.quantized_decomposed.
from torch import Tensor

from benchmarks.affine_case import AffineCase, Encoding
from benchmarks.harness import Call, Peer
from benchmarks.interfaces import make_compiled_call

_QUANTIZED_DTYPES = {torch.int8: torch.qint8, torch.uint8: torch.quint8, torch.int32: torch.qint32}


def _make_quantized_tensor(x: Tensor, encoding: Encoding, axis: int | None) -> Tensor:
    if axis is not None:
        return torch._make_per_channel_quantized_tensor(x, encoding.scale.double(), encoding.zero_point, axis)
    # Wrap the whole storage, so that a slice stays a slice.
    storage = x.new_empty(0).set_(x.untyped_storage())
    quantized = torch._make_per_tensor_quantized_tensor(storage, *encoding.parameters)
    return quantized.as_strided(x.shape, x.stride(), x.storage_offset())


def _make_builtin_call(case: AffineCase) -> Call:
    x, *others = (
        x if x.is_floating_point() else _make_quantized_tensor(x, source, case.axis)
        for x, source in zip(case.operands, case.sources, strict=True)
    )
    dtype, scale, zero_point = case.target
    if case.operator == "add":
        return partial(torch.ops.quantized.add.default, x, *others, scale, zero_point)
    if case.operator == "dequantize":
        return x.dequantize
    quantized_dtype = _QUANTIZED_DTYPES[dtype]
    if case.operator != "quantize":
        return lambda: torch.quantize_per_tensor(x.dequantize(), scale, zero_point, quantized_dtype)
    if case.axis is None:
        return partial(torch.quantize_per_tensor, x, scale, zero_point, quantized_dtype)
    if case.axis > 1:  # The built-in rejects such an axis of a channels_last tensor.
        x = x.contiguous()
    return partial(torch.quantize_per_channel, x, scale, zero_point, case.axis, quantized_dtype)


def _are_dense_with_same_shape(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.is_contiguous() or a.is_contiguous(memory_format=torch.channels_last))


def _make_onednn_add_call(case: AffineCase) -> Call:
    # Its AVX-512 loop reads codes above 127 as negative, so it gets the same values in 7 bits.
    a, b = (
        (x >> 1, source.scale * 2, source.zero_point // 2)
        for x, source in zip(case.operands, case.sources, strict=True)
    )
    return partial(torch.ops.onednn.qadd.tensor, *a, *b, *case.target.parameters, torch.uint8)


def make_builtin_peers(case: AffineCase) -> Iterator[Peer]:
    if {case.sources[0].dtype, case.target.dtype} <= {torch.float32, *_QUANTIZED_DTYPES}:
        yield Peer(
            "built-in",
            _make_builtin_call(case),
            convert_output=lambda y: y.int_repr() if y.is_quantized else y,
        )
    if (
        case.operator == "add"
        and case.target.dtype == torch.uint8
        and _are_dense_with_same_shape(*case.operands)
    ):
        yield Peer("onednn.qadd", _make_onednn_add_call(case))


def _get_decomposed_step(direction: str, encoding: Encoding, axis: int | None) -> tuple:
    """An operator and its arguments after the first."""
    if encoding.dtype.is_floating_point:
        return torch.ops.aten.to.dtype, (torch.float32 if direction == "dequantize" else encoding.dtype,)
    limits = torch.iinfo(encoding.dtype)
    kind, axes = ("channel", [axis]) if encoding.per_channel else ("tensor", [])
    operator = getattr(torch.ops.quantized_decomposed, f"{direction}_per_{kind}").default
    return operator, (*encoding.parameters, *axes, limits.min, limits.max, encoding.dtype)


def make_decomposed_peer(case: AffineCase, *, compile: bool) -> Peer:
    decoders = [_get_decomposed_step("dequantize", source, case.axis) for source in case.sources]
    encode, encode_args = _get_decomposed_step("quantize", case.target, case.axis)

    def run_decomposed(*operands: Tensor) -> Tensor:
        dequantized = [decode(x, *args) for x, (decode, args) in zip(operands, decoders, strict=True)]
        return encode(sum(dequantized[1:], dequantized[0]), *encode_args)

    if compile:
        return Peer("Inductor", make_compiled_call(run_decomposed, *case.operands))
    return Peer("decomposed", partial(run_decomposed, *case.operands))
