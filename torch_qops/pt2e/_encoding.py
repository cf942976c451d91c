"""The quantization parameters of a graph's integer values."""

from typing import NamedTuple

import torch
from torch import Tensor, fx

from ..affine import quantize
from ._casts import Cast


class Encoding(NamedTuple):
    """Static per-tensor quantization parameters."""

    scale: float
    zero_point: int
    dtype: torch.dtype
    quant_min: int
    quant_max: int

    @classmethod
    def from_cast(cls, cast: Cast) -> Encoding:
        return cls(float(cast.scale), cast.zero_point, cast.dtype, cast.quant_min, cast.quant_max)

    @property
    def parameters(self) -> tuple[float, int, torch.dtype]:
        return self.scale, self.zero_point, self.dtype

    @property
    def bounds(self) -> dict[str, int]:
        return {"quant_min": self.quant_min, "quant_max": self.quant_max}

    @property
    def max_magnitude(self) -> float:
        """One step beyond the values that the encoding represents."""
        step_count = max(self.quant_max - self.zero_point, self.zero_point - self.quant_min)
        return self.scale * (step_count + 1)

    def quantize_values(self, values: Tensor) -> Tensor:
        return quantize(values, *self.parameters, quant_min=self.quant_min, quant_max=self.quant_max)


class Quantized(NamedTuple):
    """An integer node, and the parameters that dequantize it."""

    node: fx.Node
    encoding: Encoding

    @property
    def operands(self) -> tuple[fx.Node, float, int]:
        return self.node, self.encoding.scale, self.encoding.zero_point
