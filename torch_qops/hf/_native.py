"""Registers the torch_qops checkpoint format with transformers, for saving and loading."""

import copy
import functools
import inspect
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_qops.mx import MXWeight, _header
from torch_qops.mx._checkpoint import convert_for_checkpoint, find_tied_keys, finish_conversion
from torch_qops.mx._layers import find_layers
from torch_qops.mx._read_only import ReadOnlyTensor
from torch_qops.mx._storage import SUFFIXES, get_suffixes

QUANT_METHOD = "torch_qops"

# transformers then skips these when it initializes a model's missing weights.
MXWeight._is_hf_initialized = ReadOnlyTensor._is_hf_initialized = True  # type: ignore[attr-defined]


class TensorInfo(NamedTuple):
    shape: torch.Size
    dtype: str
    """As safetensors names it, such as "U8"."""


@register_quantization_config(QUANT_METHOD)
class MXConfig(QuantizationConfigMixin):
    """Marks a checkpoint as MX. The formats are in the layers' headers."""

    def __init__(self, quant_method: str = QUANT_METHOD) -> None:
        self.quant_method = quant_method  # type: ignore[assignment]


@register_quantizer(QUANT_METHOD)
class MXQuantizer(HfQuantizer):
    requires_calibration = True  # Float checkpoints are converted by `mx.convert`, not while loading.
    is_trainable = is_qat_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def _read_shapes(self, model: PreTrainedModel, paths: list[str] | None) -> dict[str, torch.Size]:
        """The shapes of the checkpoint's entries for the model's modules, under the model's names."""
        modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        base = f"{model.base_model_prefix}."
        shapes = {}
        for key, info in read_tensor_infos(paths).items():
            # A checkpoint may have a head that the model lacks, or the reverse.
            candidates = key, key.removeprefix(base), base + key
            if name := next((name for name in candidates if name.rpartition(".")[0] in modules), None):
                shapes[name] = info.shape
        for key in shapes:
            if key.endswith("weight_data") and _get_header_key(key) not in shapes:
                raise RuntimeError(f"the checkpoint has {key} but no {_get_header_key(key)}")
        return shapes

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        shapes = self._read_shapes(model, kwargs["checkpoint_files"])
        ties = model.all_tied_weights_keys
        # A tied layer has no header if the checkpoint is of a model without that layer.
        for key, other in [*ties.items(), *map(reversed, ties.items())]:
            if (
                key not in shapes
                and (header_shape := shapes.get(_get_header_key(other)))
                and key.endswith(".weight")
            ):
                shapes.setdefault(_get_header_key(key), header_shape)
        tied_keys = find_tied_keys(model)
        convert_for_checkpoint(model, shapes, tied_keys)

        frozen = _find_frozen_weights(model)
        self.ties = dict(ties)
        self.aliases = {
            key + suffix: _find_source(key, suffix, shapes, tied_keys)
            for key, format in frozen.items()
            for suffix in get_suffixes(format)
        }
        # While it loads, transformers can tie only parameters.
        model.all_tied_weights_keys = {
            key: source for key, source in ties.items() if {key, source}.isdisjoint(frozen)
        }
        absent = [key for key, source in self.aliases.items() if key != source] + [_header.NAME]
        ignore_keys(model, "missing", absent)
        ignore_keys(model, "unexpected", frozen)

    def get_new_dtype(self, converter: Any, param: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """None for stored weights: a cast would convert another library's float tensors to integers."""
        is_stored_weight = not self.aliases.keys().isdisjoint(converter.target_patterns)
        return None if is_stored_weight else super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> PreTrainedModel:
        for key, source in self.aliases.items():
            layer_name, _, name = key.rpartition(".")
            setattr(model.get_submodule(layer_name), name, model.get_buffer(source))
        model.all_tied_weights_keys |= {
            key: source
            for key, source in self.ties.items()
            if key + "_data" in self.aliases or source + "_data" in self.aliases
        }
        for _, layer in find_layers(model):
            layer._get_header().requires_grad_(False)
        # With these set, transformers rejects `half()`, and ignores the `state_dict` of `save_pretrained`.
        model.is_quantized = False
        model.hf_quantizer = None
        finish_conversion(model)
        return model


_save_float_model = PreTrainedModel.save_pretrained


@functools.wraps(_save_float_model)
def _save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces the method for all models, because converting a submodule cannot notify its parent."""
    if not any(find_layers(self)):
        return _save_float_model(self, *args, **kwargs)
    call = inspect.signature(_save_float_model).bind(self, *args, **kwargs)
    state = dict(call.arguments.get("state_dict") or self.state_dict())
    # Without this module, transformers would only warn and return random weights. A wrong shape raises.
    state |= {key: torch.empty(0) for key in _find_frozen_weights(self)}
    # The original format may split or merge tensors, which would not work on MX bytes.
    call.arguments.update(state_dict=state, save_original_format=False)
    translate_ties(self)
    # The configuration may be shared with a float model.
    config = self.config
    self.config = copy.copy(config)
    self.config.quantization_config = MXConfig()
    try:
        return _save_float_model(*call.args, **call.kwargs)
    finally:
        self.config = config


PreTrainedModel.save_pretrained = _save_pretrained  # type: ignore[method-assign]


def translate_ties(root: nn.Module) -> None:
    """Makes the ties that each transformers model in `root` declares name the bytes of frozen layers."""
    for model in root.modules():
        if isinstance(model, PreTrainedModel) and any(find_layers(model)):
            model.all_tied_weights_keys = _translate_mapping(model, model.all_tied_weights_keys)
            model._tied_weights_keys = _translate_mapping(model, model._tied_weights_keys or {})


def _translate_mapping(model: PreTrainedModel, ties: dict[str, str]) -> dict[str, str]:
    """Replaces each tie of frozen weights by ties of their bytes, if those are shared."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    result = {}
    for target, source in ties.items():
        if target + "_data" not in buffers and source + "_data" not in buffers:
            result[target] = source
        elif buffers.get(target + "_data") is buffers.get(source + "_data"):
            result |= {target + suffix: source + suffix for suffix in SUFFIXES if target + suffix in buffers}
    return result


def _find_frozen_weights(model: nn.Module) -> dict[str, str]:
    """The format of each frozen weight, by the key that it has in the float model."""
    return {
        prefix + name: layer.recipe.weights
        for prefix, layer in find_layers(model)
        if not layer.trainable
        for name in layer._channels
    }


def _get_header_key(weight_key: str) -> str:
    return f"{weight_key.rpartition('.')[0]}.{_header.NAME}"


def read_tensor_infos(paths: list[str] | None) -> dict[str, TensorInfo]:
    """Reads only the headers of the safetensors files."""
    if not paths or not all(str(path).endswith(".safetensors") for path in paths):
        raise ValueError("expected an MX checkpoint in safetensors files; open a state dict with mx.load")
    infos = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (it is not a mapping)
                tensor = file.get_slice(key)
                infos[key] = TensorInfo(torch.Size(tensor.get_shape()), tensor.get_dtype())
    return infos


def _find_source(key: str, suffix: str, shapes: dict[str, torch.Size], tied_keys: list[list[str]]) -> str:
    """The name under which the checkpoint has the buffer `key + suffix` of a frozen weight."""
    for candidate in (key, *next((keys for keys in tied_keys if key in keys), ())):
        if candidate + suffix in shapes:
            return candidate + suffix
    raise RuntimeError(f"the checkpoint has {_get_header_key(key)} but no {key}{suffix}")


def ignore_keys(model: PreTrainedModel, kind: Literal["missing", "unexpected"], keys: Iterable[str]) -> None:
    """Omits `keys` from transformers' loading report."""
    attribute = f"_keys_to_ignore_on_load_{kind}"
    setattr(model, attribute, {*(getattr(model, attribute) or ()), *(f"{re.escape(key)}$" for key in keys)})
