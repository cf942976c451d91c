"""NVFP4 in the layer operators, and every operator's checks of its NVFP4 arguments."""

import functools
import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_qops
from torch_qops import reference

from .support.bad_calls import make_zeros
from .support.blocks import (
    CAST_DTYPES,
)
from .support.calls import INTERFACES, Call, make_sample_call
from .support.compare import assert_matches_reference, assert_same_bits
from .support.layouts import LAYOUTS

TO = "cast_to_block_scaled"
FROM = "cast_from_block_scaled"
CONV = "conv2d_block_scaled"
MATMUL = "matmul_t_block_scaled"

each_dtype = pytest.mark.parametrize("dtype", CAST_DTYPES, ids=str)


def make_layer_call(name, input_shape, weight_shape, dtype=torch.float32, **geometry):
    weight = torch.randn(weight_shape, dtype=dtype)
    tensor_scale = torch_qops.compute_tensor_scale(weight)
    padded = F.pad(weight.movedim(1, -1), (0, -weight_shape[1] % 32))
    data, scale = reference.cast_to_block_scaled(padded, "nvfp4", tensor_scale=tensor_scale)
    arguments = dict(
        input=torch.randn(input_shape, dtype=dtype),
        weight_data=data,
        weight_scale=scale,
        bias=torch.randn(len(weight), dtype=dtype),
        float_weight=weight,
        channels=weight_shape[1],
        weights="nvfp4",
        activations="mxint8",
        scale_rule="tosa",
    )
    return Call(name, arguments | geometry | {"weight_tensor_scale": tensor_scale})


CONV1D = dict(pad=[2, 2], stride=[2], dilation=[1], groups=2, channels_last=False)
CONV2D = dict(pad=[1, 1, 2, 2], stride=[1, 1], dilation=[1, 2], groups=1, channels_last=False)
LAYERS = {
    "vector": functools.partial(make_layer_call, "mx_linear", (40,), (5, 40)),
    "batch": functools.partial(make_layer_call, "mx_linear", (2, 7, 80), (35, 80)),
    "conv1d": functools.partial(make_layer_call, "mx_conv", (2, 32, 9), (6, 16, 3), **CONV1D),
    "conv2d": functools.partial(make_layer_call, "mx_conv", (2, 40, 9, 8), (20, 40, 3, 2), **CONV2D),
}
each_layer = pytest.mark.parametrize("make_call", LAYERS.values(), ids=LAYERS)


def run_float_layer(call, input, weight, bias):
    if call.name == "mx_linear":
        return F.linear(input, weight, bias)
    pad, stride, dilation, groups = (call.arguments[name] for name in ("pad", "stride", "dilation", "groups"))
    return (F.conv1d if len(stride) == 1 else F.conv2d)(
        input, weight, bias, stride, pad[::2], dilation, groups
    )


@each_dtype
@each_layer
def test_layers_match_the_reference(isa, make_call, dtype):
    call = make_call(dtype=dtype)
    x = call.tensors["input"]
    inputs = [x, LAYOUTS["channels_last"](x)] if x.dim() > 1 else [x]
    for input, activations in itertools.product(inputs, ("mxint8", "mxfp8_e4m3")):
        call = call.replace(input=input, activations=activations)
        tolerance = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(
            call.run(), call.run("reference"), rtol=tolerance, atol=1e-4, check_stride=True
        )


@each_layer
def test_layer_gradients_are_those_of_the_rounded_float_layer(make_call):
    call = make_call()
    input, weight, bias, tensor_scale = (
        call.tensors[name].requires_grad_()
        for name in ("input", "float_weight", "bias", "weight_tensor_scale")
    )
    result = call.run()
    grad_output = torch.randn_like(result)
    result.backward(grad_output)
    assert tensor_scale.grad is None

    axis = -1 if call.name == "mx_linear" else 1
    grouped = input.detach().movedim(axis, -1).unflatten(-1, (-1, call.arguments["channels"]))
    rounded_input = reference.mx_fake_quantize(grouped, "mxint8", -1, "tosa").flatten(-2).movedim(-1, axis)
    rounded_weight = reference.mx_fake_quantize(weight.detach(), "nvfp4", 1, "tosa", tensor_scale)
    leaves = [tensor.detach().requires_grad_() for tensor in (rounded_input, rounded_weight, bias)]
    expected = run_float_layer(call, *leaves)
    expected.backward(grad_output)
    torch.testing.assert_close(
        [result, input.grad, weight.grad, bias.grad],
        [expected, *(leaf.grad for leaf in leaves)],
        rtol=1e-5,
        atol=1e-4,
    )


