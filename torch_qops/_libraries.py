"""Special cases of model conversion for torch.nn, transformers, timm and PEFT."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import nn

from ._torch_private import get_non_persistent_buffer_names


def is_transformers_conv1d(module_type: type) -> bool:
    """That class is a linear layer whose weight is [inputs, outputs]."""
    return (module_type.__module__, module_type.__name__) == ("transformers.pytorch_utils", "Conv1D")


def import_hf_if_needed() -> Any:
    """`torch_qops.hf`, if transformers is in use. `save_pretrained` is unsafe without it."""
    return import_module("torch_qops.hf") if "transformers.modeling_utils" in sys.modules else None


def find_adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that PEFT trains."""
    return {
        adapter
        for module in model.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
        if isinstance(getattr(module, name, None), nn.Module)
        for adapter in module.get_submodule(name).modules()
    }


def disable_fused_encoder(module: nn.Module) -> None:
    """The fast path multiplies float parameters without calling the layers, and uses nested tensors."""
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
    if isinstance(module, nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0


def initialize_unsaved_buffers(
    module: Any, initialize_weights: Callable[[nn.Module], None] | None = None
) -> None:
    """Has transformers or timm recompute the non-persistent buffers of a model on the meta device."""
    if hasattr(module, "all_tied_weights_keys"):
        initialize_weights = module._init_weights
    initialize = getattr(type(module), "init_non_persistent_buffers", initialize_weights)
    meta_buffers = {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if buffer.is_meta and name in get_non_persistent_buffer_names(module)
    }
    if meta_buffers and initialize and all(parameter.is_meta for parameter in module.parameters()):
        for name, buffer in meta_buffers.items():
            module.register_buffer(name, torch.empty_like(buffer, device="cpu"), persistent=False)
        with torch.no_grad():
            initialize(module)
    for child in module.children():
        initialize_unsaved_buffers(child, initialize_weights)
