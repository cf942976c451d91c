"""Replaces `quantized_decomposed` nodes with this package's affine operators, without changing any bit."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ._casts import Cast, match_exact_cast
from ._copy import copy_graph_module
from ._graph import (
    get_arguments,
    get_base,
    get_example,
    get_input,
    get_written_arguments,
    has_same_shape,
)
from ._layout import restore_strides

_aten = torch.ops.aten
_qops = torch.ops.torch_qops
_ADDS = (_aten.add.Tensor, _aten.add_.Tensor)
_RELUS = (_aten.relu.default, _aten.relu_.default)


def rewrite(graph_module: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy in which `torch_qops` operators replace the `quantized_decomposed` nodes, bit for bit.

    Dequantize, add, optional ReLU, quantize becomes one add; dequantize, optional ReLU, quantize becomes one
    `requantize`; the other quantize and dequantize nodes are replaced one for one.
    """
    result = copy_graph_module(graph_module)
    rewrite_in_place(result)
    return result


def rewrite_in_place(graph_module: fx.GraphModule) -> None:
    for module in graph_module.modules():
        if isinstance(module, fx.GraphModule):
            _rewrite_graph(module.graph)
            module.recompile()


def _rewrite_graph(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if (cast := match_exact_cast(node, "quantize")) and not _fuse_chain(cast):
            _replace_cast(cast, _qops.quantize, cast.dtype, cast.bounds)
    for node in list(graph.nodes):
        if cast := match_exact_cast(node, "dequantize"):
            _replace_cast(cast, _qops.dequantize, torch.float32, {})
    graph.lint()


def _replace_cast(cast: Cast, overloads: Any, dtype: torch.dtype, keywords: dict[str, Any]) -> None:
    zero_point = cast.zero_point
    if zero_point is None:
        with cast.node.graph.inserting_before(cast.node):
            zero_point = cast.node.graph.call_function(
                _aten.zeros_like.default, (cast.scale,), {"dtype": torch.int32}
            )
    arguments = (cast.input, cast.scale, zero_point, dtype)
    if cast.has_number_parameters:
        _replace_call(cast.node, overloads.default, arguments, keywords)
    else:
        _replace_call(cast.node, overloads.tensor, arguments, {"axis": cast.axis, **keywords})


def _fuse_chain(output: Cast) -> bool:
    """Replaces a quantize node and the float operations that lead to it, if they are a known chain."""
    if not output.has_number_parameters:
        return False
    chain = []
    source = output.input
    quant_min = output.quant_min
    if source.target in _RELUS:
        chain.append(source)
        source = get_input(source)
        quant_min = max(quant_min, output.zero_point)
    operands: tuple[Any, ...] = (source,)
    if source.target in _ADDS and get_arguments(source)["alpha"] == 1:
        chain.append(source)
        operands = source.args[:2]
    casts = [match_exact_cast(operand, "dequantize") for operand in operands]
    inputs = [cast for cast in casts if cast and cast.has_number_parameters]
    if len(inputs) != len(operands) or not inputs or quant_min > output.quant_max:
        return False
    is_add = len(inputs) == 2
    if is_add and any(cast.dtype != output.dtype for cast in inputs):
        return False
    if not _is_chain_isolated(inputs, chain, output):
        return False

    arguments = tuple(value for cast in inputs for value in (cast.input, cast.scale, cast.zero_point))
    arguments += (output.scale, output.zero_point)
    bounds = {"quant_min": quant_min, "quant_max": output.quant_max}
    if is_add:
        _replace_call(output.node, _qops.quantized_add_per_tensor.default, arguments, bounds)
        _preserve_add_strides(output.node, source)
    else:
        _replace_call(output.node, _qops.requantize.default, (*arguments, output.dtype), bounds)
    for node in dict.fromkeys([*chain, *(cast.node for cast in inputs)]):
        if not node.users:
            node.graph.erase_node(node)
    return True


def _preserve_add_strides(fused: fx.Node, add: fx.Node) -> None:
    """Unlike the fused add, PyTorch's takes its layout from the first operand even if that is broadcast."""
    example = get_example(add)
    first = get_input(add)
    while "val" not in first.meta and first.all_input_nodes:  # `convert_pt2e` records none for its casts.
        first = get_input(first)
    first_example = get_example(first)
    if example is None or first_example is None or has_same_shape(example, first_example):
        return
    users = list(fused.users)
    with fused.graph.inserting_before(fused.next):
        restored = restore_strides(fused, example)
    for user in users:
        user.replace_input_with(fused, restored)


def _is_chain_isolated(inputs: list[Cast], chain: list[fx.Node], output: Cast) -> bool:
    """Whether no other node reads what the chain computes or overwrites, or writes what it reads."""
    private = [*chain, *(written for node in chain for written in get_written_arguments(node))]
    if any(len(node.users) != 1 for node in private):
        return False
    read = {get_base(node) for cast in inputs for node in (cast.node, cast.input)}
    node = min(cast.node for cast in inputs)
    while node is not output.node:
        if node not in chain and any(get_base(written) in read for written in get_written_arguments(node)):
            return False
        node = node.next
    return True


def _replace_call(
    node: fx.Node, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    node.target = target
    node.args = args
    node.kwargs = kwargs
