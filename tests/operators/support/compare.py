"""Bit-for-bit comparisons."""

import torch

import torch_qops
from torch_qops import reference

INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def view_bits(tensor):
    """Distinguishes -0.0 from 0.0, and maps all NaNs to one value."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.detach().view(INTEGER_OF_WIDTH[tensor.itemsize]).masked_fill(tensor.isnan(), -1)


def assert_same_bits(actual, expected, context=""):
    """Compares two tensors, or two sequences of them."""
    for actual_item, expected_item in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert (actual_item.dtype, actual_item.shape) == (expected_item.dtype, expected_item.shape), (
            f"got {actual_item.dtype} {actual_item.shape}, "
            f"expected {expected_item.dtype} {expected_item.shape} {context}"
        )
        if not torch.equal(view_bits(actual_item), view_bits(expected_item)):
            mismatches = (view_bits(actual_item) != view_bits(expected_item)).nonzero()
            first = tuple(mismatches[0].tolist())
            raise AssertionError(
                f"{len(mismatches)} of {actual_item.numel()} elements differ; "
                f"at {first} got {actual_item[first].item()}, "
                f"expected {expected_item[first].item()} {context}"
            )


def get_effective_strides(tensor):
    """The strides that take part in addressing an element."""
    if tensor.numel() == 0:
        return []
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def describe_value(value):
    """Shows arguments in a failure message, without the contents of tensors."""
    if isinstance(value, torch.Tensor):
        strides = value.stride() if value.layout == torch.strided else value.layout
        return f"<{value.device} {value.dtype} {list(value.shape)} {strides}>"
    if isinstance(value, dict):
        return ", ".join(f"{name}={describe_value(item)}" for name, item in value.items())
    return ", ".join(map(describe_value, value)) if isinstance(value, tuple) else repr(value)


def assert_matches_reference(name, *args, **kwargs):
    """The public function gives its reference's bits, in its reference's layout."""
    actual = getattr(torch_qops, name)(*args, **kwargs)
    expected = getattr(reference, name)(*args, **kwargs)
    context = f"in {name}({describe_value(args)}, {describe_value(kwargs)})"
    assert_same_bits(actual, expected, context)
    for actual_item, expected_item in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert get_effective_strides(actual_item) == get_effective_strides(expected_item), (
            f"strides {actual_item.stride()}, expected {expected_item.stride()} {context}"
        )
