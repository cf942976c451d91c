"""The scale distributions that a product must handle. Each edits an input and a weight operand in place."""

import torch

from .blocks import make_random_bytes


def _make_random_mask(shape, probability):
    return torch.rand(shape) < probability


def _randomize_scales(operand, low, high):
    operand.scale.copy_(make_random_bytes(operand.scale.shape, low, high))


def _make_range_setter(input_range, weight_range):
    def set_scales(input, weight):
        _randomize_scales(input, *input_range)
        _randomize_scales(weight, *weight_range)

    return set_scales


def set_one_scale_per_row(input, weight):
    for operand in (input, weight):
        rows = operand.scale.flatten(1)
        rows.copy_(make_random_bytes([len(rows), 1], 110, 135))


def set_zero_blocks(input, weight):
    """As the cast writes them, with scale byte 0."""
    for operand in (input, weight):
        mask = _make_random_mask(operand.scale.shape, 0.3)
        operand.scale[mask] = 0
        operand.view_blocks()[mask] = 0


def set_zero_blocks_with_max_scale(input, weight):
    for operand in (input, weight):
        mask = _make_random_mask(operand.scale.shape, 0.3)
        operand.scale[mask] = 254
        operand.view_blocks()[mask] = 0


def set_pruned_channels(input, weight):
    """Whole filters and single blocks near 2^-74, as weight decay leaves them."""
    weight.scale[::3] = make_random_bytes(weight.scale[::3].shape, 50, 56)
    for operand in (input, weight):
        operand.scale[_make_random_mask(operand.scale.shape, 0.1)] = 53


def set_one_outlier(input, weight):
    for operand in (input, weight):
        operand.scale.view(-1)[torch.randint(operand.scale.numel(), [])] = 160


def set_reciprocal_scales(input, weight):
    """Scales of any size along the reduction, whose products are all near 1."""
    reduction_scales = make_random_bytes([weight.scale.shape[-1]], 0, 254)
    weight.scale.copy_(254 - reduction_scales)
    input.scale.copy_(reduction_scales.repeat(input.scale.shape[-1] // len(reduction_scales)))


SCALE_RANGES = {
    "equal": _make_range_setter((127, 127), (127, 127)),
    "narrow": _make_range_setter((124, 128), (118, 120)),
    "wide": _make_range_setter((100, 135), (105, 130)),
    "one_scale_per_row": set_one_scale_per_row,
    "zero_blocks": set_zero_blocks,
    "zero_blocks_with_max_scale": set_zero_blocks_with_max_scale,
    "pruned_channels": set_pruned_channels,
    "one_outlier": set_one_outlier,
    "near_underflow": _make_range_setter((55, 85), (55, 85)),
    "near_overflow": _make_range_setter((165, 168), (165, 168)),
    "huge_by_tiny": _make_range_setter((240, 254), (0, 14)),
    "tiny_by_huge": _make_range_setter((0, 14), (240, 254)),
    "reciprocal": set_reciprocal_scales,
}
