"""The exact text of messages and traced graphs. After a deliberate change, run with EXPECTTEST_ACCEPT=1."""

# ruff: noqa: E501

import pytest
import torch
from expecttest import assert_expected_inline
from torch.fx.experimental.proxy_tensor import make_fx

import torch_qops

from .support.bad_calls import TOSA_RULE_VIOLATIONS, make_bad_call, make_sizes_symbolic, make_zeros
from .support.calls import make_sample_call

CONV = "conv2d_block_scaled"

# With the strict rules, these are the conditions under which TOSA rejects a CONV2D_BLOCK_SCALED.
CONVOLUTION_ERRORS = [
    make_bad_call(CONV, input_scale=make_zeros(4, 5, 7, 3)),
    make_bad_call(CONV, input_scale=make_zeros(4, 6, 7, 2)),
    make_bad_call(CONV, weight_scale=make_zeros(6, 3, 3, 3)),
    make_bad_call(CONV, weight_scale=make_zeros(5, 3, 3, 2)),
    make_bad_call(CONV, input=make_zeros(5, 7, 64), input_scale=make_zeros(5, 7, 2)),
    make_bad_call(CONV, input=make_zeros(4, 5, 7, 72)),
    make_bad_call(CONV, weight=make_zeros(6, 3, 3, 96), weight_scale=make_zeros(6, 3, 3, 3)),
    make_bad_call(CONV, bias=torch.ones(5)),
    make_bad_call(CONV, pad=[1, 1, -1, 1]),
    make_bad_call(CONV, stride=[0, 1]),
    make_bad_call(CONV, dilation=[1, 0]),
    make_bad_call(CONV, dilation=[4, 1]),
    make_bad_call(CONV, block_size=16),
    *TOSA_RULE_VIOLATIONS,
]
OTHER_SHAPE_ERRORS = [
    make_bad_call("quantized_add_per_tensor_uint8", b=make_zeros(4, 6, 5, 8)),
    make_bad_call("quantize.tensor", scale=torch.ones(5)),
    make_bad_call("quantize.tensor", scale=torch.ones(6), zero_point=make_zeros(), axis=None),
    make_bad_call("requantize.out", out=make_zeros(4, 6, 5)),
    make_bad_call("cast_to_block_scaled", x=torch.ones(3, 40)),
    make_bad_call("cast_from_block_scaled", scale=make_zeros(4, 5, 7, 3)),
    make_bad_call("matmul_t_block_scaled", b=make_zeros(6, 96), b_scale=make_zeros(6, 3)),
    make_bad_call("matmul_t_block_scaled", bias=torch.ones(5)),
]


def collect_error_messages(calls, interface="operator"):
    lines = []
    for call in calls:
        with pytest.raises(RuntimeError) as error_info:
            call.run(interface)
        lines.append(str(error_info.value).splitlines()[0])
    return "\n".join(lines)


def make_strict_convolutions():
    return [case.make_call().replace(strict=True) for case in CONVOLUTION_ERRORS]


def format_traced_graph(function, *args):
    graph = make_fx(function, tracing_mode="symbolic")(*args).graph
    return "\n".join(node.format_node() for node in graph.nodes if node.op == "call_function")


def test_convolution_errors():
    assert_expected_inline(
        collect_error_messages(make_strict_convolutions()),
        """\
conv2d_block_scaled: expected input_scale to have 2 blocks (input has 64 channels), got 3
conv2d_block_scaled: expected input_scale to have leading sizes [4, 5, 7] (those of input), got [4, 6, 7]
conv2d_block_scaled: expected weight_scale to have 2 blocks (weight has 64 channels), got 3
conv2d_block_scaled: expected weight_scale to have leading sizes [6, 3, 3] (those of weight), got [5, 3, 3]
conv2d_block_scaled: expected input to have 4 dimensions, got 3
conv2d_block_scaled: expected input to have a multiple of 32 channels, got 72
conv2d_block_scaled: expected weight to have 64 channels (input has 64, groups is 1), got 96
conv2d_block_scaled: expected bias to have shape [6] (weight's filters) or [1], got [5]
conv2d_block_scaled: expected pad to be at least 0, got -1
conv2d_block_scaled: expected stride to be at least 1, got 0
conv2d_block_scaled: expected dilation to be at least 1, got 0
conv2d_block_scaled: expected input to have a padded height of at least 9 (weight's height with dilation), got 7
conv2d_block_scaled: expected block_size to be 32, got 16
conv2d_block_scaled: expected stride to divide 4 when strict (padded height 7 less a window of 3), got 3
conv2d_block_scaled: expected stride to divide 6 when strict (padded width 9 less a window of 3), got 4
conv2d_block_scaled: expected weight_format to be mxfp8_e4m3 (as format is) when strict, got mxfp8_e5m2
conv2d_block_scaled: expected format to be a float format when strict, got mxint8
conv2d_block_scaled: expected groups to be 1 when strict, got 2
conv2d_block_scaled: expected bias to be given when strict, got None""",
    )


