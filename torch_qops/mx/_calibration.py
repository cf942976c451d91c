"""Runs the float model on calibration batches, and rounds its weights by GPTQ."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torch_qops.mx._batches import Batch, copy_arguments
from torch_qops.mx._gptq import round_outputs
from torch_qops.mx._hessians import Hessian, HessianRecorder, WeightKey, get_weight_key
from torch_qops.mx._layers import Layer, copy_attributes, get_float_weights, orient_weight
from torch_qops.mx._recipe import Recipe
from torch_qops.mx._tensor import MXTensor, quantize

MAX_HESSIAN_BYTES = 2**30
"""Layers whose Hessians do not fit are deferred to another pass over the batches."""

_MAX_LISTED_NAMES = 5


class _Target(NamedTuple):
    name: str
    weight: Tensor
    """[outputs, channels, *kernel]; a view of the parameter."""
    recipe: Recipe


@torch.no_grad()
def calibrate_weights(
    model: nn.Module,
    recipes: Mapping[nn.Module, Recipe],
    batches: list[Batch],
    trainable: bool,
    progress: bool,
) -> dict[WeightKey, MXTensor]:
    """The rounded weights of the layers in `recipes`, except those to round to nearest. Changes nothing."""
    from tqdm.auto import tqdm  # Slow to import, and only needed here.

    targets = _find_targets(model, recipes)
    weights = [weight for layer in recipes for weight in get_float_weights(layer).values()]
    results = {}
    pending = list(targets)
    with tqdm(desc="calibrate", total=len(targets), unit="step", disable=not progress, leave=False) as bar:
        while pending:
            bar.total += len(batches)
            recorder = HessianRecorder((targets[key].weight for key in pending), weights, MAX_HESSIAN_BYTES)
            with _isolate_float_model(model, weights):
                for args, kwargs in map(copy_arguments, batches):
                    with recorder:
                        model(*args, **kwargs)
                    bar.update()
            for key in pending:
                if key not in recorder.deferred:
                    if result := _round_target(targets[key], recorder.hessians.pop(key, {}), trainable):
                        results[key] = result
                    bar.update()
            pending = [key for key in pending if key in recorder.deferred]

    if names := [target.name for key, target in targets.items() if key not in results]:
        listed = ", ".join(names[:_MAX_LISTED_NAMES]) + (", ..." if len(names) > _MAX_LISTED_NAMES else "")
        warnings.warn(
            f"{len(names)} of {len(targets)} weights are rounded to nearest, because calibration gave them "
            f"no finite, nonzero input or they are not finite: {listed}",
            skip_file_prefixes=(str(Path(__file__).parent), str(Path(torch.__file__).parent)),
        )
    return results


def _find_targets(model: nn.Module, recipes: Mapping[nn.Module, Recipe]) -> dict[WeightKey, _Target]:
    # A lookup reads each element alone, so compensating errors across columns would only add error.
    embeddings = [module for module in recipes if isinstance(module, nn.Embedding)]
    tables = {get_weight_key(get_float_weights(module)["weight"]) for module in embeddings}
    targets: dict[WeightKey, _Target] = {}
    for path, module in model.named_modules():
        for name, parameter in get_float_weights(module).items() if module in recipes else ():
            key = f"{path}.{name}".removeprefix(".")
            if parameter.device.type != "cpu":
                raise ValueError(f"expected {key} to be on the CPU for calibration, got {parameter.device}")
            if get_weight_key(parameter) not in tables and parameter.numel():
                weight = orient_weight(module, parameter.detach())
                targets.setdefault(get_weight_key(weight), _Target(key, weight, recipes[module]))
    if not targets:
        raise ValueError(
            "calibration has no effect: no float linear or convolution weight is being converted"
        )
    return targets


@contextmanager
def _isolate_float_model(model: nn.Module, shared_weights: list[Tensor]) -> Iterator[None]:
    """Puts `model` in eval mode and float arithmetic, on temporary copies of its attributes and tensors.

    `copy_model` would not do, since it rejects some models that `inplace=True` accepts.
    """
    originals = [(module, type(module), vars(module)) for module in model.modules()]
    shared_ids = set(map(id, shared_weights))
    copies: dict[int, Tensor] = {}
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        copy = tensor.detach() if id(tensor) in shared_ids else tensor.detach().clone()
        copies[id(tensor)] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
    try:
        for module, _, _ in originals:
            # Not `eval()`, which some layers override to merge weights.
            module.__dict__ = copy_attributes(module) | {"training": False}
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: copies.get(id(value)) for name, value in tensors.items()})  # type: ignore[misc]
            if isinstance(module, Layer) and module.trainable:
                module.__class__ = module._float_type  # type: ignore[assignment]
        with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, module_type, attributes in originals:
            module.__class__ = module_type
            module.__dict__ = attributes


@torch.autocast("cpu", enabled=False)
def _round_target(target: _Target, hessians: dict[range, Hessian], trainable: bool) -> MXTensor | None:
    """None if no output could be calibrated. Otherwise, outputs without a Hessian are rounded to nearest."""
    _, weight, recipe = target
    result = quantize(weight, recipe.weights, 1, recipe.scale_rule)
    is_calibrated = False
    # Ranges overlap if the model uses both a weight and a slice of it.
    bounds = sorted({bound for outputs in hessians for bound in (outputs.start, outputs.stop)})
    for start, stop in itertools.pairwise(bounds):
        terms = [hessian for outputs, hessian in hessians.items() if start in outputs]
        if terms:
            is_calibrated |= round_outputs(
                weight, result, slice(start, stop), sum(terms[1:], terms[0]), trainable
            )
    return result if is_calibrated else None
