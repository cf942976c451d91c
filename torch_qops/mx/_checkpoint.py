"""Loads checkpoints of MX models."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from torch_qops import _libraries
from torch_qops._copying import check_eager_module
from torch_qops.mx import _header, v1
from torch_qops.mx._layers import Layer, convert_layer, copy_attributes, find_layers, get_float_weights
from torch_qops.mx._products import is_channels_last
from torch_qops.mx._recipe import Recipe
from torch_qops.mx._storage import SUFFIXES, StoredWeight, encode_weight


@torch.inference_mode(False)
def load(model: nn.Module, source: Mapping[str, Tensor] | str | os.PathLike[str]) -> nn.Module:
    """Converts `model` in place as the checkpoint describes, loads the checkpoint, and returns `model`.

    Tensors take the checkpoint's dtypes, and share no memory with it. On any error, `model` is unchanged.

    Args:
        model: An unconverted model, which may be on the meta device.
        source: A state dict, or the path of a safetensors file.
    """
    check_eager_module(model)
    if next(find_layers(model), None):
        raise ValueError("expected model to be unconverted, got one with MX layers: use its load_state_dict")
    if not isinstance(source, (Mapping, str, os.PathLike)):
        raise TypeError(f"expected source to be a state dict or a path, got {type(source).__name__}")
    # A memory map would count twice towards peak memory, and change if the file is overwritten.
    state = dict(source) if isinstance(source, Mapping) else load_file(source, backend="pread")

    with _restore_on_error(model):
        tied_keys = find_tied_keys(model)
        _libraries.initialize_unsaved_buffers(model)
        v1.remove_folded_norms(model, state)
        for key in _find_header_keys(state):
            state[key] = _header.upgrade_header(key, state[key], next(model.parameters(), torch.empty(0)))
        shapes = {key: value.shape for key, value in state.items() if isinstance(value, Tensor)}
        convert_for_checkpoint(model, shapes, tied_keys)
        expected_keys = model.state_dict().keys()
        for suffix in ("", *SUFFIXES):
            groups = [[key + suffix for key in keys if key + suffix in expected_keys] for keys in tied_keys]
            _fill_tied_entries(state, groups)
        check_state_dict(model, state, "")
        _match_target_layouts(model, state, copy=isinstance(source, Mapping))
        model.load_state_dict(state, assign=True)
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if tensor.is_meta and name not in state:
                raise RuntimeError(
                    f"model.{name} is on the meta device and is not saved in checkpoints: "
                    "create the model under accelerate.init_empty_weights, or on the CPU"
                )
        finish_conversion(model)
    return model


def convert_for_checkpoint(
    model: nn.Module, shapes: Mapping[str, torch.Size], tied_keys: list[list[str]]
) -> None:
    """Converts each layer that has a header in `shapes`. Frozen layers get uninitialized bytes."""

    def allocate_bytes(weight: Tensor, recipe: Recipe) -> StoredWeight:
        prototypes = [tensor for tensor in encode_weight(weight.to("meta"), recipe) if tensor is not None]
        return StoredWeight(*(torch.empty_like(tensor, device=weight.device) for tensor in prototypes))

    modules = dict(model.named_modules(remove_duplicate=False))
    float_keys = {key for key, shape in shapes.items() if shape.numel()}
    float_keys.update(key for keys in tied_keys if not float_keys.isdisjoint(keys) for key in keys)
    for key in _find_header_keys(shapes):
        recipe, _ = _header.parse_header(key, shapes[key])
        prefix = key.removesuffix(_header.NAME)
        layer = modules.get(prefix.removesuffix("."))
        if layer is not None and (names := [prefix + name for name in get_float_weights(layer)]):
            trainable = names[0] in float_keys and f"{names[0]}_data" not in shapes
            convert_layer(layer, recipe, trainable, allocate_bytes)
        elif not isinstance(layer, Layer):  # A shared layer may be frozen already.
            raise RuntimeError(f"the checkpoint has {key}, but model has no layer with an MX form there")


def check_state_dict(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook that rejects a state dict of other formats or shapes before any of it has been loaded."""
    v1.check_norms_are_present(model, state, prefix)
    # The bytes of a tied weight may be saved under one of its names.
    tied_bytes = [keys for keys in find_tied_keys(model, prefix) if keys[0].endswith(SUFFIXES)]
    _fill_tied_entries(state, tied_bytes)
    for layer_prefix, layer in find_layers(model, prefix):
        _header.prepare_layer_state(layer, state, layer_prefix)
    for key, tensor in model.state_dict(prefix=prefix, keep_vars=True).items():
        value = state.get(key, tensor)
        if isinstance(tensor, Tensor) and getattr(value, "shape", None) != tensor.shape:
            actual = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise RuntimeError(
                f"size mismatch: expected {key} to have shape {list(tensor.shape)}, got {actual}"
            )


def finish_conversion(model: nn.Module) -> None:
    """Makes the usual ways of saving and loading safe for a model that now has MX layers."""
    hooks = [getattr(hook, "hook", None) for hook in model._load_state_dict_pre_hooks.values()]
    if check_state_dict not in hooks:
        model.register_load_state_dict_pre_hook(check_state_dict)
    for module in model.modules():
        is_encoder = isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer)
        if is_encoder and any(find_layers(module)):
            _libraries.disable_fused_encoder(module)
    if hf := _libraries.import_hf_if_needed():
        hf.translate_ties(model)


def _find_header_keys(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.rpartition(".")[2] == _header.NAME]


@contextmanager
def _restore_on_error(model: nn.Module) -> Iterator[None]:
    """Restores classes and attributes. Nothing inside may write to the model's tensors."""
    snapshots = [(module, type(module), copy_attributes(module)) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, module_type, attributes in snapshots:
            module.__class__ = module_type
            module.__dict__ = attributes
        raise


def find_tied_keys(model: nn.Module, prefix: str = "") -> list[list[str]]:
    groups = defaultdict(list)
    tensors = model.state_dict(keep_vars=True)
    # `accelerate.init_empty_weights` unties a transformers model, which still declares its ties.
    declared = getattr(model, "all_tied_weights_keys", {})
    for key, tensor in tensors.items():
        groups[id(tensors.get(declared.get(key, key), tensor))].append(key)
    return [[prefix + key for key in keys] for keys in groups.values() if len(keys) > 1]


def _fill_tied_entries(state: dict[str, Any], tied_keys: list[list[str]]) -> None:
    """Gives tied keys one tensor, where their entries are absent or equal."""
    for keys in tied_keys:
        source: Any = next((state[key] for key in keys if key in state), None)
        for key in keys if isinstance(source, Tensor) else ():
            value = state.setdefault(key, source)
            is_comparable = value is not source and value.dtype == source.dtype and not value.is_meta
            if is_comparable and torch.equal(value, source):
                state[key] = source


def _match_target_layouts(model: nn.Module, state: dict[str, Any], copy: bool) -> None:
    """Gives each entry its target's device and memory format. Entries that are one tensor stay so."""
    converted_tensors: dict[Tensor, Tensor] = {}
    for key, target in model.state_dict(keep_vars=True).items():
        if not isinstance(source := state.get(key), Tensor) or not isinstance(target, Tensor):
            continue
        if source not in converted_tensors:
            device = source.device if target.is_meta else target.device
            memory_format = torch.channels_last if is_channels_last(target) else torch.contiguous_format
            tensor = source.detach().to(device, memory_format=memory_format, copy=copy)
            is_parameter = isinstance(target, nn.Parameter)
            converted_tensors[source] = nn.Parameter(tensor, target.requires_grad) if is_parameter else tensor
        state[key] = converted_tensors[source]
