"""The header that records a layer's formats, and the checks that keep its state from being misread.

The header is an empty float tensor whose shape holds the formats. Every loader compares shapes, so each
rejects a checkpoint in another format. The header also gives a frozen layer a dtype and a device.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_qops.formats import FORMATS, SCALE_RULES, WEIGHT_FORMATS
from torch_qops.mx._recipe import Recipe
from torch_qops.mx._storage import get_suffixes

if TYPE_CHECKING:
    from torch_qops.mx._layers import Layer

NAME = "mx_header"
VERSION = 2

# A name is stored as its index plus 1, since torch.export fails on a second size of 0. Stored indices must
# not change, so a new weight format goes after nvfp4.
_CHOICES = tuple(WEIGHT_FORMATS), tuple(FORMATS), SCALE_RULES
RECIPES = {
    indices: Recipe(*(choices[index - 1] for choices, index in zip(_CHOICES, indices, strict=True)))
    for indices in product(*(range(1, len(choices) + 1) for choices in _CHOICES))
}
"""The recipe for sizes 2 to 4 of a header."""


def make_header(recipe: Recipe, channels: Iterable[int], prototype: Tensor) -> Tensor:
    indices = [choices.index(name) + 1 for choices, name in zip(_CHOICES, recipe, strict=True)]
    return prototype.new_empty(0, VERSION, *indices, *channels)


def store_header(header: Tensor, parameters: dict[str, Any], buffers: dict[str, Any]) -> None:
    """A buffer, unless the layer has no parameter: code often reads `next(model.parameters()).dtype`."""
    if any(parameter is not None for parameter in parameters.values()):
        buffers[NAME] = header
    else:
        buffers.pop(NAME, None)
        parameters[NAME] = nn.Parameter(header, requires_grad=False)


def parse_header(key: str, shape: Sequence[int]) -> tuple[Recipe, tuple[int, ...]]:
    """The recipe, and the channel count of each weight."""
    if len(shape) < 6 or tuple(shape[:2]) != (0, VERSION) or tuple(shape[2:5]) not in RECIPES:
        raise RuntimeError(f"expected {key} to be an MX header of version {VERSION}, got shape {list(shape)}")
    return RECIPES[tuple(shape[2:5])], tuple(shape[5:])


def is_v1(header: Tensor) -> bool:
    return header.dim() == 1


def upgrade_header(key: str, header: Tensor, prototype: Tensor) -> Tensor:
    """A version 1 header is ASCII, such as "v1 mxfp4 mxfp4 tosa 40". Others are returned as they are."""
    if not is_v1(header):
        return header
    text = bytes(header.to(torch.uint8).tolist()).decode(errors="replace")
    match text.split():
        case ["v1", *names, channels] if len(names) == 3 and channels.isdigit():
            if all(name in choices for name, choices in zip(names, _CHOICES, strict=True)):
                return make_header(Recipe(*names), [int(channels)], header.to(prototype.dtype))
    raise RuntimeError(f"expected {key} to be an MX header, got {text!r}")


def describe_mismatch(key: str, expected: Sequence[int], actual: Sequence[int]) -> str:
    def format_header(shape: Sequence[int]) -> str:
        recipe, channels = parse_header(key, shape)
        return " ".join((*recipe, *map(str, channels)))

    return (
        f"expected {key} (weight format, activation format, scale rule, inputs per group) to be "
        f"'{format_header(expected)}', got '{format_header(actual)}'; mx.load opens any format"
    )


def prepare_layer_state(layer: Layer, state: dict[str, Any], prefix: str) -> None:
    """Raises unless `state` has all or none of the layer's stored tensors, in the layer's format.

    Rewrites those entries into the form that `load_state_dict` copies correctly.
    """
    header_key, layer_header = prefix + NAME, layer._get_header()
    weight_keys = [prefix + name for name in layer._channels]
    if header_key in state:
        state[header_key] = upgrade_header(header_key, state[header_key], layer_header)
        if state[header_key].shape != layer_header.shape:
            raise RuntimeError(describe_mismatch(header_key, layer_header.shape, state[header_key].shape))
    if layer.trainable:
        if any(key + "_data" in state for key in weight_keys):
            raise RuntimeError(
                f"cannot load frozen {weight_keys[0]}_data into a trainable layer: use mx.load"
            )
        if weight_keys[0] in state:  # Float weights are valid in any format.
            state.setdefault(header_key, state[weight_keys[0]].new_empty(layer_header.shape))
        return

    for key in weight_keys:
        # torch_qops.hf saves an empty weight, so that a float model cannot load the checkpoint.
        if key in state and state.pop(key).numel():
            raise RuntimeError(
                f"cannot load the float {key} into a frozen MX layer: "
                "load it before converting, or open the checkpoint with mx.load"
            )
    format = WEIGHT_FORMATS[layer.recipe.weights]
    native_dtypes = format.native_dtype, format.scale_dtype, torch.float64
    entries = {
        key + suffix: dtype
        for key in weight_keys
        for suffix, dtype in zip(get_suffixes(format.name), native_dtypes, strict=False)
    }
    missing = [key for key in (*entries, header_key) if key not in state]
    if 0 < len(missing) <= len(entries):
        raise RuntimeError(f"the state dict has some of a layer's entries but no {missing[0]}")
    for key in () if missing else entries:
        dtype = state[key].dtype
        if dtype not in (torch.uint8, entries[key]):
            raise RuntimeError(f"expected {key} to hold {format.name} bytes, got dtype {dtype}")
        # Loading copies values, which for a native dtype are not the bytes.
        if dtype != torch.uint8:
            state[key] = state[key].view(torch.uint8)
