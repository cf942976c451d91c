"""What the integer and the block-scaled convolutions share: the checks of their geometry, and the sum."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._checks import ArgumentChecker


class Axis(NamedTuple):
    """The height or the width of a convolution."""

    input_size: int
    output_size: int
    kernel_size: int
    pad_before: int
    stride: int
    dilation: int

    def iterate_taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap, the outputs for which it is not on padding, and the inputs that they read."""
        for tap in range(self.kernel_size):
            offset = tap * self.dilation - self.pad_before  # Output i reads input i * stride + offset.
            first = max(0, -(offset // self.stride))
            last = min(self.output_size - 1, (self.input_size - 1 - offset) // self.stride)
            if first <= last:
                step = min(self.stride, self.input_size)
                inputs = slice(first * self.stride + offset, last * self.stride + offset + 1, step)
                yield tap, slice(first, last + 1), inputs


def check_groups(
    checker: ArgumentChecker, groups: int, input_channels: int, weight_channels: int, filters: int
) -> None:
    checker.check_integer("groups", groups, 1)
    input_name = checker.first_operand_name
    expectation = f"divide {input_name}'s {input_channels} channels"
    checker.expect(input_channels % groups == 0, "groups", expectation, groups)
    checker.expect(filters % groups == 0, "groups", f"divide weight's {filters} filters", groups)
    group_channels = input_channels // groups
    expectation = f"have {group_channels} channels ({input_name} has {input_channels}, groups is {groups})"
    checker.expect(weight_channels == group_channels, "weight", expectation, weight_channels)


def check_geometry(
    checker: ArgumentChecker,
    weight: Tensor,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    *,
    strict: bool = False,
) -> list[Axis]:
    """Returns the height and the width axis. The input is the checker's first operand."""
    pad = checker.check_integer_list("pad", pad, 4, low=0)
    stride = checker.check_integer_list("stride", stride, 2, low=1)
    dilation = checker.check_integer_list("dilation", dilation, 2, low=1)
    axes = []
    for i, name in enumerate(("height", "width")):
        input_size = checker.first_operand.shape[1 + i]
        kernel_size = weight.shape[1 + i]
        padded = pad[2 * i] + input_size + pad[2 * i + 1]
        window = (kernel_size - 1) * dilation[i] + 1
        expectation = f"have a padded {name} of at least {window} (weight's {name} with dilation)"
        checker.expect(padded >= window, checker.first_operand_name, expectation, padded)
        max_offset = padded - window
        expectation = f"divide {max_offset} when strict (padded {name} {padded} less a window of {window})"
        checker.expect(not strict or max_offset % stride[i] == 0, "stride", expectation, stride[i])
        output_size = max_offset // stride[i] + 1
        axes.append(Axis(input_size, output_size, kernel_size, pad[2 * i], stride[i], dilation[i]))
    shape = [len(checker.first_operand), *(axis.output_size for axis in axes), len(weight)]
    element_count = math.prod(max(size, 1) for size in shape)
    checker.expect(element_count < 2**60, "pad", "give a result of under 2^60 elements", shape)
    return axes


def convolve_values(x: Tensor, weight: Tensor, *, axes: Sequence[Axis], groups: int) -> Tensor:
    """Sums one tap at a time: a library convolution may use transforms that spread a NaN or are inexact."""
    height, width = axes
    filters, _, _, group_channels = weight.shape
    x = x.unflatten(3, (groups, group_channels))
    weight = weight.unflatten(0, (groups, filters // groups))
    accumulator = x.new_zeros(len(x), height.output_size, width.output_size, groups, filters // groups)
    for tap_y, out_y, in_y in height.iterate_taps():
        for tap_x, out_x, in_x in width.iterate_taps():
            operands = x[:, in_y, in_x], weight[:, :, tap_y, tap_x]
            accumulator[:, out_y, out_x] += torch.einsum("nyxgc,goc->nyxgo", *operands)
    return accumulator.flatten(3)
