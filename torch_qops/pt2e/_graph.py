"""Queries on FX graphs of ATen operators: arguments, constants, example values and aliasing."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .._torch_private import OpOverload, get_schema

_aten = torch.ops.aten
DROPOUTS = tuple(
    getattr(_aten, f"{kind}dropout{suffix}").default
    for kind in ("", "alpha_", "feature_", "feature_alpha_")
    for suffix in ("", "_")
)
#: These can return their first operand or a view of it, although their schemas declare no alias.
_UNDECLARED_VIEWS = (
    *DROPOUTS,
    _aten._unsafe_view.default,
    _aten.atleast_1d.default,
    _aten.atleast_2d.default,
    _aten.atleast_3d.default,
    _aten.einsum.default,
    _aten.type_as.default,
)


def get_arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of an operator call by name, with the schema's defaults."""
    schema = get_schema(node.target).arguments  # type: ignore[arg-type]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def get_input(node: fx.Node) -> fx.Node:
    """The first tensor operand."""
    return node.all_input_nodes[0]


def get_attribute(value: Any) -> Tensor | None:
    if not isinstance(value, fx.Node) or value.op != "get_attr":
        return None
    return operator.attrgetter(str(value.target))(value.graph.owning_module)


def find_constant_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose values are the same in every call."""
    mutated = find_mutated_nodes(graph)
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        is_pure = isinstance(node.target, OpOverload) and not node.is_impure()
        is_derived = is_pure and constants.issuperset(node.all_input_nodes)
        if (node.op == "get_attr" or is_derived) and node not in mutated:
            constants.add(node)
    return constants


@torch.no_grad()
def evaluate_constant(node: fx.Node) -> Any:
    if node.op == "get_attr":
        return get_attribute(node)
    args, kwargs = fx.map_arg((node.args, node.kwargs), evaluate_constant)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def get_example(node: fx.Node) -> Tensor | None:
    """A fake tensor with the node's sizes and strides, if the graph records one."""
    value = node.meta.get("val")
    return value if isinstance(value, Tensor) else None


def has_same_shape(a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() and statically_known_true(sym_eq(a.shape, b.shape))


def get_module_path(node: fx.Node) -> str:
    """The name in `named_modules` of the innermost module that called the operator."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return stack[-1][0] if stack else ""


def _get_aliased_arguments(node: fx.Node, only_written: bool) -> list[fx.Node]:
    if not isinstance(node.target, OpOverload):
        return []
    arguments = get_arguments(node)
    aliased: list[fx.Node] = []
    for argument in get_schema(node.target).arguments:
        if argument.alias_info is not None and (argument.alias_info.is_write or not only_written):
            fx.map_arg(arguments[argument.name], aliased.append)
    return aliased


def get_written_arguments(node: fx.Node) -> list[fx.Node]:
    return _get_aliased_arguments(node, only_written=True)


def get_base(node: fx.Node) -> fx.Node:
    """The node that allocated the memory which `node` may be a view of."""
    is_undeclared = node.target is operator.getitem or node.target in _UNDECLARED_VIEWS
    sources = node.all_input_nodes if is_undeclared else _get_aliased_arguments(node, only_written=False)
    return get_base(sources[0]) if sources else node


def is_temporary(node: fx.Node) -> bool:
    """Whether a call allocates the memory of `node`, which is then no view of an input or an attribute."""
    return get_base(node).op == "call_function"


def find_mutated_nodes(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that share memory with an operand of an in-place operator."""
    bases = {get_base(written) for node in graph.nodes for written in get_written_arguments(node)}
    return {node for node in graph.nodes if get_base(node) in bases}
