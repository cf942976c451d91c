"""One affine operation with its data, in a form that torch_qops and every peer can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_qops
from benchmarks import limits
from benchmarks.harness import Call
from benchmarks.interfaces import make_operator_call

Shape = tuple[int, ...]
BYTE_DTYPES = (torch.int8, torch.uint8)

# Scales that spread a standard normal over each dtype (for int32, over an accumulator's usual range).
_SCALES = {torch.int8: 0.0291, torch.uint8: 0.0291, torch.int16: 1.37e-4, torch.int32: 7.3e-6}
_INTEGER_OF_SIZE = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}
_ZERO_POINTS = {torch.int8: -3, torch.uint8: 124, torch.int16: 0, torch.int32: 0}


def _make_channel_slice(x: Tensor) -> Tensor:
    return torch.cat([x, x], dim=1)[:, : x.shape[1]]


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda x: x,
    "channels_last": _to_channels_last,
    "channel slice": _make_channel_slice,
    "channels_last slice": lambda x: _make_channel_slice(_to_channels_last(x)),
    "broadcast": lambda x: x,  # The add's second operand is [C, 1, 1].
}


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Encoding(NamedTuple):
    """How real values are stored. Float dtypes ignore the parameters; tensors hold one per channel."""

    dtype: torch.dtype
    scale: Any = 1.0
    zero_point: Any = 0

    @property
    def per_channel(self) -> bool:
        return isinstance(self.scale, Tensor)

    @property
    def parameters(self) -> tuple[Any, ...]:
        return () if self.dtype.is_floating_point else (self.scale, self.zero_point)


def _make_encoding(dtype: torch.dtype, scale_factor: float, channels: int | None) -> Encoding:
    if dtype.is_floating_point:
        return Encoding(dtype)
    scale = _SCALES[dtype] * scale_factor
    zero_point = _ZERO_POINTS[dtype]
    if channels is None:
        return Encoding(dtype, scale, zero_point)
    return Encoding(dtype, scale * (0.75 + torch.rand(channels) / 2), torch.full((channels,), zero_point))


def _make_random_values(shape: Shape, dtype: torch.dtype) -> Tensor:
    count = torch.Size(shape).numel()
    # Sampling millions of normals would take longer than timing the row. A prime period divides no stride.
    values = torch.randn(min(count, 100_003))
    if not dtype.is_floating_point:
        values = torch_qops.quantize(values, _SCALES[dtype], _ZERO_POINTS[dtype], dtype)
    return values.to(dtype).repeat(-(-count // len(values)))[:count].view(shape)


@dataclass(frozen=True)
class AffineCase:
    """The operands are decoded, added if there are two, and encoded as `target`."""

    operator: str
    operands: list[Tensor]
    sources: list[Encoding]
    target: Encoding
    axis: int | None
    compute: str | None = None

    def make_call(self, interface: str = "function", **options: Any) -> Call:
        if self.compute is not None:
            options["compute"] = self.compute
        x = self.operands[0]
        source = self.sources[0]
        target = self.target
        if self.operator == "add":
            args = [x, *source.parameters, self.operands[1], *self.sources[1].parameters, *target.parameters]
            return make_operator_call(interface, "quantized_add_per_tensor", *args, **options)
        if self.axis is not None:
            options["axis"] = self.axis
        if self.operator == "rescale":
            ratio = torch.as_tensor(source.scale, dtype=torch.float64) / target.scale
            zero_points = _ZERO_POINTS[source.dtype], target.zero_point
            args = [x, *torch_qops.quantize_multiplier(ratio), *zero_points, target.dtype]
            return make_operator_call(interface, "rescale", *args, **options)
        args = [*source.parameters, *target.parameters]
        if self.axis is not None:
            args = [torch.as_tensor(arg) for arg in args]
            options["overload"] = "tensor"
        return make_operator_call(interface, self.operator, x, *args, target.dtype, **options)

    def allocate_output(self) -> Tensor:
        return torch.empty_like(self.operands[0], dtype=self.target.dtype)

    def make_memory_baseline(self, out: Tensor | None = None) -> Call:
        x = self.operands[0]
        # torch converts between integers at memory speed, but not between integers and floats.
        source = x.view(_INTEGER_OF_SIZE[x.dtype.itemsize])
        target = _INTEGER_OF_SIZE[self.target.dtype.itemsize]
        equivalent_call: Call
        if self.operator == "add":
            equivalent_call = partial(torch.add, *self.operands, out=out)
        elif out is None:
            equivalent_call = partial(source.to, target, copy=True)
        else:
            equivalent_call = partial(out.view(target).copy_, source)
        return limits.make_memory_baseline(
            self.operands,
            x.numel() * self.target.dtype.itemsize,
            equivalent_call=equivalent_call,
            reuse_output=out is not None,
        )


class AffineSpec(NamedTuple):
    """An `AffineCase` before its data exists."""

    operator: str
    source: torch.dtype
    target: torch.dtype
    shape: Shape
    layout: str = "contiguous"
    axis: int | None = None
    compute: str | None = None

    def __str__(self) -> str:
        parts = [
            self.operator,
            f"{format_dtype(self.source)}>{format_dtype(self.target)}",
            "x".join(map(str, self.shape)),
        ]
        parts += [self.layout] if self.layout != "contiguous" else []
        parts += [f"axis {self.axis}"] if self.axis is not None else []
        parts += [self.compute] if self.compute is not None else []
        return " ".join(parts)

    def build(self) -> AffineCase:
        channels = None if self.axis is None else self.shape[self.axis]
        apply_layout = LAYOUTS[self.layout]
        operands = [apply_layout(_make_random_values(self.shape, self.source))]
        sources = [_make_encoding(self.source, 1.0, channels)]
        if self.operator == "add":
            shape = (self.shape[1], 1, 1) if self.layout == "broadcast" else self.shape
            operands.append(apply_layout(_make_random_values(shape, self.source)))
            sources.append(_make_encoding(self.source, 0.83, None))
        target = _make_encoding(self.target, 1.37, channels if self.operator == "quantize" else None)
        return AffineCase(self.operator, operands, sources, target, self.axis, self.compute)
