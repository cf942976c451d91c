"""The operators under `torch.vmap`. The batch becomes a leading dimension where an operator accepts one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._torch_private import (
    OpOverload,
    custom_function_call_vmap_helper,
    get_schema,
    retrieve_current_functorch_interpreter,
)

type Operator = Callable[..., Any]

_LIBRARY = torch.library.Library("torch_qops", "FRAGMENT")


def register_vmap_rule(op: OpOverload) -> None:
    name = op.overloadpacket.__name__
    arguments = get_schema(op).arguments
    keyword = next((a.name for a in arguments if a.kwarg_only and "Tensor" in str(a.type)), None)
    if keyword is None:
        torch.library.register_vmap(op, partial(_call_batched, op, name))
        return

    # `register_vmap` rejects a keyword-only tensor, so the rule receives it as the last positional.
    def call_operator(*args: Any, **kwargs: Any) -> Any:
        return op(*args[:-1], **{keyword: args[-1]}, **kwargs)

    def run_kernel(*args: Any, **kwargs: Any) -> Any:
        interpreter: Any = retrieve_current_functorch_interpreter()
        rule = partial(_call_batched, call_operator, name)
        tensor = kwargs.pop(keyword, None)
        return custom_function_call_vmap_helper(interpreter, rule, call_operator, *args, tensor, **kwargs)

    _LIBRARY.impl(op, run_kernel, "FuncTorchBatched")


def _call_batched(
    op: Operator, name: str, info: Any, in_dims: Sequence[int | None], *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    mapped = {index for index, dim in enumerate(in_dims) if isinstance(dim, int)}
    values = [value.movedim(in_dims[i], 0) if i in mapped else value for i, value in enumerate(args)]
    result = _RULES[name](op, info.batch_size, mapped, values, kwargs)
    if result is None:
        result = _call_per_item(op, info.batch_size, mapped, values, kwargs)
    return result, (0, 0) if isinstance(result, tuple) else 0


def _call_per_item(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    if batch_size == 0:  # One placeholder item gives the results' shapes. 1 is a valid scale and zero point.
        values = [
            value.new_ones(1, *value.shape[1:]) if i in mapped else value for i, value in enumerate(values)
        ]
    results = [
        op(*(value[item] if i in mapped else value for i, value in enumerate(values)), **kwargs)
        for item in range(max(batch_size, 1))
    ]
    if isinstance(results[0], tuple):
        return tuple(torch.stack(parts)[:batch_size] for parts in zip(*results, strict=True))
    return torch.stack(results)[:batch_size]


def _expand_batch(batch_size: int, mapped: set[int], values: list[Any], *indices: int) -> None:
    for i in set(indices) - mapped:
        values[i] = values[i].expand(batch_size, *values[i].shape)


def _align_ranks(mapped: set[int], values: list[Any], operands: Sequence[int]) -> None:
    """Gives mapped operands the same rank, so that their batches line up when they broadcast."""
    rank = max(values[i].dim() - (i in mapped) for i in operands)
    for i in mapped.intersection(operands):
        values[i] = values[i][(slice(None), *[None] * (rank + 1 - values[i].dim()))]


def _batch_blockwise(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    *arguments, _tensor_scale = values
    operands = {i for i, value in enumerate(arguments) if isinstance(value, Tensor)}
    # An item with no dimensions would form blocks across the batch.
    if not mapped <= operands or any(values[i].dim() < 2 for i in mapped):
        return None
    _expand_batch(batch_size, mapped, values, *operands)
    return op(*values, **kwargs)


def _batch_unary(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    _expand_batch(batch_size, mapped, values, 0)
    rank = values[0].dim() - 1
    axis = kwargs.get("axis")
    parameters = [i for i, value in enumerate(values) if i > 0 and isinstance(value, Tensor)]
    max_dims = rank if axis is None else 1
    if (axis is not None and not -rank <= axis < rank) or any(
        values[i].dim() - (i in mapped) > max_dims for i in parameters
    ):
        return None
    if axis is not None:
        for i in parameters:
            values[i] = values[i][(..., *[None] * (rank - 1 - axis % rank))]
    _align_ranks(mapped | {0}, values, [0, *parameters])
    return op(*values, **{name: value for name, value in kwargs.items() if name != "axis"})


def _batch_add(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    if not mapped <= {0, 3}:
        return None
    _align_ranks(mapped, values, [0, 3])
    return op(*values, **kwargs)


def _batch_conv2d(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    if not mapped <= {0, 1}:
        return None
    _expand_batch(batch_size, mapped, values, 0, 1)
    images = values[0].shape[:2]
    return op(values[0].flatten(0, 1), values[1].flatten(0, 1), *values[2:], **kwargs).unflatten(0, images)


def _batch_matmul(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    if not mapped <= {0, 1, 2, 3} or any(values[i].dim() < 3 for i in mapped):
        return None
    for pair in ({0, 1}, {2, 3}):
        if pair & mapped:
            _expand_batch(batch_size, mapped, values, *pair)
            mapped = mapped | pair
    _align_ranks(mapped, values, range(4))
    return op(*values, **kwargs)


def _batch_layer(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    input, weight_data = values[:2]
    if mapped != {0} or input.dim() < weight_data.dim():
        return None
    if input.dim() == weight_data.dim():  # The items are unbatched.
        return op(*values)
    return op(input.flatten(0, 1), *values[1:]).unflatten(0, input.shape[:2])


def _batch_fake_quantize(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    x, format, axis, *options = values
    rank = x.dim() - 1
    return op(x, format, axis % rank + 1, *options) if mapped == {0} and -rank <= axis < rank else None


def _batch_quantized_conv2d(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    x = values[0]
    if mapped != {0} or x.dim() != 5:
        return None
    return op(x.flatten(0, 1), *values[1:], **kwargs).unflatten(0, x.shape[:2])


def _batch_quantized_linear(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    has_per_row_parameters = any(isinstance(value, Tensor) and value.numel() != 1 for value in values[1:3])
    if mapped != {0} or values[0].dim() < 2 or has_per_row_parameters:
        return None
    return op(*values, **kwargs)


def _batch_elementwise(
    op: Operator, batch_size: int, mapped: set[int], values: list[Any], kwargs: dict[str, Any]
) -> Any:
    return op(*values) if mapped == {0} else None


# A rule returns None for a call that must run once per item.
_RULES = {
    "quantized_conv2d": _batch_quantized_conv2d,
    "quantized_linear": _batch_quantized_linear,
    "lookup_table": _batch_elementwise,
    "mx_linear": _batch_layer,
    "mx_conv": _batch_layer,
    "mx_fake_quantize": _batch_fake_quantize,
    "quantize": _batch_unary,
    "dequantize": _batch_unary,
    "requantize": _batch_unary,
    "rescale": _batch_unary,
    "quantized_add_per_tensor": _batch_add,
    "quantized_add_per_tensor_int8": _batch_add,
    "quantized_add_per_tensor_uint8": _batch_add,
    "quantize_multiplier": _batch_elementwise,
    "cast_to_block_scaled": _batch_blockwise,
    "cast_from_block_scaled": _batch_blockwise,
    "conv2d_block_scaled": _batch_conv2d,
    "matmul_t_block_scaled": _batch_matmul,
}
