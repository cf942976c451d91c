"""Gives the outputs of `int8.convert`'s result the structure and memory format of the model's outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch_private import (
    TreeSpec,
    get_output_structure,
    return_single_output,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from ._graph import get_example, is_temporary
from ._layout import get_dimension_order, invert_order
from ._probing import Call, run_probe

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class OutputBuilder(nn.Module):
    """Builds the model's output structure from its tensors."""

    __module__ = "torch_qops.int8"  # The path in saved models.

    def __init__(self, structure: TreeSpec) -> None:
        super().__init__()
        self.structure = structure

    def forward(self, *leaves: Any) -> Any:
        return tree_unflatten(leaves, self.structure)


class LayoutSelector(nn.Module):
    """Gives an output the dimension order that the model gives it for the memory format of `image`."""

    __module__ = "torch_qops.int8"  # The path in saved models.

    def __init__(self, contiguous_order: list[int], channels_last_order: list[int]) -> None:
        super().__init__()
        self.contiguous_order = contiguous_order
        self.channels_last_order = channels_last_order

    def forward(self, output: Tensor, image: Tensor) -> Tensor:
        order = self.channels_last_order if image.stride(1) < image.stride(2) else self.contiguous_order
        return output.permute(order).contiguous().permute(invert_order(order))


def insert_output_builder(module: fx.GraphModule) -> None:
    """Loading a GraphModule traces it again, which would turn a subclass of dict into a plain dict."""
    graph = module.graph
    structure = get_output_structure(graph)
    if structure.is_leaf():
        return
    module.add_submodule("output_builder", OutputBuilder(structure))
    output: Any = graph.output_node()
    with graph.inserting_before(output):
        output.args = ((graph.call_module("output_builder", tuple(output.args[0])),),)
    return_single_output(graph)
    module.recompile()


def insert_layout_selectors(
    module: fx.GraphModule, model: nn.Module, call: Call, mutable_state: Mapping[str, Tensor]
) -> None:
    """Adds one for each output whose layout depends on the inputs'. `lower` restores the others' layouts."""
    graph = module.graph
    output: Any = graph.output_node()
    images = [node for node in graph.find_nodes(op="placeholder") if _get_rank(node) in _CHANNELS_LAST]
    results = list(output.args[0])
    indices = [index for index, node in enumerate(results) if _get_rank(node) > 2 and is_temporary(node)]
    if not images or not indices:
        return
    try:
        calls = [_convert_memory_format(call, channels_last) for channels_last in (False, True)]
        probes = [tree_leaves(run_probe(model, converted, mutable_state)) for converted in calls]
    except RuntimeError:
        return  # A view in the model requires the memory format of `call`.
    for index in indices:
        contiguous_order, channels_last_order = (get_dimension_order(leaves[index]) for leaves in probes)
        if contiguous_order != channels_last_order:
            name = f"layout_selector_{index}"
            module.add_submodule(name, LayoutSelector(contiguous_order, channels_last_order))
            with graph.inserting_before(output):
                results[index] = graph.call_module(name, (results[index], images[0]))
    output.args = (tuple(results),)


def _get_rank(value: Any) -> int:
    example = get_example(value) if isinstance(value, fx.Node) else None
    return 0 if example is None else example.dim()


def _convert_memory_format(call: Call, channels_last: bool) -> Call:
    def convert_tensor(tensor: Tensor) -> Tensor:
        formats = _CHANNELS_LAST if channels_last else {}
        return tensor.clone(memory_format=formats.get(tensor.dim(), torch.contiguous_format))

    return tree_map_only(Tensor, convert_tensor, call)
