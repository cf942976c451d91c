"""Helpers for the tests of `int8` and `pt2e`."""

import io
from collections import Counter

import torch


def count_operators(module):
    """Keyed by name, such as "quantize". Only `quantized_decomposed` operators keep their namespace."""
    targets = (node.target for node in module.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    names = (str(target.overloadpacket) for target in targets)
    return Counter(name.removeprefix("aten.").removeprefix("torch_qops.") for name in names)


def save_and_load(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)
