"""Finds the integer form of a graph's float nodes.

The search starts at each quantize node and follows operands back to dequantize nodes. The integer form of a
node is inserted directly before that node, so it reads its operands at the same point of the program.
"""

import math
import operator
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from ..affine import dequantize
from ..reference.integer_products import EIGHT_BIT_DTYPES
from ._builder import Builder, LoweringError, is_permuted_nhwc, require_example
from ._casts import Cast, match_exact_cast
from ._encoding import Encoding, Quantized
from ._graph import find_constant_nodes, get_arguments, get_example, get_input
from ._operators import (
    AVERAGE_POOLS,
    CLAMPS,
    CONCATENATIONS,
    PRODUCTS,
    SELECTIONS,
    STRICT_VIEWS,
    count_data_users,
    is_pointwise,
    match_gated_multiply,
)
from ._pooling import lower_average_pool, lower_max_pool
from ._products import ProductLowering

_aten = torch.ops.aten
_qops = torch.ops.torch_qops
_NHWC_DIMENSIONS = (0, 3, 1, 2)
_INT16 = torch.iinfo(torch.int16)


class IntegerGraph:
    def __init__(self, module: fx.GraphModule, mutated: set[fx.Node]) -> None:
        self.graph = module.graph
        self.builder = Builder(module)
        self.mutated = mutated
        self.reasons: dict[fx.Node, str] = {}
        # The ranges of integer nodes whose producer is known.
        self.value_ranges: dict[fx.Node, tuple[int, int]] = {}
        self.get_quantized = cache(self._find_quantized)
        self.compute_quantized = cache(self._compute_quantized)
        self.compute_table = cache(self._compute_table)
        self.products = ProductLowering(self.builder, find_constant_nodes(self.graph), self.get_quantized)

    def lower_quantize(self, cast: Cast) -> fx.Node:
        encoding = Encoding.from_cast(cast)
        with self.graph.inserting_before(cast.node):
            result = self._quantize_node(cast.input, encoding)
        self.value_ranges[result] = encoding.quant_min, encoding.quant_max
        return result

    def lower_float_product(self, node: fx.Node) -> fx.Node | None:
        """A convolution or linear layer with a float result. If no node uses that, it is dead code."""
        try:
            with self.graph.inserting_before(node):
                return self.products.lower_product(node, None)
        except LoweringError as error:
            self.reasons[node] = str(error)
            return None

    def get_reason(self, node: fx.Node) -> str:
        """Why `node` stays in float."""
        if node in self.reasons:
            return self.reasons[node]
        if not self.mutated.isdisjoint([node, *node.all_input_nodes]):
            return "its input or result is modified in place"
        if node.target in (*SELECTIONS, *AVERAGE_POOLS, *CONCATENATIONS) or is_pointwise(node.target):
            return "its result is used in float"
        return "the operator has no integer form"

    def _quantize_node(self, node: fx.Node, encoding: Encoding) -> fx.Node:
        """`quantize(node)`: computed in integers if possible, and else from the float result."""
        result = self.compute_quantized(node, encoding)
        return result or self.builder.call(
            _qops.quantize.default, node, *encoding.parameters, **encoding.bounds
        )

    def _find_quantized(self, node: fx.Node) -> Quantized | None:
        """The integers that `node` is the dequantized form of, if there are any."""
        if node in self.mutated:
            return None
        cast = match_exact_cast(node, "dequantize")
        if cast and cast.has_number_parameters and cast.input not in self.mutated:
            limits = torch.iinfo(cast.dtype)
            low, high = self.value_ranges.get(cast.input, (limits.min, limits.max))
            result = Quantized(cast.input, Encoding.from_cast(cast)._replace(quant_min=low, quant_max=high))
        elif node.target in SELECTIONS and (source := self.get_quantized(get_input(node))):
            try:
                with self.graph.inserting_before(node):
                    result = source._replace(node=self._select_elements(node, source.node, source.encoding))
            except LoweringError as error:
                self.reasons[node] = str(error)
                return None
        else:
            return None
        _redirect_size_queries(node, result.node)
        return result

    def _compute_quantized(self, node: fx.Node, encoding: Encoding) -> fx.Node | None:
        """`quantize(node)` without computing `node` in float, if that is possible."""
        if node in self.mutated or node.op != "call_function":
            return None
        try:
            with self.graph.inserting_before(node):
                result = self._dispatch_node(node, encoding)
        except LoweringError as error:
            self.reasons.setdefault(node, str(error))
            return None
        if result is not None:
            _redirect_size_queries(node, result)
        return result

    def _dispatch_node(self, node: fx.Node, encoding: Encoding) -> fx.Node | None:
        if source := self.get_quantized(node):
            return self._convert_encoding(source, encoding)
        # Another user needs the float result, and computing it twice is slower than quantizing it.
        if count_data_users(node) > 1:
            return None
        if node.target in PRODUCTS:
            return self.products.lower_product(node, encoding)
        if node.target in CLAMPS and len(node.all_input_nodes) == 1:
            return self._quantize_node(get_input(node), _narrow_bounds(encoding, node))
        if node.target in SELECTIONS and node.target is not operator.getitem:
            return self._compute_selection(node, encoding)
        if node.target in AVERAGE_POOLS:
            return lower_average_pool(self.builder, node, self._require_quantized(get_input(node)), encoding)
        if node.target in CONCATENATIONS:
            return self._concatenate_tensors(node, encoding)
        if table := self.compute_table(node):
            source, values = table
            constant = self.builder.add_constant("table", encoding.quantize_values(values))
            return self.builder.call_elementwise(_qops.lookup_table.default, source.node, constant)
        if node.target is _aten.add.Tensor and len(node.all_input_nodes) == 2:
            return self._add_tensors(node, encoding)
        if operands := match_gated_multiply(node):
            return self._multiply_by_gate(*operands, encoding)
        if is_pointwise(node.target):
            raise LoweringError("it is not a function of one 8-bit tensor")
        return None

    def _require_quantized(self, node: fx.Node) -> Quantized:
        quantized = self.get_quantized(node)
        if quantized is None:
            raise LoweringError("its input is not quantized statically per tensor")
        return quantized

    def _convert_encoding(self, x: Quantized, encoding: Encoding) -> fx.Node:
        is_in_range = (
            encoding.quant_min <= x.encoding.quant_min and x.encoding.quant_max <= encoding.quant_max
        )
        if x.encoding.parameters == encoding.parameters and is_in_range:
            return x.node
        return self.builder.call_elementwise(
            _qops.requantize.default, *x.operands, *encoding.parameters, **encoding.bounds
        )

    def _compute_selection(self, node: fx.Node, encoding: Encoding) -> fx.Node | None:
        source = get_input(node)
        if node.target is _aten.max_pool2d.default:
            return self._select_elements(node, self._quantize_node(source, encoding), encoding)
        integers = self.compute_quantized(source, encoding)
        return integers and self._select_elements(node, integers, encoding)

    def _select_elements(self, node: fx.Node, integers: fx.Node, encoding: Encoding) -> fx.Node:
        if node.target is _aten.max_pool2d.default:
            return lower_max_pool(self.builder, node, integers, encoding.dtype)
        if node.target in (_aten.contiguous.default, _aten.clone.default):
            return integers
        target: Any = _aten.reshape.default if node.target in STRICT_VIEWS else node.target
        return self.builder.call(target, integers, *node.args[1:], **node.kwargs)

    def _concatenate_tensors(self, node: fx.Node, encoding: Encoding) -> fx.Node:
        builder = self.builder
        arguments = get_arguments(node)
        rank = require_example(node).dim()
        examples = [require_example(part) for part in arguments["tensors"]]
        if any(example.dtype != torch.float32 or example.dim() != rank for example in examples):
            raise LoweringError("its inputs are not float32 tensors of one rank")
        parts = [self._quantize_node(part, encoding) for part in arguments["tensors"]]
        if not any(map(is_permuted_nhwc, parts)):
            return builder.call(_aten.cat.default, parts, arguments["dim"])
        images = [builder.to_nhwc(part) for part in parts]
        return builder.to_nchw(builder.call(_aten.cat.default, images, _NHWC_DIMENSIONS[arguments["dim"]]))

    def _add_tensors(self, node: fx.Node, encoding: Encoding) -> fx.Node:
        if get_arguments(node)["alpha"] != 1:
            raise LoweringError("it has an alpha")
        ranks = {getattr(get_example(operand), "ndim", None) for operand in node.all_input_nodes}
        call = self.builder.call_elementwise if ranks == {4} else self.builder.call
        a, b = self._find_addends(node, encoding)
        operands = (*a.operands, *b.operands, encoding.scale, encoding.zero_point)
        total = call(_qops.quantized_add_per_tensor.default, *operands, **encoding.bounds)
        if a.encoding.dtype == encoding.dtype:
            return total
        return call(_qops.requantize.default, total, 1.0, 0, 1.0, 0, encoding.dtype)

    def _find_addends(self, node: fx.Node, encoding: Encoding) -> tuple[Quantized, Quantized]:
        """Both in the dtype of `encoding`, or both in int16."""
        first, second = sorted(node.all_input_nodes, key=lambda addend: addend.target not in PRODUCTS)
        b = self._require_quantized(second)
        if first.target in PRODUCTS and {b.encoding.dtype, encoding.dtype} <= {*EIGHT_BIT_DTYPES}:
            # The x86 quantizer has no scale for a product that is added. Larger values clamp the sum.
            limit = encoding.max_magnitude + b.encoding.max_magnitude
            product_encoding = Encoding(limit / _INT16.max, 0, torch.int16, _INT16.min, _INT16.max)
            if product := self.compute_quantized(first, product_encoding):
                widened_encoding = b.encoding._replace(dtype=torch.int16)
                widened = Quantized(self._convert_encoding(b, widened_encoding), widened_encoding)
                return Quantized(product, product_encoding), widened
        a = self._require_quantized(first)
        if {a.encoding.dtype, b.encoding.dtype} != {encoding.dtype}:
            raise LoweringError("its inputs and result differ in dtype")
        return a, b

    def _multiply_by_gate(self, node: fx.Node, gate_node: fx.Node, encoding: Encoding) -> fx.Node:
        """Squeeze-and-excitation: the gate becomes a scale of `requantize`, so it must not be negative."""
        builder = self.builder
        x = self._require_quantized(node)
        gate = self._require_quantized(gate_node)
        if gate.encoding.zero_point > gate.encoding.quant_min:
            raise LoweringError("its broadcast operand can be negative")
        product_scale = x.encoding.scale * gate.encoding.scale
        scale = builder.call_elementwise(
            _qops.dequantize.default, gate.node, product_scale, gate.encoding.zero_point
        )
        parameters = map(builder.add_parameter, (x.encoding.zero_point, encoding.scale, encoding.zero_point))
        return builder.call_elementwise(
            _qops.requantize.tensor, x.node, scale, *parameters, encoding.dtype, **encoding.bounds
        )

    def _compute_table(self, node: fx.Node) -> tuple[Quantized, Tensor] | None:
        """If `node` is an elementwise function of one 8-bit tensor: that tensor, and the 256 results."""
        if source := self.get_quantized(node):
            scale, zero_point, dtype = source.encoding.parameters
            if dtype not in EIGHT_BIT_DTYPES:
                return None
            inputs = (torch.arange(256) + torch.iinfo(dtype).min).to(dtype)
            return source, dequantize(inputs, scale, zero_point)
        if node in self.mutated or not is_pointwise(node.target):
            return None
        tables = {
            operand: table for operand in node.all_input_nodes if (table := self.compute_table(operand))
        }
        sources = {source.node: source for source, _ in tables.values()}
        if len(tables) != len(node.all_input_nodes) or len(sources) != 1:
            return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: tables[operand][1])
        return sources.popitem()[1], node.target(*args, **kwargs)  # type: ignore[operator]


def _narrow_bounds(encoding: Encoding, clamp: fx.Node) -> Encoding:
    """Quantization is monotonic, so clamping before it equals clamping to the quantized limits after it."""
    arguments = get_arguments(clamp)
    low = arguments.get("min", arguments.get("min_val"))
    high = arguments.get("max", arguments.get("max_val"))
    if clamp.target in (_aten.relu.default, _aten.relu6.default):
        low = 0.0
        high = 6.0 if clamp.target is _aten.relu6.default else None
    limits = torch.tensor([-math.inf, math.inf], dtype=torch.float32).clamp(low, high)
    quant_min, quant_max = encoding.quantize_values(limits).tolist()
    return encoding._replace(quant_min=quant_min, quant_max=quant_max)


def _redirect_size_queries(node: fx.Node, integers: fx.Node) -> None:
    """A size query would keep the float node alive."""
    for user in list(node.users):
        if user.target is _aten.sym_size.int:
            user.replace_input_with(node, integers)
