"""Gives a replaced node's result the strides that the original graph recorded."""

import torch
from torch import Tensor, fx

_aten = torch.ops.aten


def get_dimension_order(example: Tensor) -> list[int]:
    """The dimensions of `example`, outermost in memory first."""
    # Comparing symbolic sizes would add guards, so this uses the values that were traced.
    sizes, strides = (
        [value if isinstance(value, int) else value.node.hint or 2 for value in values]
        for values in (example.shape, example.stride())
    )
    dimensions = list(range(example.dim()))
    if torch.empty_strided(sizes, strides, device="meta").is_contiguous():
        return dimensions
    return sorted(dimensions, key=lambda dimension: -strides[dimension])


def invert_order(order: list[int]) -> list[int]:
    return [order.index(dimension) for dimension in range(len(order))]


def restore_strides(node: fx.Node, example: Tensor) -> fx.Node:
    """Adds nodes at the graph's insertion point that copy `node` unless it has `example`'s layout."""
    call = node.graph.call_function
    order = get_dimension_order(example)
    if order == sorted(order):
        return call(_aten.contiguous.default, (node,))
    dense = call(_aten.contiguous.default, (call(_aten.permute.default, (node, order)),))
    return call(_aten.permute.default, (dense, invert_order(order)))
