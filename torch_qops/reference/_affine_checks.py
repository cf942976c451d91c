"""Argument checks of the affine operators. Parameters are returned as tensors that broadcast to the data."""

from collections.abc import Collection

import torch
from torch import Tensor

from ._checks import ArgumentChecker
from ._overlap import has_internal_overlap, has_partial_overlap

EIGHT_BIT_DTYPES = (torch.int8, torch.uint8)
INTEGER_DTYPES = (*EIGHT_BIT_DTYPES, torch.int16, torch.int32)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
SCALE_DTYPES = (torch.float32, torch.float64)
ZERO_POINT_DTYPES = (*INTEGER_DTYPES, torch.int64, torch.uint16, torch.uint32, torch.uint64)
ROUNDINGS = ("half_even", "half_up", "half_away", "double")
COMPUTE_MODES = ("float32", "float64", "int64")
TVM_COMPUTE_MODES = ("tvm_float32", "tvm_float64")
MAX_SHIFT = 62


class AffineChecker(ArgumentChecker):
    def __init__(
        self,
        operator: str,
        name: str,
        first_operand: Tensor,
        dtypes: Collection[torch.dtype],
        *,
        axis: int | None = None,
        per_tensor: bool = False,
    ) -> None:
        super().__init__(operator, name, first_operand, dtypes)
        if axis is not None:
            self.check_integer("axis", axis, -first_operand.dim(), first_operand.dim() - 1)
        self.axis = axis
        self.per_tensor = per_tensor

    def check_scale(
        self, name: str, scale: float | Tensor, working_dtype: torch.dtype, *, is_divisor: bool = False
    ) -> Tensor:
        """Returns float64, since a reciprocal is taken before rounding to the working type."""
        scale = self._read_scale(name, scale)
        self.check_scale_values(name, scale, working_dtype)
        if is_divisor:
            self.check_values(name, scale, scale >= 2.0**-126, "be at least 2^-126")
        return scale.to(self.first_operand.device)

    def check_add_scale_ratio(
        self, name: str, scale: float | Tensor, out_scale: float | Tensor, compute: str
    ) -> None:
        """Rejects the scales of an add that the runtime named by `compute` does not support."""
        scale = self._read_scale(name, scale).float()
        out_scale = self._read_scale("out_scale", out_scale).float()
        if scale.is_meta or out_scale.is_meta:
            return
        if compute == "xnnpack":
            ratio = (scale.cpu() / out_scale.cpu()).item()
            is_valid = 2**-10 <= ratio < 2**8
            expectation = "be in [2^-10, 2^8) times out_scale"
        else:
            self.expect(scale.item() > 0, name, "be positive in torch.float32 (compute is litert)", 0)
            ratio = scale.item() / out_scale.item()
            is_valid = ratio < 2**19
            expectation = "be under 2^19 times out_scale"
        self.expect(is_valid, name, f"{expectation} (compute is {compute})", f"a ratio of {ratio}")

    def check_zero_point(self, name: str, zero_point: int | Tensor, dtype: torch.dtype) -> Tensor:
        limits = torch.iinfo(dtype)
        if not hasattr(zero_point, "__array__"):
            self.check_integer(name, zero_point, limits.min, limits.max)
            return torch.tensor(zero_point, device=self.first_operand.device)
        zero_point = torch.as_tensor(zero_point)
        return self.check_integer_tensor(name, zero_point, ZERO_POINT_DTYPES, limits.min, limits.max)

    def check_integer_tensor(
        self, name: str, values: Tensor, dtypes: Collection[torch.dtype], low: int, high: int
    ) -> Tensor:
        values = self._check_parameter(name, values, dtypes)
        widened = values.double()  # Unlike int64, this cannot wrap a uint64 into range.
        self.check_values(name, widened, (widened >= low) & (widened <= high), f"be in [{low}, {high}]")
        return values.to(self.first_operand.device, torch.int64)

    def check_bounds(
        self, dtype: torch.dtype, quant_min: int | None, quant_max: int | None
    ) -> tuple[int, int]:
        limits = torch.iinfo(dtype)
        low = limits.min if quant_min is None else quant_min
        high = limits.max if quant_max is None else quant_max
        self.check_integer("quant_min", low, limits.min, limits.max)
        self.check_integer("quant_max", high, limits.min, limits.max)
        self.expect(low <= high, "quant_min", f"be at most quant_max ({high})", low)
        return low, high

    def check_compute(self, compute: str | None, rounding: str, modes: Collection[str]) -> str | None:
        """Returns `compute`, or "int64" where the rounding implies it."""
        self.check_choice("compute", compute, (*modes, None))
        self.check_choice("rounding", rounding, ROUNDINGS)
        if rounding != "double":
            return compute
        self.expect(compute in (None, "int64"), "compute", "be int64 (rounding is double)", compute)
        return "int64"

    def prepare_output(self, out: Tensor | None, dtype: torch.dtype, **operands: Tensor) -> Tensor:
        """Returns `out` once it is checked, or else an empty tensor in the result's layout."""
        shape = torch.broadcast_shapes(*(operand.shape for operand in operands.values()))
        if out is None:
            for operand in operands.values():
                if operand.shape == shape:
                    return torch.empty_like(operand, dtype=dtype)
            return self.first_operand.new_empty(shape, dtype=dtype)
        self.check_tensor("out", out, (dtype,))
        self.expect(out.shape == shape, "out", f"have the result's shape {list(shape)}", list(out.shape))
        self.expect(
            not has_internal_overlap(out), "out", "store each element once", f"strides {out.stride()}"
        )
        for name, operand in operands.items():
            self.expect(
                not has_partial_overlap(out, operand),
                "out",
                f"alias {name} exactly or share no memory with it",
                "a partial overlap",
            )
        return out

    def _read_scale(self, name: str, scale: float | Tensor) -> Tensor:
        """Returns float64. A number stays on the CPU, so that its value is checked for meta data too."""
        if isinstance(scale, int | float):
            scale = torch.tensor(scale, dtype=torch.float64, device="cpu")
        elif hasattr(scale, "__array__"):
            scale = torch.as_tensor(scale)
        return self._check_parameter(name, scale, FLOAT_DTYPES).double()

    def _check_parameter(self, name: str, value: Tensor, dtypes: Collection[torch.dtype]) -> Tensor:
        x = self.first_operand
        self.check_tensor(name, value, dtypes, allow_cpu_scalar=True)
        if value.numel() == 1:
            return value.reshape(())
        shape = list(value.shape)
        self.expect(not self.per_tensor, name, "have one element", f"shape {shape}")
        if self.axis is None:
            sizes = zip(reversed(shape), reversed(x.shape), strict=False)
            is_valid = value.dim() <= x.dim() and all(size in (1, x_size) for size, x_size in sizes)
            self.expect(is_valid, name, f"broadcast to x's shape {list(x.shape)}", shape)
            return value
        channels = x.shape[self.axis]
        self.expect(shape == [channels], name, f"have shape [{channels}] (axis {self.axis} of x)", shape)
        return value.reshape(channels, *[1] * (x.dim() - 1 - self.axis % x.dim()))
