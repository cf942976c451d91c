"""Converts a float model to static int8 in one call. Needs torchao: `pip install torch_qops[int8]`."""

import copy
from collections.abc import Callable, Iterable
from importlib.util import find_spec

import torch
from torch import fx, nn
from tqdm.auto import tqdm

from ._copying import check_eager_module, copy_model
from .mx._batches import Batch, Batches, copy_arguments, list_batches
from .pt2e._batch_norm import fold_batch_norms, restore_batch_norms
from .pt2e._casts import propagate_examples
from .pt2e._export import export_model, list_tensors, select_example_call
from .pt2e._graph import get_module_path
from .pt2e._lower import lower_in_place
from .pt2e._normalize import normalize_graph
from .pt2e._outputs import LayoutSelector as LayoutSelector
from .pt2e._outputs import OutputBuilder as OutputBuilder
from .pt2e._outputs import insert_layout_selectors, insert_output_builder
from .pt2e._probing import get_mutable_state, run_probe
from .pt2e._report import get_float_operations, set_float_operations

__all__ = ["convert"]


@torch.no_grad()
def convert(
    model: nn.Module, calibration: Batches, *, exclude: Iterable[str] = (), progress: bool = True
) -> fx.GraphModule:
    """Returns a copy of the float32 `model`, in eval mode, whose convolutions and linear layers run in int8.

    The result takes the arguments that the calibration batches have. The first dimension of every input may
    vary, as may all dimensions of integer inputs and those that differ between calibration batches.
    `pt2e.get_float_operations` lists what stays in float.

    Args:
        calibration: A batch or a list of batches. A batch is a tensor, a tuple of arguments or a dict of
            keywords.
        exclude: Names from `model.named_modules()`. These modules and their children stay in float.
        progress: Show a progress bar.
    """
    if find_spec("torchao") is None:
        raise ImportError("int8.convert needs torchao. Install it with: pip install 'torchao>=0.18'")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from .pt2e._quantizer import Int8Quantizer

    check_eager_module(model)
    _check_parameters(model)
    is_excluded = _make_exclusion_test(model, exclude)
    batches = list_batches("calibration", calibration)
    _check_batches(batches)
    model = copy_model(model, ()).eval()
    _check_dtypes(model, batches)

    step_count = len(batches) + 2
    with tqdm(total=step_count, desc="int8.convert", unit="step", disable=not progress, leave=False) as bar:
        bar.set_postfix_str("exporting")
        call = select_example_call(model, batches)
        exported = export_model(model, call, batches)
        normalize_graph(exported.graph)
        fold_batch_norms(exported)
        initial_state = copy.deepcopy(get_mutable_state(exported))
        observed = prepare_pt2e(exported, Int8Quantizer(is_excluded))
        bar.update()
        bar.set_postfix_str("calibrating")
        for args, kwargs in map(copy_arguments, batches):
            observed(*args, **kwargs)
            bar.update()
        bar.set_postfix_str("lowering")
        quantized = convert_pt2e(observed)
        restore_batch_norms(quantized.graph)
        propagate_examples(quantized.graph)
        insert_layout_selectors(quantized, model, call, initial_state)
        lower_in_place(quantized)
        bar.update()
    # A new module has none of the hooks and the `train` and `eval` overrides that export and torchao add.
    result = fx.GraphModule(quantized, quantized.graph)
    result.load_state_dict(initial_state, strict=False)
    insert_output_builder(result)
    set_float_operations(result, get_float_operations(quantized))
    return result.eval().requires_grad_(False)


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float32 or not parameter.is_cpu:
            raise ValueError(
                f"expected model.{name} to be float32 on the CPU, got {parameter.dtype} on {parameter.device}"
            )


def _check_batches(batches: list[Batch]) -> None:
    expected_ranks = [tensor.dim() for tensor in list_tensors(batches[0])]
    for index, batch in enumerate(batches):
        prefix = f"expected calibration batch {index} to hold tensors"
        tensors = list_tensors(batch)
        if devices := [tensor.device for tensor in tensors if not tensor.is_cpu]:
            raise ValueError(f"{prefix} on the CPU, got one on {devices[0]}")
        if not tensors or not all(tensor.isfinite().all() for tensor in tensors):
            raise ValueError(f"{prefix} with only finite values")
        if (ranks := [tensor.dim() for tensor in tensors]) != expected_ranks:
            raise ValueError(f"{prefix} of ranks {expected_ranks} (as batch 0 does), got {ranks}")


def _check_dtypes(model: nn.Module, batches: list[Batch]) -> None:
    """A float dtype other than float32 is valid if the model converts it."""
    valid_dtypes = {torch.float32}
    for index, batch in enumerate(batches):
        dtypes = {tensor.dtype for tensor in list_tensors(batch) if tensor.is_floating_point()} - valid_dtypes
        if dtypes:
            try:
                run_probe(model, copy_arguments(batch), {})
            except RuntimeError as error:
                raise ValueError(
                    f"expected calibration batch {index} to hold float32 tensors, got {min(map(str, dtypes))}"
                ) from error
            valid_dtypes |= dtypes


def _make_exclusion_test(model: nn.Module, exclude: Iterable[str]) -> Callable[[fx.Node], bool]:
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for name in [exclude] if isinstance(exclude, str) else exclude:
        if name not in modules:
            raise ValueError(f"expected exclude to hold names from model.named_modules(), got {name!r}")
        excluded.update(modules[name].modules())
    return lambda node: modules.get(get_module_path(node)) in excluded
