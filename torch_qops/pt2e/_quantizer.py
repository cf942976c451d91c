"""The torchao quantizer of `int8.convert`: quantizes the tensors that `lower` can keep in integers."""

from collections.abc import Callable

import torch
from torch import fx
from torchao.quantization.pt2e import HistogramObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

from ._graph import find_constant_nodes, find_mutated_nodes, get_arguments, get_example, get_input
from ._operators import (
    AVERAGE_POOLS,
    CLAMPS,
    CONCATENATIONS,
    PRODUCTS,
    SELECTIONS,
    has_constant_parameters,
    is_pointwise,
    match_gated_multiply,
)

_aten = torch.ops.aten
_ACTIVATION = QuantizationSpec(torch.uint8, HistogramObserver, 0, 255, torch.per_tensor_affine)
_WEIGHT = QuantizationSpec(
    torch.int8, PerChannelMinMaxObserver, -128, 127, torch.per_channel_symmetric, ch_axis=0
)


class Int8Quantizer(Quantizer):
    """Quantizes the inputs and weights of convolutions and linear layers, and the paths between two of them.

    A result that only float operators or the caller use is not quantized, since rounding it saves no work.
    """

    def __init__(self, is_excluded: Callable[[fx.Node], bool]) -> None:
        super().__init__()
        self.is_excluded = is_excluded

    def transform_for_annotation(self, model: fx.GraphModule) -> fx.GraphModule:
        """Gives each product a copy of an input that is modified in place.

        torchao quantizes a tensor once for all its users, which would hide a write between two of them.
        """
        graph = model.graph
        mutated = find_mutated_nodes(graph)
        for node in list(graph.nodes):
            is_quantized = node.target in PRODUCTS and not self.is_excluded(node)
            if is_quantized and (source := get_input(node)) in mutated:
                with graph.inserting_before(node):
                    copy = graph.call_function(_aten.clone.default, (source,))
                copy.meta["val"] = source.meta["val"]
                node.update_arg(0, copy)
        return model

    def annotate(self, model: fx.GraphModule) -> fx.GraphModule:
        operands = self._find_integer_operands(model.graph)
        # Users come before their operands, so one pass finds every node on a path to a product.
        selected = {node for node in operands if node.target in PRODUCTS}
        integer_results: set[fx.Node] = set()
        for node in reversed(operands):
            if node not in selected and node not in integer_results:
                continue
            selected.add(node)
            for operand in operands[node]:
                if operand in operands:
                    integer_results.add(operand)
                else:
                    _get_annotation(node).input_qspec_map[operand] = _ACTIVATION
            if node.target in PRODUCTS:
                _get_annotation(node).input_qspec_map[get_arguments(node)["weight"]] = _WEIGHT
        for node in integer_results:
            user, *other_users = node.users
            is_fused = not other_users and user.target in (*CLAMPS, *CONCATENATIONS)
            if not is_fused and node.target not in SELECTIONS:
                _get_annotation(node).output_qspec = _ACTIVATION
        return model

    def validate(self, model: fx.GraphModule) -> None:
        """torchao requires this method, and every annotated graph is valid."""

    def _find_integer_operands(self, graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
        """Maps each node that can compute in integers to its activation operands, in graph order."""
        constants = find_constant_nodes(graph)
        mutated = find_mutated_nodes(graph)
        candidates = [node for node in graph.nodes if _is_float32(node) and not self.is_excluded(node)]
        products = {
            node
            for node in candidates
            if node.target in PRODUCTS and has_constant_parameters(node, constants) and node not in constants
        }
        product_inputs = {get_input(node) for node in products}
        operands: dict[fx.Node, list[fx.Node]] = {}
        for node in candidates:
            inputs = _get_activation_operands(node)
            is_reachable = any(operand in operands for operand in inputs) and all(
                operand in operands or operand in product_inputs for operand in inputs
            )
            is_mutated = not mutated.isdisjoint([node, *inputs])
            if node in products or (is_reachable and node.target not in PRODUCTS and not is_mutated):
                operands[node] = inputs
        return operands


def _get_activation_operands(node: fx.Node) -> list[fx.Node]:
    """Empty if `node` has no integer form."""
    if node.target in (*PRODUCTS, *SELECTIONS, *AVERAGE_POOLS):
        return [get_input(node)]
    is_unary = is_pointwise(node.target) and len(node.all_input_nodes) == 1
    if is_unary or node.target in (*CONCATENATIONS, _aten.add.Tensor) or match_gated_multiply(node):
        return node.all_input_nodes
    return []


def _is_float32(node: fx.Node) -> bool:
    """Also true for the list of tensors that a split returns."""
    example = get_example(node)
    if example is None:
        return node.target in SELECTIONS and isinstance(node.meta.get("val"), list | tuple)
    return example.dtype == torch.float32


def _get_annotation(node: fx.Node) -> QuantizationAnnotation:
    return node.meta.setdefault("quantization_annotation", QuantizationAnnotation(_annotated=True))
