"""What PyTorch needs to know about the operators besides their C++ kernels."""

import math
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from . import reference
from ._dispatch import call_with_constants, convert_to_tensor, is_parameter
from ._extension import _C
from ._gradients import register_gradients
from ._torch_private import FunctionalTensorMode, OpOverload, get_schema, set_python_binding
from ._vmap import register_vmap_rule
from .formats import BLOCK_SIZE

_OPS = torch.ops.torch_qops


def _functionalize_call(
    mode: FunctionalTensorMode,
    op: OpOverload,
    types: tuple[type, ...],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Moves parameters that change between compiled calls into tensors: a float would cause a recompile."""
    if not any(isinstance(value, torch.SymFloat | torch.SymInt) for value in args):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    arguments = {
        argument.name: value for argument, value in zip(get_schema(op).arguments, args, strict=False)
    }
    with mode:
        if "out" not in kwargs:
            return call_with_constants(op.overloadpacket, arguments, kwargs)
        values = [
            convert_to_tensor(value, name) if is_parameter(name) else value
            for name, value in arguments.items()
        ]
        return op.overloadpacket.tensor_out(*values, **kwargs)


def _run_reference(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    if constants := kwargs.pop("constants", None):
        # The references take zero points as integers.
        numbers = [int(constant) if constant.is_integer() else constant for constant in constants]
        args = tuple(
            number if value is None and is_parameter(argument.name) else value
            for argument, value, number in zip(get_schema(op).arguments, args, numbers, strict=False)
        )
    result = getattr(reference, op.overloadpacket.__name__)(*args, **kwargs)
    return None if "out" in kwargs else result


def register_operators() -> None:
    register_gradients()
    _register_flop_formulas()
    for name in reference.__all__:
        packet = getattr(_OPS, name)
        overloads = [getattr(packet, overload) for overload in packet.overloads()]
        for op in overloads:
            schema = get_schema(op)
            # Inductor and exported programs call this. torch's own parser would add up to 8 us to each call.
            set_python_binding(op, _C.make_caller(schema.name, schema.overload_name, op.op))
            torch.library.register_kernel(op, "cuda", partial(_run_reference, op))
            if schema.returns:
                register_vmap_rule(op)
            if "mixed" in packet.overloads() and schema.overload_name in ("", "out"):
                torch.library.register_torch_dispatch(op, FunctionalTensorMode, _functionalize_call)


def _register_flop_formulas() -> None:
    @register_flop_formula(_OPS.conv2d_block_scaled)
    def count_conv2d_flops(*shapes: Any, out_shape: torch.Size, groups: int = 1, **_options: Any) -> int:
        return 2 * math.prod(out_shape) * math.prod(shapes[2][1:3]) * shapes[1][-1] * BLOCK_SIZE // groups

    @register_flop_formula(_OPS.matmul_t_block_scaled)
    def count_matmul_flops(*shapes: Any, out_shape: torch.Size, **_options: Any) -> int:
        return 2 * math.prod(out_shape) * shapes[1][-1] * BLOCK_SIZE

    @register_flop_formula([_OPS.mx_linear, _OPS.mx_conv])
    def count_layer_flops(*shapes: Any, out_shape: torch.Size, **_options: Any) -> int:
        weight_shape = shapes[1]
        channels = shapes[5]
        return 2 * math.prod(out_shape) * math.prod(weight_shape[1:-1]) * channels

    @register_flop_formula([_OPS.quantized_conv2d, _OPS.quantized_linear])
    def count_integer_product_flops(*shapes: Any, out_shape: torch.Size, **_options: Any) -> int:
        return 2 * math.prod(out_shape) * math.prod(shapes[3][1:])