def test_convolution_errors_with_symbolic_sizes():
    calls = make_strict_convolutions()
    assert collect_error_messages(map(make_sizes_symbolic, calls)) == collect_error_messages(calls)


def test_other_shape_errors():
    assert_expected_inline(
        collect_error_messages(case.make_call() for case in OTHER_SHAPE_ERRORS),
        """\
quantized_add_per_tensor_uint8: expected b to broadcast with a's sizes [4, 6, 5, 7], got [4, 6, 5, 8]
quantize: expected scale to have shape [6] (axis 1 of x), got [5]
quantize: expected scale to broadcast to x's shape [4, 6, 5, 7], got [6]
requantize: expected out to have the result's shape [4, 6, 5, 7], got [4, 6, 5]
cast_to_block_scaled: expected x to have a multiple of 32 channels, got 40
cast_from_block_scaled: expected scale to have 2 blocks (data has 64 channels), got 3
matmul_t_block_scaled: expected b to have 64 channels (as a has), got 96
matmul_t_block_scaled: expected bias to have shape [6] (b's rows) or [1], got [5]""",
    )


@pytest.mark.parametrize("interface", ["function", "reference"])
def test_a_shape_error_names_the_source_of_the_expected_size(interface):
    expected = "conv2d_block_scaled: expected input_scale to have 2 blocks (input has 64 channels), got 3"
    assert collect_error_messages([CONVOLUTION_ERRORS[0].make_call()], interface) == expected


def test_graph_of_affine_operators():
    def run_block(x, scale, zero_point):
        codes = torch_qops.quantize(x, scale, zero_point, torch.int8)
        total = torch_qops.quantized_add_per_tensor(
            codes, scale, zero_point, codes, scale, zero_point, scale, zero_point
        )
        return torch_qops.dequantize(total, scale, zero_point)

    assert_expected_inline(
        format_traced_graph(run_block, torch.ones(4, 6), torch.tensor(0.5), torch.tensor(3)),
        """\
%quantize : [num_users=1] = call_function[target=torch.ops.torch_qops.quantize.tensor](args = (%x_1, %scale_1, %zero_point_1, torch.int8), kwargs = {})
%quantized_add_per_tensor : [num_users=1] = call_function[target=torch.ops.torch_qops.quantized_add_per_tensor.tensor](args = (%quantize, %scale_1, %zero_point_1, %quantize, %scale_1, %zero_point_1, %scale_1, %zero_point_1), kwargs = {})
%dequantize : [num_users=1] = call_function[target=torch.ops.torch_qops.dequantize.tensor](args = (%quantized_add_per_tensor, %scale_1, %zero_point_1), kwargs = {})""",
    )


def test_graph_of_a_convolution():
    def run_layer(x, weight, weight_scale):
        operands = *torch_qops.cast_to_block_scaled(x, "mxfp4"), weight, weight_scale
        return torch_qops.conv2d_block_scaled(*operands, None, [1, 1, 1, 1], [2, 2], [1, 1], "mxfp4")

    assert_expected_inline(
        format_traced_graph(
            run_layer, torch.ones(4, 5, 7, 64), make_zeros(6, 3, 3, 32), make_zeros(6, 3, 3, 2)
        ),
        """\
%cast_to_block_scaled : [num_users=2] = call_function[target=torch.ops.torch_qops.cast_to_block_scaled.default](args = (%x_1, mxfp4), kwargs = {})
%getitem : [num_users=1] = call_function[target=operator.getitem](args = (%cast_to_block_scaled, 0), kwargs = {})
%getitem_1 : [num_users=1] = call_function[target=operator.getitem](args = (%cast_to_block_scaled, 1), kwargs = {})
%conv2d_block_scaled : [num_users=1] = call_function[target=torch.ops.torch_qops.conv2d_block_scaled.default](args = (%getitem, %getitem_1, %weight_1, %weight_scale_1, None, [1, 1, 1, 1], [2, 2], [1, 1], mxfp4), kwargs = {})""",
    )


def test_symbolic_shape_of_a_convolution():
    call = make_sizes_symbolic(make_sample_call(CONV))
    shapes = call.tensors["input"].shape, call.tensors["weight"].shape, call.run().shape
    assert_expected_inline(
        "\n".join(str(list(shape)) for shape in shapes),
        """\
[s26, s49, s36, s98]
[s53, s19, s19, s98]
[s26, (((-s19 + s49)//2)) + 2, (((-s19 + s36)//2)) + 2, s53]""",
    )
