"""Importing this makes transformers' `save_pretrained` and `from_pretrained` work for MX models."""

import copy
import os
from typing import Any

try:
    from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("torch_qops.hf needs transformers: pip install transformers") from error

from torch_qops.hf._foreign import ForeignConfig
from torch_qops.hf._native import QUANT_METHOD, MXConfig, MXQuantizer, translate_ties
from torch_qops.hf._schemes import check_scheme, read_modelopt_scheme
from torch_qops.mx._recipe import check_activations

__all__ = ["MXConfig", "MXQuantizer", "from_pretrained", "translate_ties"]

# A pickled model names its configuration's class by the public path.
MXConfig.__module__ = __name__

_HUB_ARGUMENTS = (
    "cache_dir", "code_revision", "force_download", "local_files_only", "proxies", "revision", "subfolder",
    "token", "trust_remote_code",
)  # fmt: skip


def from_pretrained(
    model_class: Any,
    name_or_directory: str | os.PathLike[str],
    *,
    activations: str | None = None,
    **kwargs: Any,
) -> PreTrainedModel:
    """`model_class.from_pretrained` that also opens compressed-tensors, ModelOpt and Quark checkpoints.

    Args:
        activations: The activation format for another library's checkpoint; by default mxint8.
        kwargs: As for `model_class.from_pretrained`.
    """
    activation_format = check_activations("activations", "mxint8" if activations is None else activations)
    hub_kwargs = {key: kwargs[key] for key in _HUB_ARGUMENTS if key in kwargs}
    config = kwargs.get("config")
    config_path = config or name_or_directory
    if isinstance(config, PreTrainedConfig):
        settings = config.to_dict()
    else:
        settings, _ = PreTrainedConfig.get_config_dict(config_path, **hub_kwargs)
    text_settings = settings.get("text_config") or {}
    scheme = settings.get("quantization_config") or text_settings.get("quantization_config")
    scheme = scheme or read_modelopt_scheme(name_or_directory, hub_kwargs)
    if not scheme or scheme.get("quant_method") == QUANT_METHOD:
        if activations is not None:
            raise ValueError(
                f"activations applies only to other libraries' quantized checkpoints, got {activations!r} "
                f"for a {QUANT_METHOD if scheme else 'float'} checkpoint"
            )
        return model_class.from_pretrained(name_or_directory, **kwargs)

    check_scheme(scheme)
    # transformers reserves the checkpoint's quant_method, so the configuration is loaded here and edited.
    if isinstance(config, PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        dtype_kwargs = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
        kwargs.pop("config", None)
        config_class = getattr(model_class, "config_class", None) or AutoConfig
        config, unused = config_class.from_pretrained(config_path, return_unused_kwargs=True, **kwargs)
        kwargs = {key: kwargs[key] for key in kwargs if key in unused} | hub_kwargs | dtype_kwargs
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    config.quantization_config = ForeignConfig(activation_format, kwargs.get("key_mapping")).to_dict()
    return model_class.from_pretrained(name_or_directory, **kwargs | {"config": config})
