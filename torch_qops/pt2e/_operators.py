"""The ATen operators that have an integer form, by kind."""

import operator

import torch
from torch import fx

from .._torch_private import OpOverload, get_schema
from ._graph import get_arguments, get_example, has_same_shape

_aten = torch.ops.aten

CONVOLUTIONS = (_aten.conv2d.default, _aten.conv2d.padding, _aten.conv1d.default, _aten.conv1d.padding)
PRODUCTS = (*CONVOLUTIONS, _aten.linear.default)
CLAMPS = (
    _aten.relu.default,
    _aten.relu6.default,
    _aten.hardtanh.default,
    _aten.clamp.default,
    _aten.clamp_min.default,
    _aten.clamp_max.default,
)
CONCATENATIONS = (_aten.cat.default, _aten.concat.default, _aten.concatenate.default)
AVERAGE_POOLS = (_aten.avg_pool2d.default, _aten.adaptive_avg_pool2d.default, _aten.mean.dim)
#: These fail or copy depending on their input's strides.
STRICT_VIEWS = (_aten.view.default, _aten._unsafe_view.default)
RESHAPES = (*STRICT_VIEWS, _aten.reshape.default, _aten.flatten.using_ints, _aten.contiguous.default)
VIEWS = (
    *RESHAPES,
    _aten.alias.default,
    _aten.chunk.default,
    _aten.clone.default,
    _aten.expand.default,
    _aten.narrow.default,
    _aten.permute.default,
    _aten.select.int,
    _aten.slice.Tensor,
    _aten.split.Tensor,
    _aten.split_with_sizes.default,
    _aten.squeeze.dim,
    _aten.squeeze.dims,
    _aten.transpose.int,
    _aten.unflatten.int,
    _aten.unsqueeze.default,
    operator.getitem,
)
#: Each element of the result is an element of the input, so these commute with quantization.
SELECTIONS = (*VIEWS, _aten.max_pool2d.default)

_UNTAGGED_POINTWISE = (
    _aten.elu.default,
    _aten.gelu.default,
    _aten.hardsigmoid.default,
    _aten.hardswish.default,
    _aten.leaky_relu.default,
    _aten.mish.default,
    _aten.silu.default,
    _aten.softplus.default,
)


def is_pointwise(target: object) -> bool:
    """Whether `target` is a deterministic elementwise function that returns a new tensor."""
    if not isinstance(target, OpOverload) or get_schema(target).is_mutable:
        return False
    is_tagged = torch.Tag.pointwise in target.tags and torch.Tag.nondeterministic_seeded not in target.tags
    return is_tagged or target in CLAMPS or target in _UNTAGGED_POINTWISE


def count_data_users(node: fx.Node) -> int:
    """The number of users that read more than the sizes of `node`."""
    return sum(user.target is not _aten.sym_size.int for user in node.users)


def has_constant_parameters(product: fx.Node, constants: set[fx.Node]) -> bool:
    """Whether `constants` holds the weight and any bias of `product`, and the weight has output channels."""
    arguments = get_arguments(product)
    weight = get_example(arguments["weight"])
    parameters = {arguments["weight"], arguments["bias"]} - {None}
    return parameters <= constants and weight is not None and weight.dim() > 1


def match_gated_multiply(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The operands `(x, gate)` of a multiplication in which `gate` has `x`'s rank and is broadcast to it."""
    example = get_example(node)
    if node.target is not _aten.mul.Tensor or example is None:
        return None
    full_size: list[fx.Node] = []
    broadcast: list[fx.Node] = []
    for operand in node.all_input_nodes:
        value = get_example(operand)
        if value is not None and value.dim() == example.dim():
            (full_size if has_same_shape(value, example) else broadcast).append(operand)
    return (full_size[0], broadcast[0]) if full_size and broadcast else None
