"""Loads compressed-tensors, ModelOpt and Quark checkpoints, which hold our bytes under other names."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_qops.hf._native import MXConfig, MXQuantizer, TensorInfo, ignore_keys, read_tensor_infos
from torch_qops.mx import _header
from torch_qops.mx._recipe import make_recipe
from torch_qops.mx._storage import SUFFIXES, make_stored_weight
from torch_qops.mx._tensor import MXTensor, quantize

_QUANT_METHOD = "torch_qops_foreign"


class _Layout(NamedTuple):
    format: str
    dtypes: dict[str, tuple[str, ...]]
    """The safetensors dtypes that each tensor may have, by name, in the order of `SUFFIXES`."""
    divides_by_tensor_scale: bool = False


_E8M0_SCALE = {"weight_scale": ("U8", "F8_E8M0")}
_E4M3_SCALE = {"weight_scale": ("F8_E4M3",)}
_FLOAT_DTYPES = "F32", "BF16", "F16"
_LAYOUTS = (
    # compressed-tensors
    _Layout("mxfp4", {"weight_packed": ("U8",), **_E8M0_SCALE}),
    _Layout("mxfp8_e4m3", {"weight": ("F8_E4M3",), **_E8M0_SCALE}),
    _Layout("nvfp4", {"weight_packed": ("U8",), **_E4M3_SCALE, "weight_global_scale": _FLOAT_DTYPES}, True),
    # ModelOpt
    _Layout("nvfp4", {"weight": ("U8",), **_E4M3_SCALE, "weight_scale_2": _FLOAT_DTYPES}),
    # Quark
    _Layout("mxfp4", {"weight": ("U8",), **_E8M0_SCALE}),
)

_UNUSED_TENSORS = re.compile(r"(input|output)_(scale|global_scale|zero_point)|[kv]_(scale|bias)")
"""Static parameters of the activations, which get dynamic scales, and of the KV cache, which is float."""


@register_quantization_config(_QUANT_METHOD)
class ForeignConfig(QuantizationConfigMixin):
    """Replaces the checkpoint's configuration while it loads. It is never saved."""

    def __init__(
        self, activations: str, key_mapping: dict[str, str] | None, quant_method: str = _QUANT_METHOD
    ) -> None:
        self.quant_method = quant_method  # type: ignore[assignment]
        self.activations = activations
        self.key_mapping = key_mapping


