"""Folds batch normalization into the convolution or linear layer before it.

torchao's `prepare_pt2e` also folds, but overwrites weights that other layers share and results that other
nodes read, and fails on computed weights, batch statistics and grouped transposed convolutions.
"""

import torch
from torch import Tensor, fx

from ._builder import Builder
from ._graph import evaluate_constant, find_constant_nodes, get_arguments, get_example, get_input
from ._operators import PRODUCTS, count_data_users, has_constant_parameters

_aten = torch.ops.aten


def fold_batch_norms(module: fx.GraphModule) -> None:
    """The batch norms that remain call `torch.batch_norm` until `restore_batch_norms`.

    torchao does not recognize that function, so it neither folds them nor traces its slow training patterns.
    """
    graph = module.graph
    builder = Builder(module)
    constants = find_constant_nodes(graph)
    for node in graph.find_nodes(op="call_function", target=_aten.batch_norm.default):
        source = get_input(node)
        if _is_foldable(source, node, constants):
            with graph.inserting_before(source):
                parameters = _fold_parameters(builder, source, node)
            source.args = (source.args[0], *parameters, *source.args[3:])
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        else:
            node.target = torch.batch_norm
    graph.eliminate_dead_code()


def restore_batch_norms(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.target is torch.batch_norm:
            node.target = _aten.batch_norm.default


def _is_foldable(product: fx.Node, norm: fx.Node, constants: set[fx.Node]) -> bool:
    if get_arguments(norm)["training"]:
        return False
    if product.target not in PRODUCTS or not has_constant_parameters(product, constants):
        return False
    result = get_example(product)
    weight = get_example(get_arguments(product)["weight"])
    # With any other rank, dimension 1 of the result is not the output channel.
    is_per_channel = result is not None and weight is not None and result.dim() == weight.dim()
    return (
        is_per_channel and count_data_users(product) == 1 and constants.issuperset(norm.all_input_nodes[1:])
    )


def _fold_parameters(builder: Builder, product: fx.Node, norm: fx.Node) -> list[fx.Node]:
    """New weight and bias nodes, since other nodes may use the old ones."""

    def get_value(node: fx.Node, name: str, default: float = 0.0) -> Tensor:
        argument = get_arguments(node)[name]
        return torch.tensor(default) if argument is None else evaluate_constant(argument)

    variance = get_value(norm, "running_var") + get_arguments(norm)["eps"]
    factor = get_value(norm, "weight", 1.0) * variance.rsqrt()
    weight = (get_value(product, "weight").movedim(0, -1) * factor).movedim(-1, 0)
    bias = (get_value(product, "bias") - get_value(norm, "running_mean")) * factor + get_value(norm, "bias")
    nodes = [builder.add_constant("folded", value) for value in (weight, bias)]
    for node in nodes:
        fake_mode = product.meta["val"].fake_mode
        node.meta["val"] = fake_mode.from_tensor(evaluate_constant(node), static_shapes=True)
    return nodes
