"""Turns a float model into an MX one by changing its layers' classes. Only calibration runs the model."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList, is_parametrized

from torch_qops._copying import check_eager_module, copy_model
from torch_qops._libraries import find_adapter_modules
from torch_qops.formats import WEIGHT_FORMATS
from torch_qops.mx._batches import Batches, list_batches
from torch_qops.mx._calibration import calibrate_weights
from torch_qops.mx._checkpoint import finish_conversion
from torch_qops.mx._hessians import WeightKey, get_weight_key
from torch_qops.mx._layers import Layer, convert_layer, get_channel_count, get_float_weights, orient_weight
from torch_qops.mx._recipe import DEFAULT_SCALE_RULE, Recipe, check_activations, check_choice, make_recipe
from torch_qops.mx._storage import SUFFIXES, StoredWeight, encode_weight, make_stored_weight
from torch_qops.mx._tensor import FLOAT_DTYPES, MXTensor

type Override = str | tuple[str, str | None] | None

MIN_CHANNELS = 16
"""With fewer input channels per group, over half of each block would be padding."""

SKIP_REASON = "_mx_reason"
"""The attribute in which a layer that stays in float keeps the reason, for `summary`."""

_OVERRIDE = "_mx_override"
"""The attribute in which a layer keeps its override, so that freezing need not repeat it."""


class _Default(str):
    """A default value, which unlike an explicit one leaves a trainable layer's setting as it is."""


_DEFAULT_WEIGHTS = _Default("mxint8")
_DEFAULT_RULE = _Default(DEFAULT_SCALE_RULE)


class _ConversionOptions(NamedTuple):
    weights: str
    activations: str | None
    scale_rule: str
    trainable: bool


class _LayerPlan(NamedTuple):
    recipe: Recipe | None
    """None if the layer stays as it is."""
    attributes: dict[str, Any]


@torch.inference_mode(False)
def convert(
    model: nn.Module,
    weights: str = _DEFAULT_WEIGHTS,
    activations: str | None = None,
    *,
    overrides: Mapping[str, Override] | None = None,
    scale_rule: str | None = _DEFAULT_RULE,
    trainable: bool = False,
    inplace: bool = False,
    calibration: Batches | None = None,
    progress: bool = True,
) -> nn.Module:
    """Returns `model` with its linear, convolution, attention and embedding layers in MX formats.

    `summary` gives the reason for each layer that stays in float.

    Args:
        weights: The weights' format. Embeddings and heads tied to them use mxint8 if it has under 8 bits.
        activations: The format that each layer casts its input to; by default that of its weights, or
            mxint8 for nvfp4.
        overrides: Maps `fnmatch` patterns to a weight format, a (weights, activations) pair, or None for
            float. A pattern applies to the modules whose names it matches, to all inside them, and to layers
            tied to those. The first that applies to a layer wins, and one that has no effect is an error.
        scale_rule: How a block's scale is chosen.
        trainable: Keep float weights, for quantization-aware training. Converting the result again freezes
            it, and keeps its formats, overrides and scale rule unless new ones are given.
        inplace: Convert `model` itself instead of a copy.
        calibration: Typical inputs, as for `compare`. The float model runs on them in eval mode, and weights
            are rounded by GPTQ instead of to nearest. Trainable weights are set to the rounded values.
        progress: Show a progress bar during calibration.
    """
    check_eager_module(model)
    options = _ConversionOptions(
        weights, activations, _DEFAULT_RULE if scale_rule is None else scale_rule, trainable
    )
    make_recipe(weights, activations, options.scale_rule)
    layer_plans = _plan_conversion(model, options, _check_overrides({} if overrides is None else overrides))
    batches = None if calibration is None else list_batches("calibration", calibration)

    if not inplace:
        # The copy only reads the weights that it freezes.
        frozen = [module for module, layer_plan in layer_plans.items() if layer_plan.recipe and not trainable]
        model = copy_model(
            model, [weight for layer in frozen for weight in get_float_weights(layer).values()]
        )
    module_plans = list(zip(model.modules(), layer_plans.values(), strict=True))
    recipes = {module: layer_plan.recipe for module, layer_plan in module_plans if layer_plan.recipe}
    calibrated = calibrate_weights(model, recipes, batches, trainable, progress) if batches else {}
    if calibrated and trainable:
        _assign_float_weights(recipes, calibrated)
    # The keys are ids, so that each float weight is freed once its last layer is converted.
    encoded: dict[tuple[Any, ...], StoredWeight] = {}

    def encode_once(weight: Tensor, recipe: Recipe) -> StoredWeight:
        rounded = calibrated.get(get_weight_key(weight)) if calibrated else None
        # Distinct parameters can share memory and yet get different formats.
        if rounded and rounded.format == recipe.weights:
            return encoded.setdefault((id(rounded),), make_stored_weight(rounded, rounded.format))
        key = id(weight), recipe.weights, recipe.scale_rule
        if not isinstance(weight, nn.Parameter):  # a temporary, whose id may be reused
            return encode_weight(weight, recipe)
        if key not in encoded:
            encoded[key] = encode_weight(weight, recipe)
        return encoded[key]

    for module, (recipe, attributes) in module_plans:
        vars(module).update(attributes)
        if recipe:
            vars(module).pop(SKIP_REASON, None)
            convert_layer(module, recipe, trainable, encode_once)
    finish_conversion(model)
    return model


