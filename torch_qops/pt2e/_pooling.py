"""Lowers max and average pooling to reductions over NHWC integers."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from ._builder import Builder, LoweringError, expand_to_axes, is_permuted_nhwc, require_example
from ._encoding import Encoding, Quantized
from ._graph import get_arguments, get_input

_aten = torch.ops.aten
_qops = torch.ops.torch_qops


def lower_max_pool(builder: Builder, node: fx.Node, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    """ATen's integer max pooling is not vectorized and also computes indices, so this uses `maximum`."""
    arguments = get_arguments(node)
    kernel, stride, padding = _get_window(node)
    dilation = expand_to_axes(arguments["dilation"])
    end_padding = padding
    if arguments["ceil_mode"]:
        # A partial window counts, unless it starts in the padding.
        axes = zip(kernel, stride, padding, dilation, strict=True)
        end_padding = [min(pad + step - 1, (size - 1) * spacing) for size, step, pad, spacing in axes]
    image = _pad_image(builder, builder.to_nhwc(x), padding, end_padding, torch.iinfo(dtype).min)
    return builder.to_nchw(_reduce_windows(builder, _aten.maximum.default, image, kernel, stride, dilation))


def lower_average_pool(builder: Builder, node: fx.Node, x: Quantized, encoding: Encoding) -> fx.Node:
    """Requantizes the int32 sum, whose scale is the input's divided by the number of terms."""
    if node.target is _aten.avg_pool2d.default:
        total, term_count, divisor = _sum_fixed_windows(builder, node, x)
    elif node.target is _aten.adaptive_avg_pool2d.default:
        total, term_count = _sum_adaptive_windows(builder, node, x.node)
        divisor = term_count
    else:
        arguments = get_arguments(node)
        if arguments["dtype"] not in (None, torch.float32) or not arguments["dim"]:
            raise LoweringError("it changes the dtype or has no explicit dimensions")
        total, term_count = _sum_dimensions(builder, node, x.node, arguments["dim"], arguments["keepdim"])
        divisor = term_count
    if not 0 < term_count << torch.iinfo(x.encoding.dtype).bits < 2**31:
        raise LoweringError("its sum is empty or could overflow int32")
    scale = x.encoding.scale / divisor
    zero_point = x.encoding.zero_point * term_count
    return builder.call_elementwise(
        _qops.requantize.default, total, scale, zero_point, *encoding.parameters, **encoding.bounds
    )


def _sum_fixed_windows(builder: Builder, node: fx.Node, x: Quantized) -> tuple[fx.Node, int, int]:
    arguments = get_arguments(node)
    kernel, stride, padding = _get_window(node)
    has_partial_windows = arguments["ceil_mode"] and any(
        (size + 2 * pad - window) % step
        for size, window, step, pad in zip(
            _get_static_sizes(node, [2, 3]), kernel, stride, padding, strict=True
        )
    )
    if has_partial_windows or (any(padding) and not arguments["count_include_pad"]):
        raise LoweringError("its divisor varies between windows")
    image = _pad_image(builder, builder.to_nhwc(x.node), padding, padding, x.encoding.zero_point)
    term_count = math.prod(kernel)
    return (
        _sum_windows(builder, image, kernel, stride),
        term_count,
        arguments["divisor_override"] or term_count,
    )


def _sum_adaptive_windows(builder: Builder, node: fx.Node, x: fx.Node) -> tuple[fx.Node, int]:
    output_sizes = expand_to_axes(get_arguments(node)["output_size"])
    if output_sizes == [1, 1]:
        return _sum_dimensions(builder, node, x, [-2, -1], keepdim=True)
    _require_batch(node)
    axes = list(zip(_get_static_sizes(node, [2, 3]), output_sizes, strict=True))
    if any(size % output_size for size, output_size in axes):
        raise LoweringError("its output size does not divide its input size")
    kernel = [size // output_size for size, output_size in axes]
    return _sum_windows(builder, builder.to_nhwc(x), kernel, kernel), math.prod(kernel)


def _sum_dimensions(
    builder: Builder, node: fx.Node, x: fx.Node, dimensions: list[int], keepdim: bool
) -> tuple[fx.Node, int]:
    term_count = math.prod(_get_static_sizes(node, dimensions))
    call_sum = partial(builder.call, _aten.sum.dim_IntList, dtype=torch.int32)
    if not is_permuted_nhwc(x) or sorted(dimension % 4 for dimension in dimensions) != [2, 3]:
        return call_sum(x, dimensions, keepdim), term_count
    total = call_sum(builder.to_nhwc(x), [1, 2], keepdim)
    return builder.to_nchw(total) if keepdim else total, term_count


def _sum_windows(builder: Builder, image: fx.Node, kernel: list[int], stride: list[int]) -> fx.Node:
    widened = builder.call(_aten.to.dtype, image, torch.int32)
    return builder.to_nchw(_reduce_windows(builder, _aten.add.Tensor, widened, kernel, stride, [1, 1]))


def _reduce_windows(
    builder: Builder,
    combine: Callable[..., Any],
    image: fx.Node,
    kernel: list[int],
    stride: list[int],
    dilation: list[int],
) -> fx.Node:
    """Combines one strided slice per tap, first along the height and then along the width."""
    for axis, size, step, spacing in zip((1, 2), kernel, stride, dilation, strict=True):
        # Ends are relative to the end of the axis, so that they hold for any image size.
        taps = [
            builder.call(
                _aten.slice.Tensor, image, axis, tap * spacing, (tap + 1 - size) * spacing or None, step
            )
            for tap in range(size)
        ]
        image = reduce(partial(builder.call, combine), taps)
    return image


def _pad_image(builder: Builder, image: fx.Node, start: list[int], end: list[int], value: int) -> fx.Node:
    pad = [0, 0, start[1], end[1], start[0], end[0]]
    return builder.call(_aten.constant_pad_nd.default, image, pad, value) if any(pad) else image


def _get_window(node: fx.Node) -> tuple[list[int], list[int], list[int]]:
    """The kernel size, stride and padding."""
    _require_batch(node)
    arguments = get_arguments(node)
    kernel = expand_to_axes(arguments["kernel_size"])
    return kernel, expand_to_axes(arguments["stride"] or kernel), expand_to_axes(arguments["padding"])


def _require_batch(node: fx.Node) -> None:
    if require_example(node).dim() != 4:
        raise LoweringError("its input has no batch dimension")


def _get_static_sizes(node: fx.Node, dimensions: list[int]) -> list[int]:
    shape = require_example(get_input(node)).shape
    sizes = [shape[dimension] for dimension in dimensions]
    if not all(isinstance(size, int) for size in sizes):
        raise LoweringError("it averages over a dynamic size")
    return sizes
