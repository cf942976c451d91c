"""Adds integer nodes to a graph.

Every value keeps the original graph's dimension order. An NHWC operator is wrapped in two permutes, and
`to_nhwc` cancels the permute of the operator before it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ._graph import get_attribute, get_example

_aten = torch.ops.aten
_TO_NHWC = [0, 2, 3, 1]
_TO_NCHW = [0, 3, 1, 2]


class LoweringError(Exception):
    """A node has no integer form. The message is the reason that the user sees."""


class Builder:
    """Adds nodes at the graph's insertion point."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.constant_count = 0

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        return self.module.graph.call_function(target, args, kwargs)

    def add_constant(self, role: str, value: Tensor) -> fx.Node:
        while hasattr(self.module, name := f"{role}_{self.constant_count}"):
            self.constant_count += 1
        self.module.register_buffer(name, value.detach().clone(memory_format=torch.contiguous_format))
        return self.module.graph.get_attr(name)

    def add_parameter(self, value: float | int) -> fx.Node:
        """A scale or zero point for a `.tensor` overload."""
        dtype = torch.float64 if isinstance(value, float) else torch.int64
        return self.add_constant("parameter", torch.tensor(value, dtype=dtype))

    def to_nhwc(self, node: fx.Node) -> fx.Node:
        if is_permuted_nhwc(node):
            return node.all_input_nodes[0]
        return self.call(_aten.permute.default, node, _TO_NHWC)

    def to_nchw(self, node: fx.Node) -> fx.Node:
        return self.call(_aten.permute.default, node, _TO_NCHW)

    def call_elementwise(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """Computes in NHWC if an operand is. Every operand that is not a constant must have one rank."""
        operands = [value for value in args if isinstance(value, fx.Node) and not _is_parameter(value)]
        if not any(map(is_permuted_nhwc, operands)):
            return self.call(target, *args, **kwargs)
        permuted = [self.to_nhwc(value) if value in operands else value for value in args]
        return self.to_nchw(self.call(target, *permuted, **kwargs))


def is_permuted_nhwc(node: fx.Node) -> bool:
    return node.target is _aten.permute.default and node.args[1:] == (_TO_NCHW,)


def _is_parameter(node: fx.Node) -> bool:
    attribute = get_attribute(node)
    return attribute is not None and attribute.dim() < 4


def require_example(node: fx.Node) -> Tensor:
    example = get_example(node)
    if example is None:
        raise LoweringError("the graph does not record its shape")
    return example


def expand_to_axes(values: int | list[int], axis_count: int = 2) -> list[int]:
    """As in an operator's schema, one integer stands for every axis."""
    values = [values] if isinstance(values, int) else list(values)
    if not all(isinstance(value, int) for value in values):
        raise LoweringError("its kernel size, stride, padding or dilation is computed at run time")
    return values * axis_count if len(values) == 1 else values
