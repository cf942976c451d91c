"""Graph passes that change no result and leave fewer patterns to match."""

import torch
from torch import fx

from .._torch_private import OpOverload, get_schema
from ._casts import is_cast, is_choose_qparams, is_dynamic_parameter
from ._graph import (
    DROPOUTS,
    find_mutated_nodes,
    get_arguments,
    get_base,
    get_example,
    get_input,
    is_temporary,
)
from ._operators import is_pointwise

_aten = torch.ops.aten


def normalize_graph(graph: fx.Graph) -> None:
    _remove_inactive_dropout(graph)
    _functionalize_pointwise(graph)
    _merge_duplicate_casts(graph)


def _remove_inactive_dropout(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in DROPOUTS and not get_arguments(node)["train"]:
            node.replace_all_uses_with(get_input(node))
            graph.erase_node(node)


def _functionalize_pointwise(graph: fx.Graph) -> None:
    """Replaces `relu_`, `add_` and the like where only the operator's result exposes the write."""
    aliases: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        functional = _get_functional_variant(node)
        if functional is not None:
            is_read_later = any(user > node for alias in aliases[get_base(node)] for user in alias.users)
            if is_temporary(node) and not is_read_later:
                node.target = functional
        aliases.setdefault(get_base(node), []).append(node)


def _get_functional_variant(node: fx.Node) -> OpOverload | None:
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return None
    name = node.target.overloadpacket.__name__
    packet = getattr(_aten, name[:-1], None) if name.endswith("_") else None
    functional = getattr(packet, get_schema(node.target).overload_name or "default", None)
    # With other dtypes, the functional operator's type promotion could change the result's dtype.
    examples = [get_example(operand) for operand in (node, *node.all_input_nodes)]
    is_float32 = all(example is not None and example.dtype == torch.float32 for example in examples)
    is_comparison = name in ("eq_", "ne_", "lt_", "le_", "gt_", "ge_") or name.startswith("logical_")
    return functional if is_pointwise(functional) and is_float32 and not is_comparison else None


def _merge_duplicate_casts(graph: fx.Graph) -> None:
    """Quantizers cast a tensor once for each of its users."""
    mutated = find_mutated_nodes(graph)
    first_calls: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        is_candidate = is_cast(node) or is_choose_qparams(node) or is_dynamic_parameter(node)
        if is_candidate and mutated.isdisjoint([node, *node.all_input_nodes]):
            first = first_calls.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
