"""Measures what each MX format does to a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_qops._copying import check_eager_module, copy_model
from torch_qops._timing import measure_min_times
from torch_qops._torch_private import tree_leaves
from torch_qops.formats import FORMATS, WEIGHT_FORMATS
from torch_qops.mx._batches import Batch, Batches, copy_arguments, list_batches
from torch_qops.mx._comparison import Comparison, FormatResult
from torch_qops.mx._convert import Override, convert, split_formats
from torch_qops.mx._layers import Layer
from torch_qops.mx._metrics import compute_top1_agreement, sqnr
from torch_qops.mx._recipe import check_activations, check_choice
from torch_qops.mx._summary import summary

_FLOAT = "float"


@torch.no_grad()
def compare(
    model: nn.Module,
    inputs: Batches,
    formats: Sequence[str | tuple[str, str | None]] = tuple(FORMATS),
    *,
    activations: str | None = None,
    overrides: Mapping[str, Override] | None = None,
    scale_rule: str | None = None,
    calibration: Batches | None = None,
    sensitivity: bool = True,
    progress: bool = True,
) -> Comparison:
    """Converts `model` to each format, and compares it in eval mode with the float model.

    The output compared is the model's `logits` if it has them, else its first float tensor, skipping
    losses. Classes lie along its last axis, or along the channels if it is 4-D; a 1-D output has one class.

    Args:
        inputs: A batch or a list of batches. A batch is a tensor, a tuple of arguments or a dict of keywords.
        formats: Weight formats or (weights, activations) pairs. A pair's result is "weights/activations".
        activations, overrides, scale_rule, calibration: As for `convert`.
        sensitivity: Also convert one layer at a time, which takes a pass per layer and format.
        progress: Show a progress bar.
    """
    from tqdm.auto import tqdm  # Slow to import, and only needed here.

    check_eager_module(model)
    pairs = _name_format_pairs([formats] if isinstance(formats, str) else formats)
    batches = list_batches("inputs", inputs)
    # An iterator would be exhausted by the first format.
    calibration = None if calibration is None else list_batches("calibration", calibration)
    if any(isinstance(module, Layer) for module in model.modules()):
        raise ValueError("expected model to be a float model, got one with MX layers")
    model = float_model = copy_model(model, [*model.parameters(), *model.buffers()]).eval()
    expected = _compute_rows(float_model, batches)

    models = {_FLOAT: float_model}
    layer_sqnr: dict[str, dict[str, float]] = {name: {} for name in (_FLOAT, *pairs)}
    with tqdm(desc="compare", unit="step", disable=not progress, leave=False) as bar:
        for format, (weights, pair_activations) in pairs.items():
            models[format] = convert(
                model,
                weights,
                pair_activations or activations,
                overrides=overrides,
                scale_rule=scale_rule,
                calibration=calibration,
                progress=progress,
            )
            layers = {
                name: m for name, m in models[format].named_modules() if sensitivity and isinstance(m, Layer)
            }
            bar.total = len(pairs) * (len(layers) + 1)
            bar.set_postfix_str(format)
            for name, layer in layers.items():
                layer_sqnr[format][name] = sqnr(
                    expected, _compute_rows_with_layer(layer, name, float_model, batches)
                )
                bar.update()
            bar.update()
        bar.set_postfix_str("timing")
        outputs = {name: _compute_rows(candidate, batches) for name, candidate in models.items()}
        seconds = measure_min_times(
            {name: _make_forward_pass(candidate, batches) for name, candidate in models.items()}
        )

    results = {
        name: FormatResult(
            sqnr(expected, outputs[name]),
            compute_top1_agreement(expected, outputs[name]),
            summary(candidate, verbose=False).nbytes,
            seconds[name],
            layer_sqnr[name],
        )
        for name, candidate in models.items()
    }
    return Comparison(results.pop(_FLOAT), results)


def _name_format_pairs(formats: Sequence[Any]) -> dict[str, tuple[str, str | None]]:
    pairs = {}
    for weights, activations in map(split_formats, formats):
        name = check_choice("each of formats", weights, WEIGHT_FORMATS)
        if activations is not None:
            name += "/" + check_activations("the activations in each of formats", activations)
        pairs[name] = weights, activations
    if not pairs:
        raise ValueError("expected formats not to be empty")
    return pairs


def _compute_rows_with_layer(layer: nn.Module, name: str, model: nn.Module, batches: list[Batch]) -> Tensor:
    """Swaps the class and attributes, which reaches every reference to the layer and to its weight."""
    module = model.get_submodule(name)
    original = type(module), vars(module)
    module.__class__, module.__dict__ = type(layer), vars(layer) | {"_modules": module._modules}
    try:
        return _compute_rows(model, batches)
    finally:
        module.__class__, module.__dict__ = original


def _compute_rows(model: nn.Module, batches: list[Batch]) -> Tensor:
    outputs = [_find_main_output(model(*args, **kwargs)) for args, kwargs in map(copy_arguments, batches)]
    return torch.cat([_flatten_to_rows(output) for output in outputs])


def _flatten_to_rows(output: Tensor) -> Tensor:
    if output.dim() < 2:
        return output.reshape(-1, 1)
    return (output.movedim(1, -1) if output.dim() == 4 else output).flatten(0, -2)


def _make_forward_pass(model: nn.Module, batches: list[Batch]) -> Callable[[], object]:
    calls = [copy_arguments(batch) for batch in batches]
    return lambda: [model(*args, **kwargs) for args, kwargs in calls]


def _find_main_output(output: Any) -> Tensor:
    named = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    floats = [leaf for leaf in tree_leaves(named) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    if not floats:
        raise TypeError(f"expected model to return a float tensor, got {type(output).__name__} without one")
    # A loss often comes first, and has no axis of classes.
    return max(floats, key=lambda leaf: min(leaf.dim(), 2))
