"""Opens what version 1 of the layout stored. `mx.load` and unpickling call this; nothing else needs to."""

import sys
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from torch_qops._torch_private import are_functorch_transforms_active
from torch_qops.mx import _header
from torch_qops.mx._products import is_channels_last

_FOLDED = "mx_folded"


class FoldedBatchNorm(nn.Identity):
    """Replaces a BatchNorm that was folded into a convolution. An empty buffer records that when saved."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer(_FOLDED, torch.empty(0))


def _find_folded_norms(model: nn.Module, state: dict[str, Any], prefix: str) -> dict[str, nn.BatchNorm2d]:
    """The norms without entries in `state`, if it marks them as folded or is of version 1."""
    # A trainable model of version 1 has no headers.
    is_v1 = all(_header.is_v1(value) for key, value in state.items() if key.endswith(_header.NAME))
    modules = model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False)
    return {
        name: module
        for name, module in modules
        if type(module) is nn.BatchNorm2d
        and module.running_mean is not None
        and not any(f"{name}.{key}" in state for key in module.state_dict())
        and (is_v1 or f"{name}.{_FOLDED}" in state)
    }


def _find_convolutions(model: nn.Module, prefix: str) -> dict[str, nn.Conv2d]:
    modules = model.named_modules(prefix=prefix.removesuffix("."))
    return {name: module for name, module in modules if isinstance(module, nn.Conv2d)}


def remove_folded_norms(model: nn.Module, state: dict[str, Any]) -> None:
    """Gives `model` the structure that folding left: no BatchNorm, and a bias in its convolution."""
    norms = _find_folded_norms(model, state, "")
    convolutions = [conv for name, conv in _find_convolutions(model, "").items() if f"{name}.bias" in state]
    norm_widths = Counter(norm.num_features for norm in set(norms.values()))
    # Without a convolution for each, the norms are missing for another reason, which loading then reports.
    if not norms or norm_widths - Counter(convolution.out_channels for convolution in convolutions):
        return
    if not any(key.endswith(_header.NAME) for key in state):
        warnings.warn(
            f"the checkpoint has no entries for {', '.join(norms)}; treating them as folded", stacklevel=2
        )
    for name, norm in norms.items():
        model.set_submodule(name, FoldedBatchNorm().train(norm.training))
        state[f"{name}.{_FOLDED}"] = torch.empty(0)
    for convolution in convolutions:
        if convolution.bias is None:
            convolution.bias = nn.Parameter(convolution.weight.new_empty(convolution.out_channels))


def check_norms_are_present(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Loading folded weights under an unfolded BatchNorm would apply it twice."""
    names = _find_convolutions(model, prefix)
    has_all_weights = all(f"{name}.weight" in state or f"{name}.weight_data" in state for name in names)
    has_bias = any(f"{name}.bias" in state for name in names)
    if has_all_weights and has_bias and (norms := _find_folded_norms(model, state, prefix)):
        raise RuntimeError(
            f"the state dict has no entries for the BatchNorm {next(iter(norms))}, as if it had been folded "
            "by torch_qops 0.1: open it with mx.load(float_model, state_dict)"
        )


def upgrade_layer_state(state: dict[str, Any]) -> None:
    """Rewrites the attributes of a pickled layer."""
    parameters, buffers = state["_parameters"], state["_buffers"]
    if state["trainable"]:
        prototype = parameters.get("weight", state.get("weight"))
        channels = prototype.shape[1]
    else:
        prototype = buffers["weight_data"].new_empty(0, dtype=state.pop("_weight_dtype"))
        channels = state.pop("_weight_shape")[1]
        del buffers[_header.NAME]
        parameters.pop("mx_placeholder", None)
    header = _header.make_header(state["recipe"], [channels], prototype)
    _header.store_header(header, parameters, buffers)
    state.update(
        _channels={"weight": channels},
        _channels_last=is_channels_last(prototype),
        _header_shape=tuple(header.shape),
    )
    if "_geometry" in state:
        state["_geometry"] = tuple(state["_geometry"])


def to_channels_last(model: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The forward pre-hook that a pickled model may have. vmap has no memory formats."""
    if model.training or are_functorch_transforms_active():
        return None
    if not args or not isinstance(args[0], Tensor) or args[0].dim() != 4:
        return None
    return args[0].to(memory_format=torch.channels_last), *args[1:]


def register_pickle_names(check_state_dict: Any) -> None:
    """Defines the two names in version 1 pickles that have moved."""
    sys.modules["torch_qops.mx._layout"] = sys.modules[__name__]
    vars(sys.modules["torch_qops.mx._layers"])["check_state_first"] = check_state_dict
