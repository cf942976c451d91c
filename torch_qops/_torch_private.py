"""The private torch APIs that the package uses. Check each when the supported torch version changes.

Where possible these are aliases rather than wrappers, because Dynamo recognizes torch functions by identity.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._functorch.autograd_function import custom_function_call_vmap_helper
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._ops import OpOverload
from torch._prims_common import (
    make_channels_last_2d_strides_for,
    make_contiguous_strides_for,
    suggest_memory_format,
)
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._pytree import (
    TreeSpec,
    keystr,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_only,
    tree_structure,
    tree_unflatten,
)

__all__ = [
    "FunctionalTensorMode",
    "OpOverload",
    "TreeSpec",
    "are_functorch_transforms_active",
    "assert_in_graph",
    "custom_function_call_vmap_helper",
    "get_input_structure",
    "get_non_persistent_buffer_names",
    "get_output_structure",
    "get_ragged_dim",
    "get_schema",
    "get_version_counter",
    "is_alias_of",
    "keystr",
    "make_channels_last_2d_strides_for",
    "make_contiguous_strides_for",
    "make_wrapper_subclass",
    "retrieve_current_functorch_interpreter",
    "return_single_output",
    "set_python_binding",
    "suggest_memory_format",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

are_functorch_transforms_active = torch._C._are_functorch_transforms_active
assert_in_graph = torch._assert
is_alias_of: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
make_wrapper_subclass = Tensor._make_wrapper_subclass


def get_schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def set_python_binding(op: OpOverload, binding: Callable[..., Any]) -> None:
    """Replaces `op.op`, the function to which `op(...)` forwards its arguments."""
    op._op = binding


def get_version_counter(tensor: Tensor) -> int:
    return tensor._version


def get_ragged_dim(jagged_tensor: Any) -> int:
    return jagged_tensor._ragged_idx


def get_non_persistent_buffer_names(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def get_input_structure(module: Any) -> TreeSpec:
    """The (args, kwargs) that an exported module flattens into its inputs."""
    return module._in_spec


def get_output_structure(graph: fx.Graph) -> TreeSpec:
    """What an exported graph builds from its flat outputs."""
    codegen: Any = graph._codegen
    return codegen.pytree_info.out_spec


def return_single_output(graph: fx.Graph) -> None:
    """Makes an exported graph return its only flat output as it is."""
    codegen: Any = graph._codegen
    codegen.pytree_info = codegen.pytree_info._replace(out_spec=tree_structure(0))
