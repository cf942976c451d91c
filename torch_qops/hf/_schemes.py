"""Checks that another library's quantization settings describe weights that the kernels can run."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

_COMPRESSED_TENSORS_FORMATS = "mxfp4-pack-quantized", "mxfp8-quantized", "nvfp4-pack-quantized"
_MODELOPT_ALGORITHMS = "NVFP4", "W4A16_NVFP4"
_QUARK_WEIGHT_SPEC = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


def read_modelopt_scheme(
    name_or_directory: str | os.PathLike[str] | None, hub_kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The settings in hf_quant_config.json, if any. ModelOpt may write none to config.json."""
    path = name_or_directory and cached_file(
        name_or_directory,
        "hf_quant_config.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub_kwargs,
    )
    if not path:
        return None
    settings = json.loads(Path(path).read_bytes())
    return settings.get("quantization", settings) | {"quant_method": "modelopt"}


def check_scheme(config: Mapping[str, Any]) -> None:
    """Raises a `ValueError` that names the first unsupported feature of `config`."""
    method = config.get("quant_method") or (config.get("producer") or {}).get("name")
    if method == "compressed-tensors":
        features = _find_unsupported_compressed_tensors(config)
    elif method in ("modelopt", "modelopt_fp4"):
        features = _find_unsupported_modelopt(config)
    elif method == "quark":
        features = _find_unsupported_quark(config)
    else:
        features = iter([_format_fields(config, "quant_algo", "bits", "fmt")])
    for feature in features:
        raise ValueError(
            f"cannot load the quantization scheme {f'{method} {feature}'.strip()}: "
            "expected compressed-tensors mxfp4, mxfp8 or nvfp4, ModelOpt NVFP4, or Quark mxfp4"
        )


def _find_unsupported_compressed_tensors(config: Mapping[str, Any]) -> Iterator[str]:
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        yield "without quantized weights"
    for group in groups:
        format = group.get("format") or config.get("format")
        if format not in _COMPRESSED_TENSORS_FORMATS:
            yield f"{format} {_format_fields(group['weights'], 'type', 'num_bits', 'group_size')}"
    # Transforms rotate the activations at run time, so the weights alone would give wrong results.
    if config.get("transform_config"):
        yield "with a transform_config"
    if (sparse_format := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield sparse_format


def _find_unsupported_modelopt(config: Mapping[str, Any]) -> Iterator[str]:
    config = config.get("quantization", config)
    if config.get("quant_algo") not in _MODELOPT_ALGORITHMS or config.get("group_size") not in (None, 16):
        yield _format_fields(config, "quant_algo", "group_size")
    # AWQ scales the activations at run time.
    if config.get("pre_quant_scale"):
        yield _format_fields(config, "quant_algo", "pre_quant_scale")


def _find_unsupported_quark(config: Mapping[str, Any]) -> Iterator[str]:
    export = config.get("export") or config.get("json_export_config") or {}
    if export.get("weight_format", "real_quantized") != "real_quantized":
        yield _format_fields(export, "weight_format")
    config = config.get("quant_config", config)
    layer_configs = [
        config.get("global_quant_config") or {},
        *(config.get("layer_quant_config") or {}).values(),
        *(config.get("layer_type_quant_config") or {}).values(),
    ]
    specs = [layer_config["weight"] for layer_config in layer_configs if layer_config.get("weight")]
    if not specs:
        yield "without quantized weights"
    for spec in specs:
        if isinstance(spec, list):
            yield "with several stages: " + ", ".join(_format_fields(s, *_QUARK_WEIGHT_SPEC) for s in spec)
        elif any(spec.get(key) != value for key, value in _QUARK_WEIGHT_SPEC.items()):
            yield _format_fields(spec, *_QUARK_WEIGHT_SPEC)


def _format_fields(config: Mapping[str, Any], *keys: str) -> str:
    fields = ", ".join(f"{key}={config[key]}" for key in keys if config.get(key) is not None)
    return f"({fields})" if fields else ""
