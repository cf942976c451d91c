"""Recognizes the quantize and dequantize nodes of `quantized_decomposed`."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._torch_private import OpOverload
from ._graph import get_arguments, get_attribute, get_input

# Quantizing to int32 is excluded: PyTorch does it in float32 and torch_qops in float64.
_DTYPES = {
    "quantize": (torch.int8, torch.uint8, torch.int16),
    "dequantize": (torch.int8, torch.uint8, torch.int16, torch.int32),
}
_FLOAT32 = torch.finfo(torch.float32)


class Cast(NamedTuple):
    """A quantize or dequantize node."""

    node: fx.Node
    input: fx.Node
    scale: Any
    """A number or a node, as is `zero_point`, which per channel may also be None."""
    zero_point: Any
    axis: int | None
    quant_min: int
    quant_max: int
    dtype: torch.dtype

    @property
    def has_number_parameters(self) -> bool:
        return not isinstance(self.scale, fx.Node)

    @property
    def bounds(self) -> dict[str, int]:
        return {"quant_min": self.quant_min, "quant_max": self.quant_max}


def is_cast(node: fx.Node) -> bool:
    prefixes = ("quantized_decomposed.quantize_", "quantized_decomposed.dequantize_")
    return str(node.target).startswith(prefixes)


def is_choose_qparams(node: fx.Node) -> bool:
    return str(node.target).startswith("quantized_decomposed.choose_qparams")


def parse_cast(node: Any, direction: str) -> Cast | None:
    """`direction` is "quantize" or "dequantize". Does not check the scale and the zero point."""
    if not isinstance(node, fx.Node) or not isinstance(node.target, OpOverload):
        return None
    name = node.target.name().removeprefix(f"quantized_decomposed::{direction}_")
    if name not in ("per_tensor", "per_tensor.tensor", "per_channel"):
        return None
    arguments = get_arguments(node)
    scale = arguments.get("scale", arguments.get("scales"))
    zero_point = arguments.get("zero_point", arguments.get("zero_points"))
    bounds = arguments["quant_min"], arguments["quant_max"]
    cast = Cast(
        node, arguments["input"], scale, zero_point, arguments.get("axis"), *bounds, arguments["dtype"]
    )
    if cast.dtype not in _DTYPES[direction] or arguments.get("out_dtype") not in (None, torch.float32):
        return None
    has_valid_bounds = all(isinstance(bound, int) for bound in bounds) and cast.quant_min <= cast.quant_max
    return cast if has_valid_bounds else None


def match_exact_cast(node: Any, direction: str) -> Cast | None:
    """As `parse_cast`, for the nodes that torch_qops reproduces bit for bit."""
    cast = parse_cast(node, direction)
    if cast is None:
        return None
    if cast.has_number_parameters:
        is_exact = isinstance(cast.zero_point, int) and are_parameters_valid(
            torch.tensor(cast.scale, dtype=torch.float64), torch.tensor(cast.zero_point), cast.dtype
        )
    elif cast.axis is not None:
        is_exact = _is_exact_per_channel(cast, direction)
    else:
        is_exact = _is_exact_with_tensors(cast)
    return cast if is_exact else None


def is_dynamic_parameter(value: Any) -> bool:
    """Whether `choose_qparams` computes this scale or zero point at run time."""
    is_item = isinstance(value, fx.Node) and value.target is operator.getitem
    return is_item and is_choose_qparams(get_input(value))


def are_parameters_valid(scale: Tensor, zero_point: Tensor, dtype: torch.dtype) -> bool:
    """PyTorch accepts parameters that torch_qops rejects."""
    is_integer = not zero_point.is_floating_point() and zero_point.dtype != torch.bool
    if scale.dtype not in (torch.float32, torch.float64) or not is_integer:
        return False
    limits = torch.iinfo(dtype)
    is_scale_in_range = (scale >= _FLOAT32.tiny) & (scale <= _FLOAT32.max)
    is_zero_point_in_range = (zero_point.double() >= limits.min) & (zero_point.double() <= limits.max)
    return bool(is_scale_in_range.all() and is_zero_point_in_range.all())


def _is_exact_with_tensors(cast: Cast) -> bool:
    # `choose_qparams` returns an infinite scale for an input with an infinity, which torch_qops rejects.
    if is_dynamic_parameter(cast.scale):
        return False
    scale = _get_parameter_example(cast.scale)
    zero_point = _get_parameter_example(cast.zero_point)
    return (
        scale is not None and zero_point is not None and are_parameters_valid(scale, zero_point, cast.dtype)
    )


def _get_parameter_example(parameter: fx.Node) -> Tensor | None:
    """A constant's value, or else a valid value of the parameter's dtype, if that is known."""
    if parameter.op != "get_attr" and "val" in parameter.meta:
        return torch.ones((), dtype=parameter.meta["val"].dtype)
    return get_attribute(parameter)


def _is_exact_per_channel(cast: Cast, direction: str) -> bool:
    """PyTorch's per-channel operators, unlike its others, compute in the dtypes of their parameters."""
    scale = get_attribute(cast.scale)
    zero_point = (
        torch.zeros(1, dtype=torch.int64) if cast.zero_point is None else get_attribute(cast.zero_point)
    )
    if scale is None or zero_point is None or scale.dim() != 1 or zero_point.dim() != 1:
        return False
    if not are_parameters_valid(scale, zero_point, cast.dtype):
        return False
    if direction == "quantize":
        return scale.dtype == torch.float32
    if cast.dtype == torch.int32:
        return scale.dtype == torch.float32 and not zero_point.any()
    # A narrow zero point makes PyTorch's subtraction wrap. A float64 product of these operands is exact.
    subtraction_is_exact = zero_point.dtype in (torch.int32, torch.int64) or not zero_point.any()
    return subtraction_is_exact and torch.equal(scale.float().to(scale.dtype), scale)


def propagate_examples(graph: fx.Graph) -> None:
    """Records example values for the casts and folded constants, which `convert_pt2e` inserts without any."""
    for node in graph.nodes:
        if "val" not in node.meta and isinstance(attribute := get_attribute(node), Tensor):
            node.meta["val"] = attribute.detach().to("meta")
        if is_cast(node) and "val" not in node.meta and "val" in get_input(node).meta:
            arguments = get_arguments(node)
            dtype = (
                (arguments["out_dtype"] or torch.float32) if "out_dtype" in arguments else arguments["dtype"]
            )
            node.meta["val"] = torch.empty_like(get_input(node).meta["val"], dtype=dtype)
