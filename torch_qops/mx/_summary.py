"""What `convert` did to each layer."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from torch_qops._table import format_table
from torch_qops.mx._convert import SKIP_REASON, has_weight_matrix
from torch_qops.mx._layers import Layer


@dataclass(frozen=True)
class LayerSummary:
    name: str
    type: str
    weights: str
    """An MX format, or the dtype of a layer in float."""
    activations: str
    nbytes: int
    """A tied weight counts for its first layer only."""
    note: str
    """Why the layer is in float, if it is."""


@dataclass(frozen=True, repr=False)
class Summary:
    layers: list[LayerSummary]
    nbytes: int
    """The size of all parameters and buffers, those of unlisted layers included."""
    converted_share: float
    """The fraction of the elements of all weight matrices that are in MX layers."""

    def __str__(self) -> str:
        """Layers share a row if they differ only in size and in the indices in their names."""
        groups = defaultdict(list)
        for layer in self.layers:
            pattern = re.sub(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.)", "*", layer.name)
            groups[pattern, layer.type, layer.weights, layer.activations, layer.note].append(layer)
        rows: list[tuple[str, ...]] = [("layer", "count", "type", "weights", "activations", "bytes", "note")]
        for (pattern, *formats, note), layers in groups.items():
            name = pattern if len(layers) > 1 else layers[0].name
            rows.append(
                (name, str(len(layers)), *formats, f"{sum(layer.nbytes for layer in layers):,}", note)
            )
        heading = (
            f"{self.converted_share:.1%} of the weights are converted; the model takes {self.nbytes:,} bytes"
        )
        return f"{heading}\n\n{format_table(rows, '<><<<><')}"

    def __repr__(self) -> str:
        """Short, so that an interactive session does not show the table twice."""
        return f"Summary({len(self.layers)} layers, {self.nbytes:,} bytes)"


def summary(model: nn.Module, *, verbose: bool = True) -> Summary:
    """The converted fraction, and each layer's formats, bytes and reason for float. Prints if `verbose`."""
    layers = []
    counted_ids: set[int] = set()
    element_counts = {True: 0, False: 0}
    for name, module in model.named_modules():
        if not has_weight_matrix(module):
            continue
        tensors = [
            tensor
            for tensor in _get_tensors(module, hasattr(module, "parametrizations"))
            if id(tensor) not in counted_ids
        ]
        counted_ids.update(map(id, tensors))
        layers.append(_describe_layer(name or "(model)", module, sum(tensor.nbytes for tensor in tensors)))
        if isinstance(module, Layer):
            if any(tensor.dim() >= 2 and tensor.numel() for tensor in tensors):
                element_counts[True] += sum(getattr(module, name).numel() for name in module._channels)
        else:
            element_counts[False] += sum(
                t.numel() for t in tensors if t.dim() >= 2 and isinstance(t, nn.Parameter)
            )
    nbytes = sum(tensor.nbytes for tensor in _get_tensors(model, recurse=True))
    result = Summary(layers, nbytes, element_counts[True] / max(sum(element_counts.values()), 1))
    if verbose:
        print(result)
    return result


def _describe_layer(name: str, layer: nn.Module, nbytes: int) -> LayerSummary:
    type_name = type(layer).__name__
    if isinstance(layer, Layer):
        note = "trainable: keeps float weights" if layer.trainable else ""
        activations = "" if isinstance(layer, nn.Embedding) else layer.recipe.activations
        return LayerSummary(name, type_name, layer.recipe.weights, activations, nbytes, note)
    dtype = next((str(parameter.dtype).removeprefix("torch.") for parameter in layer.parameters()), "")
    return LayerSummary(name, type_name, dtype, dtype, nbytes, vars(layer).get(SKIP_REASON, "not converted"))


def _get_tensors(module: nn.Module, recurse: bool) -> Iterable[Tensor]:
    return itertools.chain(module.parameters(recurse), module.buffers(recurse))
