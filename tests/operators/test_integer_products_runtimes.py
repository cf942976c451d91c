"""The integer products against ONNX's node tests, ONNX Runtime and LiteRT."""

import functools
import importlib

import pytest
import torch

import torch_qops

from .support.onnx_runtime import run_onnx_runtime

ONE = torch.ones(1)
X_SCALE = 0.0213
OUT_SCALE = 0.377
# Input channels, output channels, kernel size, stride, dilation, groups.
CONVOLUTIONS = [
    (32, 48, 3, 1, 1, 1),
    (3, 16, 7, 2, 1, 1),
    (40, 24, 1, 1, 1, 1),
    (17, 9, 3, 1, 2, 1),
    (24, 12, 3, 2, 1, 3),
    (48, 48, 3, 1, 1, 48),
    (8, 16, 5, 2, 1, 8),
]


def to_nhwc(tensor):
    return tensor.permute(0, 2, 3, 1)


def make_operands(x_shape, weight_shape, x_dtype, weight_dtype, weight_limit=127):
    """`x`, `weight`, per-channel scales and an int32 bias."""
    x = torch.randint(256, x_shape).to(x_dtype)
    weight = torch.randint(-weight_limit, weight_limit + 1, weight_shape) + 128 * (
        weight_dtype == torch.uint8
    )
    scales = (torch.rand(weight_shape[0]) + 0.5) * 0.1 / weight[0].numel() ** 0.5
    return x, weight.to(weight_dtype), scales, torch.randint(-5000, 5000, weight_shape[:1], dtype=torch.int32)


@functools.cache
def collect_node_tests():
    """Importing a module of ONNX's test suite registers its cases."""
    registry = pytest.importorskip("onnx.backend.test.case.node")
    for name in ("qlinearconv", "qlinearmatmul", "convinteger", "matmulinteger"):
        importlib.import_module(f"{registry.__name__}.{name}")
    return registry._NodeTestCases


def run_onnx_node(node, inputs):
    if node.op_type.startswith("QLinear"):
        x, x_scale, x_zero_point, weight, weight_scale, weight_zero_point, out_scale, out_zero_point = inputs
        output = out_scale, out_zero_point, out_zero_point.dtype
    else:
        x, weight, x_zero_point, weight_zero_point = [*inputs, None][:4]
        x_scale = weight_scale = ONE
        output = 1.0, 0, torch.int32
    if "Conv" in node.op_type:
        pads = {attribute.name: attribute.ints for attribute in node.attribute}.get("pads", [0] * 4)
        pad = [pads[index] for index in (0, 2, 1, 3)]
        return torch_qops.quantized_conv2d(
            to_nhwc(x), x_scale, x_zero_point, to_nhwc(weight), weight_scale, None, pad, [1, 1], [1, 1],
            *output, weight_zero_point=weight_zero_point,
        ).permute(0, 3, 1, 2)  # fmt: skip

    def multiply(a, b):
        return torch_qops.quantized_linear(
            a, x_scale, x_zero_point, b.mT, weight_scale, None, *output, weight_zero_point=weight_zero_point
        )

    if weight.dim() == 2:
        return multiply(x, weight)
    return torch.stack(list(map(multiply, x, weight, strict=True)))


@pytest.mark.parametrize("op_type", ["QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger"])
def test_onnx_node_tests(op_type, isa):
    cases = [case for case in collect_node_tests() if case.model.graph.node[0].op_type == op_type]
    assert cases
    for case in cases:
        for inputs, (expected,) in case.data_sets:
            actual = run_onnx_node(case.model.graph.node[0], [torch.tensor(value) for value in inputs])
            assert torch.equal(actual, torch.tensor(expected)), case.name


def make_onnx_constants(weight, weight_scale, weight_zero_point):
    x_parameters = torch.tensor(X_SCALE), torch.tensor(119, dtype=torch.uint8)
    out_parameters = torch.tensor(OUT_SCALE), torch.tensor(131, dtype=torch.uint8)
    return [*x_parameters, weight, weight_scale, weight_zero_point, *out_parameters]


# On AVX2, ONNX Runtime saturates uint8 by int8 products in int16 unless the weights have 7 bits.
ONNX_WEIGHTS = pytest.mark.parametrize(
    ("weight_dtype", "weight_limit", "weight_zero_point"), [(torch.int8, 63, 0), (torch.uint8, 127, 125)]
)


