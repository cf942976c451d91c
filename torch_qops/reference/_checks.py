"""Argument checks that both operator families use."""

from collections.abc import Collection, Sequence
from numbers import Integral

import torch
from torch import Tensor


class ArgumentChecker:
    """Checks the arguments of one call. A failure is a `RuntimeError` that names the operator."""

    def __init__(
        self, operator: str, name: str, first_operand: Tensor, dtypes: Collection[torch.dtype]
    ) -> None:
        """Checks `first_operand`. All other tensors must be on its device."""
        self.operator = operator
        self.first_operand_name = name
        self.first_operand = first_operand
        self.check_tensor(name, first_operand, dtypes)

    def make_error(self, message: str) -> RuntimeError:
        return RuntimeError(f"{self.operator}: {message}")

    def expect(self, condition: bool, name: str, expectation: str, actual: object) -> None:
        if not condition:
            raise self.make_error(f"expected {name} to {expectation}, got {actual}")

    def check_choice(self, name: str, value: object, choices: Collection[object]) -> None:
        self.expect(value in tuple(choices), name, f"be {_format_choices(choices)}", value)

    def check_integer(self, name: str, value: int, low: int, high: int = 2**63 - 1) -> None:
        self.expect(isinstance(value, Integral), name, "be an integer", value)
        self.expect(low <= value, name, f"be at least {low}", value)
        self.expect(value <= high, name, f"be at most {high}", value)

    def check_integer_list(self, name: str, values: int | Sequence[int], length: int, low: int) -> list[int]:
        """As in an operator's schema, a single integer is repeated `length` times."""
        values = list(values) if isinstance(values, Sequence) else [values] * length
        self.expect(len(values) == length, name, f"have {length} values", len(values))
        for value in values:
            self.check_integer(name, value, low, 2**31 - 1)
        return values

    def check_tensor(
        self, name: str, value: Tensor, dtypes: Collection[torch.dtype], *, allow_cpu_scalar: bool = False
    ) -> None:
        self.expect(isinstance(value, Tensor), name, "be a tensor", type(value).__name__)
        self.expect(value.layout == torch.strided, name, "be dense", value.layout)
        self.expect(value.dtype in dtypes, name, f"have dtype {_format_choices(dtypes)}", value.dtype)
        device = self.first_operand.device
        is_device_valid = value.device == device or (allow_cpu_scalar and value.is_cpu and value.dim() == 0)
        self.expect(is_device_valid, name, f"be on {device} (as {self.first_operand_name} is)", value.device)

    def check_rank(self, name: str, tensor: Tensor, rank: int, *, allow_higher: bool = False) -> None:
        is_valid = tensor.dim() >= rank if allow_higher else tensor.dim() == rank
        self.expect(
            is_valid, name, f"have {'at least ' if allow_higher else ''}{rank} dimensions", tensor.dim()
        )

    def check_values(self, name: str, values: Tensor, valid: Tensor, expectation: str) -> None:
        if not values.is_meta and not valid.all():
            raise self.make_error(f"expected {name} to {expectation}, got {values[~valid][0].item()}")

    def check_scale_values(self, name: str, scale: Tensor, working_dtype: torch.dtype) -> None:
        valid = (scale >= 0) & scale.to(working_dtype).isfinite()
        self.check_values(name, scale, valid, f"be finite in {working_dtype} and not negative")

    def check_broadcast(self, a_shape: Sequence[int], b_shape: Sequence[int]) -> torch.Size:
        for a_size, b_size in zip(reversed(a_shape), reversed(b_shape), strict=False):
            is_valid = a_size == b_size or 1 in (a_size, b_size)
            self.expect(is_valid, "b", f"broadcast with a's sizes {list(a_shape)}", list(b_shape))
        return torch.broadcast_shapes(a_shape, b_shape)


def _format_choices(choices: Collection[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
