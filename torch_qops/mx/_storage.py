"""The tensors in which a frozen layer stores a weight."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from torch_qops.formats import BLOCK_SIZE, WEIGHT_FORMATS
from torch_qops.mx._recipe import Recipe
from torch_qops.mx._tensor import MXTensor, quantize

SUFFIXES = "_data", "_scale", "_tensor_scale"
"""The buffer of each field of `StoredWeight` has the weight's name plus its suffix."""


class StoredWeight(NamedTuple):
    """`data` and `scale` are uint8 [outputs, *kernel, channels], padded to a multiple of 32 channels."""

    data: Tensor
    scale: Tensor
    tensor_scale: Tensor | None = None
    """For nvfp4: the bytes of a float64, since float32 would round 1 / compressed-tensors' divisor."""

    def to_buffers(self, name: str) -> dict[str, Tensor]:
        entries = zip(SUFFIXES, self, strict=True)
        return {name + suffix: tensor for suffix, tensor in entries if tensor is not None}


def get_suffixes(format: str) -> tuple[str, ...]:
    return SUFFIXES if WEIGHT_FORMATS[format].has_tensor_scale else SUFFIXES[:2]


def encode_weight(weight: Tensor, recipe: Recipe, tensor_scale: Tensor | None = None) -> StoredWeight:
    """Rounds a float [outputs, channels, *kernel] to nearest."""
    quantized = quantize(weight.detach(), recipe.weights, 1, recipe.scale_rule, tensor_scale=tensor_scale)
    return make_stored_weight(quantized, recipe.weights)


def make_stored_weight(weight: MXTensor, format: str) -> StoredWeight:
    """`format` is that of `weight`, whose attributes are not known under torch.fx."""
    layout = WEIGHT_FORMATS[format]
    data = weight.data
    scale = weight.scale
    if not layout.has_tensor_scale:
        return StoredWeight(data, scale)
    # Products need whole blocks of the activations, which are longer than nvfp4's.
    padding_blocks = -scale.shape[-1] % (BLOCK_SIZE // layout.block_size)
    if isinstance(padding_blocks, Proxy) or padding_blocks:
        data = F.pad(data, (0, padding_blocks * layout.bytes_per_block))
        scale = F.pad(scale, (0, padding_blocks))
    tensor_scale = (
        None if weight.tensor_scale is None else weight.tensor_scale.reshape(1).double().view(torch.uint8)
    )
    return StoredWeight(data, scale, tensor_scale)
