"""Functions that change a tensor's strides but not its values. The tensor has two or more dimensions."""

import torch


def to_channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def to_channels_first(x):
    """An NCHW tensor that has been permuted to NHWC."""
    return x.movedim(-1, 1).contiguous().movedim(1, -1)


def reverse_stride_order(x):
    order = list(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def make_slice(x, dim):
    """The middle of a larger tensor, at an odd offset."""
    shape = list(x.shape)
    shape[dim] += 3
    return x.new_zeros(shape).narrow(dim, 1, x.shape[dim]).copy_(x)


def make_channels_last_slice(x):
    return make_slice(x.movedim(1, -1), -1).movedim(-1, 1)


def make_stride_2_view(x):
    return torch.stack([x, x.flip(-1)], dim=-1)[..., 0]


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "channels_last": to_channels_last,
    "channels_first": to_channels_first,
    "reversed_axes": reverse_stride_order,
    "channel_slice": lambda x: make_slice(x, 1),
    "channels_last_slice": make_channels_last_slice,
    "row_slice": lambda x: make_slice(x, -1),
    "stride_2": make_stride_2_view,
}