@ONNX_WEIGHTS
@pytest.mark.parametrize("layer", CONVOLUTIONS, ids=str)
def test_onnx_runtime_convolution(layer, weight_dtype, weight_limit, weight_zero_point, isa):
    channels, filters, size, stride, dilation, groups = layer
    shapes = (2, channels, 15, 14), (filters, channels // groups, size, size)
    x, weight, scales, bias = make_operands(*shapes, torch.uint8, weight_dtype, weight_limit)
    zero_point = torch.tensor(weight_zero_point, dtype=weight_dtype)
    expected = run_onnx_runtime(
        "QLinearConv", x, [*make_onnx_constants(weight, scales, zero_point), bias],
        pads=[1, 2, 0, 1], strides=[stride] * 2, dilations=[dilation] * 2, group=groups,
    )  # fmt: skip
    actual = torch_qops.quantized_conv2d(
        to_nhwc(x), X_SCALE, 119, to_nhwc(weight), scales, bias, [1, 0, 2, 1], [stride] * 2, [dilation] * 2,
        OUT_SCALE, 131, torch.uint8, weight_zero_point=zero_point, groups=groups,
    )  # fmt: skip
    assert torch.equal(actual, to_nhwc(expected))


@ONNX_WEIGHTS
def test_onnx_runtime_matmul(weight_dtype, weight_limit, weight_zero_point, isa):
    x, weight, scales, _ = make_operands((197, 200), (150, 200), torch.uint8, weight_dtype, weight_limit)
    zero_points = torch.full((150,), weight_zero_point, dtype=weight_dtype)
    expected = run_onnx_runtime("QLinearMatMul", x, make_onnx_constants(weight.T, scales, zero_points))
    actual = torch_qops.quantized_linear(
        x, X_SCALE, 119, weight, scales, None, OUT_SCALE, 131, torch.uint8, weight_zero_point=zero_points
    )
    assert torch.equal(actual, expected)


def test_onnx_runtime_integer_products(isa):
    x, weight, _, _ = make_operands((2, 17, 9, 8), (12, 17, 3, 3), torch.uint8, torch.uint8)
    zero_points = torch.tensor([119, 125], dtype=torch.uint8)
    output = 1.0, 0, torch.int32
    actual = torch_qops.quantized_conv2d(
        to_nhwc(x), 1.0, 119, to_nhwc(weight), ONE, None, [1] * 4, [1, 1], [1, 1], *output,
        weight_zero_point=zero_points[1],
    )  # fmt: skip
    expected = run_onnx_runtime("ConvInteger", x, [weight, *zero_points], pads=[1] * 4)
    assert torch.equal(actual, to_nhwc(expected))

    x, weight, _, _ = make_operands((19, 200), (50, 200), torch.uint8, torch.uint8)
    actual = torch_qops.quantized_linear(
        x, 1.0, 119, weight, ONE, None, *output, weight_zero_point=zero_points[1]
    )
    assert torch.equal(actual, run_onnx_runtime("MatMulInteger", x, [weight.T, *zero_points]))


def run_litert(operator, options, x, weight, scales, bias, kernels, channel_axis=0):
    pytest.importorskip("ai_edge_litert")
    from .support.litert import Model, Operand

    inputs = [Operand(x, X_SCALE, -9)]
    constants = [Operand(weight, scales, axis=channel_axis), Operand(bias, scales * X_SCALE)]
    return Model(operator, inputs, OUT_SCALE, 3, torch.int8, constants=constants, options=options).run(
        kernels
    )


def assert_matches_litert(actual, expected, kernels):
    """No setting reproduces the optimized kernels, which are within 1 of the reference kernels."""
    torch.testing.assert_close(actual.int(), expected.int(), rtol=0, atol=int(kernels == "optimized"))


LITERT_KERNELS = pytest.mark.parametrize("kernels", ["xnnpack", "reference", "optimized"])


@LITERT_KERNELS
@pytest.mark.parametrize("layer", CONVOLUTIONS, ids=str)
def test_litert_convolution(layer, kernels, isa):
    channels, filters, size, stride, dilation, groups = layer
    shapes = (2, 19, 18, channels), (filters, size, size, channels // groups)
    x, weight, scales, bias = make_operands(*shapes, torch.int8, torch.int8)
    valid_padding = 1
    fields = {"padding": valid_padding, "strideH": stride, "strideW": stride}
    fields |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
    if groups == channels:
        options = "DepthwiseConv2DOptions", fields | {"depthMultiplier": filters // channels}
        operands = x, weight.permute(3, 1, 2, 0), scales, bias
        expected = run_litert("DEPTHWISE_CONV_2D", options, *operands, kernels, channel_axis=3)
    else:
        expected = run_litert("CONV_2D", ("Conv2DOptions", fields), x, weight, scales, bias, kernels)
    actual = torch_qops.quantized_conv2d(
        x, X_SCALE, -9, weight, scales, bias, [0] * 4, [stride] * 2, [dilation] * 2, OUT_SCALE, 3, torch.int8,
        groups=groups, rounding="half_even" if kernels == "xnnpack" else "double",
    )  # fmt: skip
    assert_matches_litert(actual, expected, kernels)


@LITERT_KERNELS
def test_litert_fully_connected(kernels, isa):
    x, weight, scales, bias = make_operands((197, 200), (150, 200), torch.int8, torch.int8)
    options = "FullyConnectedOptions", {}
    expected = run_litert("FULLY_CONNECTED", options, x, weight, scales, bias, kernels)
    flow = {} if kernels == "xnnpack" else {"compute": "int64", "rounding": "half_away"}
    actual = torch_qops.quantized_linear(
        x, X_SCALE, -9, weight, scales, bias, OUT_SCALE, 3, torch.int8, **flow
    )
    assert_matches_litert(actual, expected, kernels)
