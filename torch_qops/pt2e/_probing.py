"""Runs a model on trial inputs, without changing the model, the inputs or the random number generator."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch_private import tree_map_only
from ._graph import find_mutated_nodes, get_attribute

#: Positional and keyword arguments.
type Call = tuple[tuple[Any, ...], dict[str, Any]]


def get_mutable_state(module: fx.GraphModule) -> dict[str, Tensor]:
    """The attributes that a call modifies, by name."""
    attributes = {str(node.target): get_attribute(node) for node in find_mutated_nodes(module.graph)}
    return {name: value for name, value in attributes.items() if value is not None}


def run_probe(module: nn.Module, call: Call, mutable_state: Mapping[str, Tensor]) -> Any:
    """Calls `module` with copies of its arguments, its buffers and the attributes in `mutable_state`."""
    state = copy.deepcopy({**dict(module.named_buffers()), **mutable_state})
    with torch.random.fork_rng(devices=[]):
        return torch.func.functional_call(module, state, *tree_map_only(Tensor, torch.clone, call))
