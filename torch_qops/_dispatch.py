"""Dispatches a public function to its operator: directly, or through `torch.ops` when traced."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from ._extension import _C
from ._torch_private import get_schema

_INTEGERS = int | torch.SymInt
_NUMBERS = float | torch.SymFloat | _INTEGERS


def is_parameter(name: str) -> bool:
    """Whether this argument of an affine operator is a number in some overloads and a tensor in others."""
    return name.endswith(("scale", "zero_point")) and not name.startswith("weight")


def convert_to_tensor(value: Any, name: str) -> Any:
    """A scale or zero point as a tensor. A value that cannot be one is left for the operator to reject."""
    if isinstance(value, Tensor):
        return value
    if name.endswith("scale") and isinstance(value, _NUMBERS):
        dtype = torch.float64
    elif isinstance(value, _INTEGERS) and -(2**63) < value < 2**63:
        dtype = torch.int64
    else:
        return torch.as_tensor(value) if hasattr(value, "__array__") else value
    # Multiplying keeps the number symbolic, whereas a constructor would specialize on it.
    return torch.ones((), dtype=dtype, device="cpu") * value


def call_with_constants(packet: Any, arguments: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """Calls the overload for compilers, given the positional arguments by name.

    Numbers that change between calls become tensors. The others stay numbers.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Imports sympy, which is slow.

    args = []
    constants = []
    for name, value in arguments.items():
        valid_types = _NUMBERS if name.endswith("scale") else _INTEGERS
        is_constant = is_parameter(name) and isinstance(value, valid_types) and has_static_value(value)
        constants.append(float(value) if is_constant else 0.0)
        args.append(None if is_constant else convert_to_tensor(value, name) if is_parameter(name) else value)
    return packet.mixed(*args, **kwargs, constants=constants)


def _pop_dynamic_bounds(arguments: dict[str, Any]) -> tuple[int, int] | None:
    """Removes valid bounds that change between compiled calls, as the operator would recompile for each."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Imports sympy, which is slow.

    low = arguments["quant_min"]
    high = arguments["quant_max"]
    if all(not isinstance(bound, int) or has_static_value(bound) for bound in (low, high)):
        return None
    limits = torch.iinfo(arguments["dtype"] if "dtype" in arguments else arguments["a"].dtype)
    low = limits.min if low is None else low
    high = limits.max if high is None else high
    if not limits.min <= low <= high <= limits.max:
        return None
    arguments["quant_min"] = arguments["quant_max"] = None
    return low, high


class OverloadDispatcher:
    """Selects an operator's overload, given all arguments in the order of its last overload's schema.

    `call_direct` calls the C++ dispatcher if possible. `call_traced` uses `torch.ops`, for compilers.
    """

    def __init__(self, name: str) -> None:
        self.packet = getattr(torch.ops.torch_qops, name)
        overloads = [o for o in ("default", "tensor", "out", "tensor_out") if o in self.packet.overloads()]
        arguments = get_schema(getattr(self.packet, overloads[-1])).arguments
        names = [argument.name for argument in arguments]
        positional_count = sum(not argument.kwarg_only for argument in arguments)
        parameters = [name for name in names if is_parameter(name) and "tensor" in overloads]
        # Dynamo guards each value that `call_traced` reads, on every compiled call. A string takes one guard.
        groups = names[:positional_count], names[positional_count:], parameters
        self.signature = ";".join(" ".join(group) for group in groups)
        self.call_direct: Callable[..., Any] = _C.make_dispatcher(
            f"torch_qops::{name}", [o.removeprefix("default") for o in overloads], names, self.call_traced
        )

    def call_traced(self, *values: Any) -> Any:
        positional, keywords, parameters = [group.split() for group in self.signature.split(";")]
        arguments = {name: value for name, value in zip(positional + keywords, values, strict=True)}
        has_bounds = arguments.get("quant_min") is not None or arguments.get("quant_max") is not None
        bounds = _pop_dynamic_bounds(arguments) if has_bounds and is_dynamo_compiling() else None

        non_numbers = [name for name in parameters if not isinstance(arguments[name], _NUMBERS)]
        if proxies := [arguments[name] for name in non_numbers if isinstance(arguments[name], Proxy)]:
            # torch.fx does not know a traced value's type, so the overload is selected at run time.
            function = getattr(import_module(__package__), self.packet.__name__)
            return handle_torch_function(function, proxies, **arguments)
        takes_tensors = parameters and (non_numbers or arguments.get("axis") is not None)
        kwargs = {
            name: arguments[name]
            for name in keywords
            if arguments[name] is not None or name not in ("axis", "out")
        }
        # Exported programs keep the documented overloads.
        if takes_tensors and "out" not in kwargs and is_dynamo_compiling() and not is_exporting():
            result = call_with_constants(self.packet, {name: arguments[name] for name in positional}, kwargs)
        else:
            converted = parameters if takes_tensors else []
            args = [
                convert_to_tensor(arguments[name], name) if name in converted else arguments[name]
                for name in positional
            ]
            if "out" in kwargs:
                (self.packet.tensor_out if takes_tensors else self.packet.out)(*args, **kwargs)
                result = kwargs["out"]
            else:
                result = (self.packet.tensor if takes_tensors else self.packet.default)(*args, **kwargs)
        return result.clamp_(*bounds) if bounds else result