@register_quantizer(_QUANT_METHOD)
class ForeignQuantizer(MXQuantizer):
    quantization_config: Any

    def _read_shapes(self, model: PreTrainedModel, paths: list[str] | None) -> dict[str, torch.Size]:
        """The shapes that the equivalent torch_qops checkpoint would have."""
        tensors_by_layer: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for key, info in read_tensor_infos(paths).items():
            layer_name, _, name = key.rpartition(".")
            tensors_by_layer[layer_name][name] = info
        # transformers renames the modules of some architectures, and fuses those of others.
        conversions = get_model_conversion_mapping(model, self.quantization_config.key_mapping)
        renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
        state = model.state_dict()

        self.renamings: list[WeightRenaming] = []
        self.layouts: dict[str, _Layout] = {}
        shapes: dict[str, torch.Size] = {}
        for layer_name, tensors in tensors_by_layer.items():
            key, fused_pattern = rename_source_key(
                f"{layer_name}.weight", renamings, converters, model.base_model_prefix, state
            )
            if not _is_quantized(tensors):
                shapes |= {key: tensors["weight"].shape} if "weight" in tensors else {}
                continue
            prefix = key.removesuffix("weight")
            if not fused_pattern and not any(other.startswith(prefix) for other in state):
                continue  # A head that this model class lacks.
            layer = model.get_submodule(key.rpartition(".")[0]) if key in state else None
            if fused_pattern or not isinstance(layer, (nn.Linear, nn.Embedding)):
                raise ValueError(
                    f"cannot load the quantized {layer_name}: {type(model).__name__} does not hold it as an "
                    "nn.Linear or nn.Embedding (fused experts and projections are not supported)"
                )
            layout = self.layouts[prefix.removesuffix(".")] = _find_layout(layer_name, tensors, layer.weight)
            recipe = make_recipe(layout.format, self.quantization_config.activations, None)
            shapes[prefix + _header.NAME] = _header.make_header(
                recipe, layer.weight.shape[1:], layer.weight
            ).shape
            for name, suffix in zip(layout.dtypes, SUFFIXES, strict=False):
                shapes[key + suffix] = tensors[name].shape
                if name != "weight" + suffix:
                    self.renamings.append(
                        WeightRenaming(f"^{layer_name}.{name}$", f"{layer_name}.weight{suffix}")
                    )
            unused_names = filter(_UNUSED_TENSORS.fullmatch, tensors)
            ignore_keys(model, "unexpected", [prefix + name for name in unused_names])
        if not self.renamings:
            raise ValueError(
                "the checkpoint has a quantization_config, but no compressed weight for this model"
            )
        self.shapes = shapes
        return shapes

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        # transformers compares shapes, and `_normalize_buffers` pads and reshapes only after loading.
        for layer_name in self.layouts:
            layer = model.get_submodule(layer_name)
            for name in ("weight" + suffix for suffix in SUFFIXES):
                if (shape := self.shapes.get(f"{layer_name}.{name}")) is not None:
                    setattr(layer, name, layer.get_buffer(name).new_empty(shape))

    def update_weight_conversions(self, weight_conversions: list[Any], model: PreTrainedModel) -> list[Any]:
        return [*self.renamings, *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> PreTrainedModel:
        for layer_name, layout in self.layouts.items():
            _normalize_buffers(layer_name, model.get_submodule(layer_name), layout)
        model.config.quantization_config = MXConfig()
        model.quantization_method = model.config.quantization_config.quant_method
        return super()._process_model_after_weight_loading(model, **kwargs)


def _find_layout(layer_name: str, tensors: dict[str, TensorInfo], weight: torch.Tensor) -> _Layout:
    """Validates the names, dtypes and shapes of a quantized layer's tensors."""
    names = {name for name in tensors if name != "bias" and not _UNUSED_TENSORS.fullmatch(name)}
    for layout in _LAYOUTS:
        if names == layout.dtypes.keys() and all(
            tensors[name].dtype in layout.dtypes[name] for name in names
        ):
            break
    else:
        actual = ", ".join(f"{name} ({info.dtype})" for name, info in tensors.items())
        raise ValueError(
            f"expected {layer_name} to have MX elements and an E8M0 weight_scale, or NVFP4 elements, an E4M3 "
            f"weight_scale and a tensor scale, got {actual}"
        )
    prototype = quantize(weight.detach().to("meta"), layout.format)
    data_name, scale_name, *tensor_scale_names = layout.dtypes
    for name, expected in ((data_name, prototype.data), (scale_name, prototype.scale)):
        if tensors[name].shape != expected.shape:
            raise ValueError(
                f"expected {layer_name}.{name} to have shape {list(expected.shape)} in {layout.format}, "
                f"got {list(tensors[name].shape)}"
            )
    for name in tensor_scale_names:
        if tensors[name].shape.numel() != 1:
            raise ValueError(
                f"expected {layer_name}.{name} to have one element, got shape {list(tensors[name].shape)}"
            )
    return layout


def _normalize_buffers(layer_name: str, layer: Any, layout: _Layout) -> None:
    """Turns the checkpoint's tensors, loaded into the layer's buffers, into those of a `StoredWeight`."""
    tensor_scale = loaded_scale = getattr(layer, "weight_tensor_scale", None)
    if loaded_scale is not None:
        tensor_scale = 1 / loaded_scale.double() if layout.divides_by_tensor_scale else loaded_scale
        if not tensor_scale.is_meta and not 0 <= tensor_scale.float().item() < torch.inf:
            raise ValueError(
                f"expected {layer_name}.{list(layout.dtypes)[-1]} to give finite weights and not to be "
                f"negative, got {loaded_scale.item()}"
            )
    data = layer.weight_data.view(torch.uint8)
    scale = layer.weight_scale.view(torch.uint8)
    weight = MXTensor(data, scale, layout.format, layer.weight.shape, 1, layer.weight.dtype, tensor_scale)
    for name, buffer in make_stored_weight(weight, layout.format).to_buffers("weight").items():
        setattr(layer, name, buffer)


def _is_quantized(tensors: dict[str, TensorInfo]) -> bool:
    return "weight_scale" in tensors or any(
        name != "bias" and info.dtype.startswith(("U8", "F8")) and len(info.shape) > 1
        for name, info in tensors.items()
    )
