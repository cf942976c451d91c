"""Block-scaled inputs, and a decoder on ml_dtypes that shares no code with the references."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from torch_qops.formats import FORMATS, WEIGHT_FORMATS

CAST_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
NUMPY_DTYPES = {
    "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
    "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp6_e3m2": ml_dtypes.float6_e3m2fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxint8": np.int8,
    "nvfp4": ml_dtypes.float4_e2m1fn,
}
NVFP4_NAN_SCALE = 0x7F
FLOAT_FORMATS = [format for format in FORMATS if format != "mxint8"]


def unpack_codes(data, format):
    """One code per element, without the bits that the format ignores."""
    if format.endswith("fp4"):
        return torch.stack([data % 16, data // 16], dim=-1).flatten(-2)
    return data % 64 if format.startswith("mxfp6") else data


def decode_elements(data, format):
    codes = unpack_codes(data, format).contiguous().numpy()
    values = torch.from_numpy(codes.view(NUMPY_DTYPES[format]).astype(np.float64))
    return values / 64 if format == "mxint8" else values


def decode_scales(scale):
    return torch.from_numpy(scale.contiguous().numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64))


def decode_nvfp4_scales(scale):
    values = decode_elements(scale, "mxfp8_e4m3")
    return values.masked_fill(values.signbit(), torch.nan)


class Operand(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor

    def decode_values(self, format):
        """Exact, in float64."""
        scales = decode_nvfp4_scales(self.scale) if format == "nvfp4" else decode_scales(self.scale)
        block_size = WEIGHT_FORMATS[format].block_size
        return decode_elements(self.data, format) * scales.repeat_interleave(block_size, dim=-1)

    def view_blocks(self):
        """A view of the data with one row of bytes per scale."""
        return self.data.unflatten(-1, (self.scale.shape[-1], -1))

    def view_native_dtypes(self, format):
        """The same bytes in PyTorch's own dtypes."""
        dtype = WEIGHT_FORMATS[format].native_dtype or torch.uint8
        return Operand(self.data.view(dtype), self.scale.view(WEIGHT_FORMATS[format].scale_dtype))


def make_random_bytes(shape, low=0, high=255):
    return torch.randint(low, high + 1, shape, dtype=torch.uint8)


def make_random_operand(shape, format, *scale_range):
    """Any finite codes, with random bits where the format ignores them. By default scales are 1/8 to 1."""
    *leading, channels = shape
    data = make_random_bytes([*leading, channels // WEIGHT_FORMATS[format].elements_per_byte])
    if format.startswith("mxfp8"):
        data[~decode_elements(data, format).isfinite()] = 0
    scale_range = scale_range or ((0x20, 0x38) if format == "nvfp4" else (124, 127))
    return Operand(
        data, make_random_bytes([*leading, channels // WEIGHT_FORMATS[format].block_size], *scale_range)
    )


def make_tensor_scale(format):
    return torch.rand([]) + 0.1 if format == "nvfp4" else None


def make_exhaustive_operand(format):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    blocks = 256 // WEIGHT_FORMATS[format].bytes_per_block
    return Operand(data, torch.arange(256, dtype=torch.uint8).unsqueeze(1).repeat(1, blocks))


def make_blocks_with_prefix(values, dtype=torch.float32, count=19):
    """Equal blocks, more of them than a vector of scales holds, that are zero after `values`."""
    x = torch.zeros(count, 32, dtype=dtype)
    x[:, : len(values)] = torch.tensor(values, dtype=dtype)
    return x


def make_random_blocks(count, min_exponent=-20, max_exponent=12):
    """Float32 blocks of many magnitudes, whose elements span enough binades to reach subnormal codes."""
    elements = torch.randn(count, 32) * 2.0 ** -torch.randint(12, [count, 32])
    return elements * 2.0 ** torch.randint(min_exponent, max_exponent + 1, [count, 1])


def make_threshold_blocks():
    """Blocks whose largest magnitude is on, or one float32 step from, each threshold of each scale rule."""
    grid = 1 + torch.arange(129) / 128
    max_magnitudes = torch.cat([grid, grid.nextafter(torch.tensor(0.0)), grid.nextafter(torch.tensor(4.0))])
    x = torch.rand(len(max_magnitudes), 32) * 1.9 - 0.95
    rows = torch.arange(len(max_magnitudes))
    x[rows, rows % 32] = torch.where(rows % 3 == 0, -max_magnitudes, max_magnitudes)
    return x


def make_tie_blocks(format):
    """Every value of a format, each midpoint between two, and their neighbors, at scale 1."""
    values = decode_elements(torch.arange(256, dtype=torch.uint8), format).float()
    values = values[values.abs() <= FORMATS[format].largest].unique()
    points = torch.cat([values, (values[1:] + values[:-1]) / 2, torch.tensor([-0.0])])
    points = torch.cat([points, points.nextafter(points * 0), points.nextafter(points * 2)])
    points = points.clamp(-FORMATS[format].largest, FORMATS[format].largest)
    rows = torch.nn.functional.pad(points, (0, -len(points) % 31)).view(-1, 31)
    return torch.nn.functional.pad(rows, (1, 0), value=FORMATS[format].largest)
