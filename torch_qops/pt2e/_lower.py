"""Moves a quantized graph's arithmetic to integer operators."""

from collections.abc import Iterator

import torch
from torch import fx

from ._casts import is_cast, match_exact_cast, propagate_examples
from ._copy import copy_graph_module
from ._graph import find_mutated_nodes, get_example, get_module_path, is_temporary
from ._integer_graph import IntegerGraph
from ._layout import restore_strides
from ._normalize import normalize_graph
from ._operators import PRODUCTS, RESHAPES, STRICT_VIEWS, VIEWS
from ._report import FloatOperation, set_float_operations
from ._rewrite import rewrite_in_place

_aten = torch.ops.aten
_STRIDE_READERS = (_aten.as_strided.default, _aten.view_as_complex.default, _aten.view.dtype)


def lower(graph_module: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy of `convert_pt2e`'s result that computes in integers wherever the graph is quantized.

    The result is exact against the integer operators' formulas, not against the float graph, so an activation
    can differ by a rounding. `get_float_operations` lists what stays in float.
    """
    result = copy_graph_module(graph_module)
    lower_in_place(result)
    return result


def lower_in_place(module: fx.GraphModule) -> None:
    graph = module.graph
    propagate_examples(graph)
    normalize_graph(graph)
    mutated = find_mutated_nodes(graph)
    output = graph.output_node()
    # Lowering changes strides. Copying at a view or at the output hides that, except from the operators that
    # read strides and where the copy would separate a tensor from an alias that is written.
    is_stride_sensitive = not mutated.isdisjoint(output.all_input_nodes) or any(
        node.target in _STRIDE_READERS or (node.target in RESHAPES and node in mutated)
        for node in graph.nodes
    )
    integer_graph = IntegerGraph(module, mutated)

    def replace_node(node: fx.Node, replacement: fx.Node) -> None:
        example = get_example(node)
        if is_stride_sensitive and example is not None:
            with graph.inserting_before(node):
                replacement = restore_strides(replacement, example)
        node.replace_all_uses_with(replacement)

    if not is_stride_sensitive:
        _relax_views(graph)
        _restore_output_strides(output)
    nodes = list(graph.nodes)
    for node in nodes:
        cast = match_exact_cast(node, "quantize")
        if cast and cast.has_number_parameters and node not in mutated:
            replace_node(node, integer_graph.lower_quantize(cast))
    for node in nodes:
        if node.target in PRODUCTS and (replacement := integer_graph.lower_float_product(node)):
            replace_node(node, replacement)
    graph.eliminate_dead_code()
    set_float_operations(module, list(_find_float_operations(graph, integer_graph)))
    _delete_unused_tensors(module)
    rewrite_in_place(module)


def _relax_views(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target in STRICT_VIEWS:
            node.target = _aten.reshape.default
        elif node.target is _aten.view_as.default:
            node.target = _aten.reshape_as.default


def _restore_output_strides(output: fx.Node) -> None:
    for node in output.all_input_nodes:
        example = get_example(node)
        # The result of a linear layer is contiguous in either graph.
        can_change_layout = is_temporary(node) and node.target is not _aten.linear.default
        if example is not None and example.dim() > 1 and can_change_layout:
            with node.graph.inserting_before(output):
                output.replace_input_with(node, restore_strides(node, example))


def _find_float_operations(graph: fx.Graph, integer_graph: IntegerGraph) -> Iterator[FloatOperation]:
    for node in graph.nodes:
        example = get_example(node)
        is_arithmetic = node.op == "call_function" and node.target not in VIEWS and not is_cast(node)
        if is_arithmetic and example is not None and example.is_floating_point():
            yield FloatOperation(
                node.name, str(node.target), get_module_path(node), integer_graph.get_reason(node)
            )


def _delete_unused_tensors(module: fx.GraphModule) -> None:
    graph = module.graph
    used = {node.target for node in graph.nodes if node.op in ("get_attr", "call_module")}
    tensors = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    for name, _ in tensors:
        if not any(f"{name}.".startswith(f"{target}.") for target in used):
            owner, _, attribute = name.rpartition(".")
            delattr(module.get_submodule(owner), attribute)
