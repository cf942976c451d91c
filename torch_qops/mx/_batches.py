"""The model inputs that `compare` and calibration take."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_qops._torch_private import tree_map_only

type Batch = Tensor | tuple[Any, ...] | Mapping[str, Any]
type Batches = Batch | Iterable[Batch]

_BATCH_TYPES = Tensor, tuple, Mapping


def list_batches(argument: str, inputs: Any) -> list[Batch]:
    """Validates one batch or an iterable of batches. Errors name `argument`."""
    is_single_batch = isinstance(inputs, _BATCH_TYPES) or not isinstance(inputs, Iterable)
    batches = [inputs] if is_single_batch else list(inputs)
    if not batches:
        raise ValueError(f"expected {argument} not to be empty")
    for batch in batches:
        if not isinstance(batch, _BATCH_TYPES):
            raise TypeError(
                f"expected {argument} to hold tensors, tuples or dicts, got {type(batch).__name__}"
            )
    return batches


def copy_arguments(batch: Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments. Tensors are cloned, since a model may modify them in place."""
    args = (batch,) if isinstance(batch, Tensor) else batch
    return tree_map_only(Tensor, torch.clone, ((), dict(args)) if isinstance(args, Mapping) else (args, {}))