def _assign_float_weights(layers: Iterable[nn.Module], values: Mapping[WeightKey, MXTensor]) -> None:
    for layer in layers:
        for parameter in get_float_weights(layer).values():
            weight = orient_weight(layer, parameter.detach())
            if rounded := values.get(get_weight_key(weight)):
                weight.copy_(rounded.dequantize())


def has_weight_matrix(module: nn.Module) -> bool:
    if isinstance(module, (Layer, nn.Linear, nn.modules.conv._ConvNd, nn.Embedding)):
        return True
    if isinstance(module, ParametrizationList):  # It is part of its layer.
        return False
    return any(parameter.dim() >= 2 for parameter in module.parameters(recurse=False))


def _check_overrides(overrides: Mapping[str, Override]) -> Mapping[str, Override]:
    if not isinstance(overrides, Mapping) or not all(isinstance(pattern, str) for pattern in overrides):
        raise TypeError(f"expected overrides to map name patterns to formats, got {overrides!r}")
    for pattern, override in overrides.items():
        if override is not None:
            weights, activations = split_formats(override)
            check_choice(f"overrides[{pattern!r}]", weights, WEIGHT_FORMATS)
            if activations is not None:
                check_activations(f"the activations of overrides[{pattern!r}]", activations)
    return overrides


def split_formats(formats: Any) -> tuple[str, str | None]:
    """The weight and activation formats of a format name or a pair."""
    return tuple(formats) if isinstance(formats, (tuple, list)) and len(formats) == 2 else (formats, None)


def _plan_conversion(
    model: nn.Module, options: _ConversionOptions, overrides: Mapping[str, Override]
) -> dict[nn.Module, _LayerPlan]:
    """A plan for each of `model.modules()`. Every error is raised here, before anything changes."""
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    matched_modules = {pattern: _find_matched_modules(pattern, names) for pattern in overrides}

    adapters = find_adapter_modules(model)
    layer_plans = {module: _LayerPlan(None, {}) for module in names}
    unused_patterns = {
        pattern: "it covers no layer that an earlier pattern does not" for pattern in overrides
    }
    for group in _group_tied_layers(model):
        pattern = next((key for key in overrides if not matched_modules[key].isdisjoint(group)), None)
        stored_overrides = [vars(layer)[_OVERRIDE] for layer in group if _OVERRIDE in vars(layer)]
        candidates = stored_overrides if pattern is None else [overrides[pattern]]
        attributes = {_OVERRIDE: candidates[0]} if candidates else {}
        is_named = any(pattern in names[layer] for layer in group)
        reasons = (
            "it is a PEFT adapter" if layer in adapters else _find_skip_reason(layer, is_named)
            for layer in group
        )
        reason = next(filter(None, reasons), None)
        if reason and len(group) > 1:
            reason = f"in a tied group, {reason}"
        if attributes.get(_OVERRIDE, "") is None:
            reason = "overrides keeps it in float"
        if pattern in unused_patterns and reason and overrides[pattern] is not None:
            unused_patterns[pattern] = f"{names[group[0]][0] or 'the model'} stays in float: {reason}"
        else:
            unused_patterns.pop(pattern, None)  # type: ignore[arg-type]
        for layer in group:
            name = names[layer][0] or "model"
            if reason and isinstance(layer, Layer):
                raise ValueError(f"cannot return {name} to float ({reason}): convert the float model instead")
            override = attributes.get(_OVERRIDE)
            recipe = None if reason else _choose_recipe(layer, name, group, override, options)
            layer_plans[layer] = _LayerPlan(recipe, attributes | ({SKIP_REASON: reason} if reason else {}))

    for pattern, cause in unused_patterns.items():
        raise ValueError(f"the pattern {pattern!r} in overrides has no effect: {cause}")
    has_layers = any(
        layer_plan.recipe or isinstance(module, Layer) for module, layer_plan in layer_plans.items()
    )
    if not overrides and not has_layers:
        causes = dict.fromkeys(layer_plan.attributes.get(SKIP_REASON) for layer_plan in layer_plans.values())
        listed = "; ".join(filter(None, causes)) or "it has no weight matrix"
        raise ValueError(f"model has no layer that can be converted: {listed}")
    return layer_plans