@each_layer
def test_modifying_the_tensor_scale_before_backward_raises(make_call):
    call = make_call()
    call.tensors["input"].requires_grad_()
    result = call.run()
    call.tensors["weight_tensor_scale"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@each_layer
def test_layer_flops_are_those_of_the_float_layer(make_call):
    call = make_call()
    with FlopCounterMode(display=False) as actual:
        call.run()
    with FlopCounterMode(display=False) as expected:
        run_float_layer(call, call.tensors["input"], call.tensors["float_weight"], None)
    assert actual.get_total_flops() == expected.get_total_flops() > 0


def make_fake_quantize_call(shape=(2, 40, 3), axis=1):
    arguments = dict(x=torch.randn(shape), format="nvfp4", axis=axis, scale_rule="tosa")
    return Call("mx_fake_quantize", arguments | {"tensor_scale": torch.tensor(0.0123)})


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((3, 48), -1), ((2, 40, 3), 1), ((0, 5), 1)])
def test_fake_quantize_matches_the_reference_and_passes_gradients_through(isa, shape, axis):
    call = make_fake_quantize_call(shape, axis)
    x, *arguments = call.positional.values()
    for input in (x, x.bfloat16().permute([*reversed(range(x.dim()))])):
        assert_matches_reference(call.name, input, *arguments)
    grad_output = torch.randn(shape)
    x.requires_grad_()
    call.run().backward(grad_output)
    assert_same_bits(x.grad, grad_output)


LAYER_OPERATOR_CALLS = {
    "mx_linear": LAYERS["batch"],
    "mx_conv": LAYERS["conv2d"],
    "mx_fake_quantize": make_fake_quantize_call,
}
TENSOR_SCALE_NAMES = {
    TO: "tensor_scale",
    FROM: "tensor_scale",
    CONV: "weight_tensor_scale",
    MATMUL: "b_tensor_scale",
    "mx_linear": "weight_tensor_scale",
    "mx_conv": "weight_tensor_scale",
    "mx_fake_quantize": "tensor_scale",
}


def make_valid_call(name):
    return LAYER_OPERATOR_CALLS[name]() if name in LAYER_OPERATOR_CALLS else make_sample_call(f"{name}.nvfp4")


