"""Lowers convolutions and linear layers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..reference.integer_products import EIGHT_BIT_DTYPES, MAX_REDUCTION_LENGTH
from ._builder import Builder, LoweringError, expand_to_axes, require_example
from ._casts import are_parameters_valid, is_dynamic_parameter, parse_cast
from ._encoding import Encoding, Quantized
from ._graph import evaluate_constant, get_arguments
from ._operators import CONVOLUTIONS

_aten = torch.ops.aten
_qops = torch.ops.torch_qops


class _Weight(NamedTuple):
    data: fx.Node
    scale: fx.Node
    zero_point: fx.Node | None
    shape: torch.Size
    """In PyTorch's order: [OC, IC / groups, *kernel]."""


class _Input(NamedTuple):
    data: fx.Node
    scale: float | fx.Node
    zero_point: int | fx.Node
    scale_error: fx.Node | None = None
    """With dynamic quantization: zero, or not finite if the input has an infinity."""


class ProductLowering:
    def __init__(
        self, builder: Builder, constants: set[fx.Node], get_quantized: Callable[[fx.Node], Quantized | None]
    ) -> None:
        self.builder = builder
        self.constants = constants
        self.get_quantized = get_quantized
        # Layers that share a weight or an input share its lowered form.
        self.weights: dict[fx.Node, _Weight] = {}
        self.dynamic_inputs: dict[fx.Node, _Input] = {}

    def lower_product(self, node: fx.Node, encoding: Encoding | None) -> fx.Node:
        """Computes `node` in `encoding`, or in float32 if that is None."""
        builder = self.builder
        arguments = get_arguments(node)
        weight = self._lower_weight(arguments["weight"])
        x = self._lower_input(arguments["input"])
        bias = self._lower_bias(arguments["bias"], weight.shape[0], x.scale_error)
        output: list[Any] = list(encoding.parameters) if encoding else [1.0, 0, torch.float32]
        keywords: dict[str, Any] = encoding.bounds if encoding else {}
        if weight.zero_point is not None:
            keywords["weight_zero_point"] = weight.zero_point
        overload = "default"
        if x.scale_error is not None:
            overload = "tensor"
            output[:2] = map(builder.add_parameter, output[:2])
        operands = (x.scale, x.zero_point, weight.data, weight.scale, bias)
        if node.target not in CONVOLUTIONS:
            return builder.call(
                getattr(_qops.quantized_linear, overload), x.data, *operands, *output, **keywords
            )

        geometry = _get_geometry(arguments, list(weight.shape[2:]))
        if arguments["groups"] != 1:
            keywords["groups"] = arguments["groups"]
        # An unbatched input gets a batch of 1, and a 1-D input a height of 1.
        added_axes = [0] if require_example(node).dim() < len(weight.shape) else []
        added_axes += [2] if len(weight.shape) == 3 else []
        image = x.data
        for axis in added_axes:
            image = builder.call(_aten.unsqueeze.default, image, axis)
        target = getattr(_qops.quantized_conv2d, overload)
        result = builder.to_nchw(
            builder.call(target, builder.to_nhwc(image), *operands, *geometry, *output, **keywords)
        )
        return builder.call(_aten.squeeze.dims, result, added_axes) if added_axes else result

    def _lower_weight(self, node: fx.Node) -> _Weight:
        if node in self.weights:
            return self.weights[node]
        cast = parse_cast(node, "dequantize")
        if cast is None or cast.dtype not in EIGHT_BIT_DTYPES:
            raise LoweringError("its weight is not quantized to 8 bits")
        if node not in self.constants:
            raise LoweringError("its weight is not a constant")
        data = evaluate_constant(cast.input)
        scale, zero_point = fx.map_arg((cast.scale, cast.zero_point), evaluate_constant)
        scale = torch.as_tensor(scale, dtype=torch.float32).flatten()
        zero_point = torch.as_tensor(0 if zero_point is None else zero_point).flatten()
        if data.dim() < 2 or (cast.axis or 0) % data.dim() != 0:
            raise LoweringError("its weight is not quantized per tensor or per output channel")
        if not are_parameters_valid(scale, zero_point, cast.dtype):
            raise LoweringError("its weight's scale or zero point is out of range")
        if math.prod(data.shape[1:]) > MAX_REDUCTION_LENGTH:
            raise LoweringError(f"each output sums more than {MAX_REDUCTION_LENGTH} products")
        channels_last = (data.unsqueeze(2) if data.dim() == 3 else data).movedim(1, -1)
        add_constant = self.builder.add_constant
        with node.graph.inserting_before(node):
            self.weights[node] = _Weight(
                add_constant("weight", channels_last),
                add_constant("weight_scale", scale),
                add_constant("weight_zero_point", zero_point.int()) if zero_point.any() else None,
                data.shape,
            )
        return self.weights[node]

    def _lower_input(self, node: fx.Node) -> _Input:
        quantized = self.get_quantized(node)
        if quantized is not None and quantized.encoding.dtype in EIGHT_BIT_DTYPES:
            return _Input(*quantized.operands)
        if node not in self.dynamic_inputs:
            self.dynamic_inputs[node] = self._lower_dynamic_input(node)
        return self.dynamic_inputs[node]

    def _lower_dynamic_input(self, node: fx.Node) -> _Input:
        dequantize = parse_cast(node, "dequantize")
        cast = dequantize and parse_cast(dequantize.input, "quantize")
        if (
            not dequantize
            or not cast
            or cast.dtype not in EIGHT_BIT_DTYPES
            or cast.axis is not None
            or not is_dynamic_parameter(cast.scale)
            or (cast.scale, cast.zero_point) != (dequantize.scale, dequantize.zero_point)
        ):
            raise LoweringError("its input is not quantized to 8 bits per tensor")
        call = self.builder.call
        with node.graph.inserting_before(cast.node):
            # An infinite input gives parameters that the operators reject, where the original graph runs.
            scale = call(_aten.nan_to_num.default, cast.scale, 1.0, 1.0)
            zero_point = call(_aten.clamp.default, cast.zero_point, cast.quant_min, cast.quant_max)
            data = call(_qops.quantize.tensor, cast.input, scale, zero_point, cast.dtype, **cast.bounds)
            error = call(_aten.to.dtype, call(_aten.sub.Tensor, cast.scale, scale), torch.float32)
        return _Input(data, scale, zero_point, error)

    def _lower_bias(self, node: fx.Node | None, size: int, scale_error: fx.Node | None) -> fx.Node | None:
        if node is None and scale_error is None:
            return None
        if node is not None and node not in self.constants:
            raise LoweringError("its bias is not a constant")
        values: Tensor = torch.zeros(size) if node is None else evaluate_constant(node)
        if values.shape != (size,):
            raise LoweringError("its bias does not have one element per output channel")
        bias = self.builder.add_constant("bias", values.float())
        # The bias carries an infinite scale to the result, which must not look valid.
        return bias if scale_error is None else self.builder.call(_aten.add.Tensor, bias, scale_error)


def _get_geometry(arguments: dict[str, Any], kernel: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The `pad`, `stride` and `dilation` of `quantized_conv2d`."""
    stride = expand_to_axes(arguments["stride"], len(kernel))
    dilation = expand_to_axes(arguments["dilation"], len(kernel))
    padding = arguments["padding"]
    if padding == "same":
        totals = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
    else:
        totals = [2 * size for size in expand_to_axes(0 if padding == "valid" else padding, len(kernel))]
    pad = [size for total in totals for size in (total // 2, total - total // 2)]
    return ([0, 0, *pad], [1, *stride], [1, *dilation]) if len(kernel) == 1 else (pad, stride, dilation)
