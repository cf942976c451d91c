"""Exact tests for tensors that share memory, by marking the bytes that they occupy."""

import torch
from torch import Tensor


def has_internal_overlap(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_contiguous():
        return False
    return int(_compute_byte_mask(tensor).sum()) < tensor.nbytes


def has_partial_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors share memory without aliasing each other exactly."""
    if a.is_meta or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    if 0 in (a.numel(), b.numel()) or _get_memory_layout(a) == _get_memory_layout(b):
        return False
    return bool((_compute_byte_mask(a) & _compute_byte_mask(b)).any())


def _get_memory_layout(tensor: Tensor) -> tuple[int, int, list[tuple[int, int]]]:
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.data_ptr(), tensor.itemsize, axes


def _compute_byte_mask(tensor: Tensor) -> Tensor:
    byte_mask = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
    width = tensor.itemsize
    strides = [stride * width for stride in tensor.stride()]
    byte_mask.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width).fill_(True)
    return byte_mask