@pytest.mark.parametrize("operator", LAYER_OPERATOR_CALLS)
def test_layer_operators_under_vmap(operator):
    call = make_valid_call(operator)
    for name in (next(iter(call.tensors)), TENSOR_SCALE_NAMES[operator]):
        batch = torch.stack([call.tensors[name] * factor for factor in (1, 3, 0.7)])

        def run(tensor, name=name):
            return call.replace(**{name: tensor}).run()

        torch.testing.assert_close(
            torch.vmap(run)(batch), torch.stack([*map(run, batch)]), rtol=1e-5, atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("operator", LAYER_OPERATOR_CALLS)
def test_opcheck_of_layer_operators(operator):
    call = make_valid_call(operator)
    for name in call.tensors.keys() & {"x", "input", "bias", "float_weight"}:
        call.tensors[name].requires_grad_()
    assert set(torch.library.opcheck(*call.bind("operator")).values()) == {"SUCCESS"}


@pytest.mark.parametrize("operator", [FROM, CONV, MATMUL, "mx_fake_quantize"])
def test_the_gradient_of_a_tensor_scale_raises(operator):
    call = make_valid_call(operator)
    name = TENSOR_SCALE_NAMES[operator]
    call.tensors[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"{operator}: cannot differentiate with respect to {name}"):
        call.run().sum().backward()


def assert_rejected(call, message):
    for interface in INTERFACES:
        with pytest.raises(RuntimeError, match="^" + re.escape(f"{call.name}: expected {message}")):
            call.run(interface)


@pytest.mark.parametrize(("operator", "name"), TENSOR_SCALE_NAMES.items())
def test_a_tensor_scale_may_be_unaligned_bytes(operator, name):
    call = make_valid_call(operator)
    tensor_scale = call.tensors[name].double().reshape(1)
    unaligned = torch.nn.functional.pad(tensor_scale.view(torch.uint8), (1, 0))[1:]
    for interface in INTERFACES:
        actual = call.replace(**{name: unaligned}).run(interface)
        torch.testing.assert_close(actual, call.run(interface), rtol=0, atol=0)


@pytest.mark.parametrize(("operator", "name"), TENSOR_SCALE_NAMES.items())
def test_invalid_tensor_scales_are_rejected(operator, name):
    call = make_valid_call(operator)
    for tensor_scale, expectation in [
        (torch.ones([], dtype=torch.float16), "have dtype torch.float32, torch.float64 or torch.uint8"),
        (torch.ones(1, dtype=torch.uint8), "have shape [8] (the bytes of a float64), got [1]"),
        (torch.tensor([-2.0], dtype=torch.float64).view(torch.uint8), "be finite in torch.float32"),
        (torch.ones(2), "have one element, got shape [2]"),
        (torch.ones(0), "have one element, got shape [0]"),
        (torch.ones([], device="meta"), "be on cpu"),
        *(
            (
                torch.tensor(value, dtype=torch.float64),
                f"be finite in torch.float32 and not negative, got {value}",
            )
            for value in (-0.5, math.nan, math.inf, 1e39)
        ),
    ]:
        assert_rejected(call.replace(**{name: tensor_scale}), f"{name} to {expectation}")


@pytest.mark.parametrize("operator", [TO, "mx_fake_quantize"])
def test_encoders_reject_a_tensor_scale_whose_reciprocal_could_overflow(operator):
    call = make_valid_call(operator).replace(tensor_scale=torch.tensor(7e-37, dtype=torch.float64))
    assert_rejected(call, "tensor_scale to be 0 or at least 2^-120, got 7e-37")


@pytest.mark.parametrize(("operator", "name"), TENSOR_SCALE_NAMES.items())
def test_mx_formats_reject_a_tensor_scale(operator, name):
    call = make_valid_call(operator)
    changes = {
        key: "mxfp4" for key, value in call.arguments.items() if isinstance(value, str) and value == "nvfp4"
    }
    for scale_name in call.tensors.keys() & {"scale", "weight_scale", "b_scale"}:
        changes[scale_name] = call.tensors[scale_name][..., ::2]
    assert_rejected(call.replace(**changes), f"{name} to be None for mxfp4, got a tensor")


MX_ONLY = "be mxfp8_e4m3, mxfp8_e5m2, mxfp6_e2m3, mxfp6_e3m2, mxfp4 or mxint8, got nvfp4"
BAD_SIGNATURES = [
    *((name, dict(format="nvfp4"), f"format to {MX_ONLY}") for name in (CONV, MATMUL)),
    *((name, dict(activations="nvfp4"), f"activations to {MX_ONLY}") for name in ("mx_linear", "mx_conv")),
    *((name, dict(block_size=32), "block_size to be 16, got 32") for name in (TO, FROM)),
    *((name, dict(block_size=16), "block_size to be 32, got 16") for name in (CONV, MATMUL)),
    (TO, dict(x=torch.ones(3, 24)), "x to have a multiple of 16 channels, got 24"),
    (TO, dict(scale_rule="round"), "scale_rule to be"),
    (FROM, dict(data=make_zeros(12), scale=make_zeros(1)), "data to have a multiple of 16 channels, got 24"),
    (FROM, dict(scale=make_zeros(4, 5, 7, 2)), "scale to have 4 blocks (data has 64 channels), got 2"),
    (
        FROM,
        dict(scale=make_zeros(4, 5, 7, 4, dtype=torch.float8_e8m0fnu)),
        "scale to have dtype torch.uint8 or torch.float8_e4m3fn",
    ),
    (MATMUL, dict(b_scale=make_zeros(6, 2)), "b_scale to have 4 blocks (b has 64 channels), got 2"),
    (
        CONV,
        dict(weight=make_zeros(8, 3, 3, 8), weight_scale=make_zeros(8, 3, 3, 1), groups=4, bias=None),
        "weight to have a multiple of 32 channels, got 16",
    ),
    (CONV, dict(strict=True), "weight_format to be mxfp8_e4m3 (as format is) when strict, got nvfp4"),
]


@pytest.mark.parametrize(
    ("operator", "changes", "message"),
    BAD_SIGNATURES,
    ids=[f"{row[0]}-{next(iter(row[1]))}" for row in BAD_SIGNATURES],
)
def test_invalid_signatures_are_rejected_with_and_without_data(operator, changes, message):
    call = make_valid_call(operator).replace(**changes)
    assert_rejected(call, message)
    assert_rejected(call.map_tensors(lambda tensor: tensor.to("meta")), message)