def _find_matched_modules(pattern: str, names: dict[nn.Module, list[str]]) -> set[nn.Module]:
    matches = [module for module in names if any(fnmatchcase(name, pattern) for name in names[module])]
    if not matches:
        raise ValueError(f"the pattern {pattern!r} in overrides matches the name of no module")
    return {inner for match in matches for inner in match.modules()}


def _group_tied_layers(model: nn.Module) -> list[list[nn.Module]]:
    """The modules with a weight matrix, grouped by the matrices that they share."""
    groups: dict[nn.Module, list[nn.Module]] = {}
    owners: dict[int, nn.Module] = {}
    for module in filter(has_weight_matrix, model.modules()):
        groups[module] = [module]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            owner = owners.setdefault(id(tensor), module)
            if tensor.dim() >= 2 and groups[owner] is not groups[module]:
                merged = groups[owner] + groups[module]
                groups.update(dict.fromkeys(merged, merged))
    return list({id(group): group for group in groups.values()}.values())


def _find_skip_reason(layer: nn.Module, is_named: bool) -> str | None:
    weights = get_float_weights(layer)
    if isinstance(layer, Layer):
        if layer.trainable and not weights:
            raise ValueError(f"the weight of {layer!r} is pruned or parametrized: make that permanent first")
        return None
    if is_parametrized(layer):
        return "it is parametrized"
    if not weights:
        if isinstance(vars(layer).get("weight"), Tensor):
            return "a hook computes its weight"
        return f"{type(layer).__name__} has no MX counterpart"
    if getattr(layer, "max_norm", None) is not None and isinstance(layer, nn.Embedding):
        return "max_norm rewrites its weight"
    for name, weight in weights.items():
        if type(weight) is not nn.Parameter or weight.layout != torch.strided:
            return f"its weight is a {type(weight).__name__} with layout {weight.layout}"
        if weight.dtype not in FLOAT_DTYPES:
            return f"its weight is {weight.dtype}"
        if weight.is_meta and hasattr(layer, "_hf_hook"):
            return "its weight is offloaded"
        if conflicts := [name + suffix for suffix in SUFFIXES if hasattr(layer, name + suffix)]:
            return f"it already has an attribute {conflicts[0]}"
        channels = get_channel_count(layer, weight)
        # Naming a stem converts it, but a depthwise layer would be a hundred times slower than in float.
        if channels < MIN_CHANNELS and not (is_named and getattr(layer, "groups", 1) == 1):
            return f"under {MIN_CHANNELS} input channels per group ({channels})"
    return None


def _choose_recipe(
    layer: nn.Module, name: str, group: list[nn.Module], override: Override, options: _ConversionOptions
) -> Recipe | None:
    previous_recipe = layer.recipe if isinstance(layer, Layer) else None
    weights, activations, scale_rule, trainable = options
    if override is not None:
        weights, override_activations = split_formats(override)
        activations = override_activations or activations
    elif previous_recipe and isinstance(weights, _Default):
        weights = previous_recipe.weights
    elif WEIGHT_FORMATS[weights].bits < 8 and any(isinstance(member, nn.Embedding) for member in group):
        weights = "mxint8"
    if previous_recipe and activations is None and weights == previous_recipe.weights:
        activations = previous_recipe.activations
    if previous_recipe and isinstance(scale_rule, _Default):
        scale_rule = previous_recipe.scale_rule
    recipe = make_recipe(weights, activations, scale_rule)
    if not previous_recipe or layer.trainable:
        return recipe
    if trainable or recipe != previous_recipe:
        raise ValueError(
            f"{name} is frozen as {previous_recipe} and has no float weight: convert the float model instead"
        )
    return None
