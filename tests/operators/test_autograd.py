"""A gradient is either correct or raises an error. None is silently dropped."""

import pytest
import torch
from torch.autograd import forward_ad

from .support.calls import INTERFACES, PRODUCT_KEYS, make_sample_call
from .support.compare import as_tuple, assert_same_bits

E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
NOT_DIFFERENTIABLE = [
    ("dequantize.tensor", "scale", torch.float32),
    ("cast_from_block_scaled", "data", E4M3),
    ("cast_from_block_scaled", "scale", E8M0),
    ("conv2d_block_scaled", "input", E4M3),
    ("conv2d_block_scaled", "weight", E4M3),
    ("conv2d_block_scaled", "weight_scale", E8M0),
    ("matmul_t_block_scaled", "a", E4M3),
    ("matmul_t_block_scaled", "a_scale", E8M0),
    ("matmul_t_block_scaled", "b", E4M3),
]
each_non_differentiable_input = pytest.mark.parametrize(("key", "name", "dtype"), NOT_DIFFERENTIABLE, ids=str)


@pytest.mark.parametrize("key", PRODUCT_KEYS)
@pytest.mark.parametrize("size", [6, 1])
@pytest.mark.parametrize("interface", INTERFACES)
def test_bias_gradient(key, size, interface):
    bias = torch.randn(size, requires_grad=True)
    result = make_sample_call(key).replace(bias=bias).run(interface)
    grad_output = torch.randint(-9, 10, result.shape).float()
    result.backward(grad_output)
    assert_same_bits(bias.grad, grad_output.sum_to_size(size))


@pytest.mark.parametrize("key", PRODUCT_KEYS)
def test_bias_second_derivative(key):
    bias = torch.randn(6, requires_grad=True)
    result = make_sample_call(key).replace(bias=bias).run()
    (first,) = torch.autograd.grad(result.square().sum(), bias, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), bias)
    assert second.tolist() == [2 * result.numel() / 6] * 6


@pytest.mark.parametrize("key", PRODUCT_KEYS)
def test_bias_forward_mode_derivative(key):
    call = make_sample_call(key)
    tangent = torch.randn(6)
    with forward_ad.dual_level():
        result = call.replace(bias=forward_ad.make_dual(call.tensors["bias"], tangent)).run()
        assert_same_bits(forward_ad.unpack_dual(result).tangent, tangent.expand_as(result))


@each_non_differentiable_input
def test_other_gradients_raise(key, name, dtype):
    call = make_sample_call(key)
    expected = call.run()
    result = call.replace(**{name: call.tensors[name].view(dtype).requires_grad_()}).run()
    assert_same_bits(result, expected)
    assert result.requires_grad
    with pytest.raises(RuntimeError, match=call.name):
        result.sum().backward()


@each_non_differentiable_input
def test_other_tangents_raise(key, name, dtype):
    call = make_sample_call(key)
    primal = call.tensors[name].view(dtype)
    with pytest.raises(RuntimeError, match=call.name):
        torch.func.jvp(lambda value: call.replace(**{name: value}).run(), (primal,), (primal.clone(),))


def test_unsupported_gradient_raises_with_out():
    call = make_sample_call("dequantize.tensor")
    out = torch.zeros(call.tensors["x"].shape)
    call.tensors["scale"].requires_grad_()
    with pytest.raises(RuntimeError, match="dequantize"):
        (call.replace(out=out).run() + call.tensors["scale"].sum()).sum().backward()


def test_overwriting_a_tensor_saved_for_backward_raises():
    call = make_sample_call("dequantize.out")
    loss = (torch.ones([], requires_grad=True) * call.keywords["out"]).sum()
    call.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "key",
    [
        "quantize",
        "quantize.tensor",
        "quantize.out",
        "requantize.tensor",
        "quantized_add_per_tensor.tensor",
        "quantize_multiplier",
        "cast_to_block_scaled",
    ],
)
@pytest.mark.parametrize("interface", INTERFACES)
def test_integer_results_have_no_gradient(key, interface):
    call = make_sample_call(key)
    expected = call.map_tensors(torch.clone).run()
    results = call.map_tensors(lambda tensor: tensor.requires_grad_(tensor.is_floating_point())).run(
        interface
    )
    assert_same_bits(results, expected)
    assert all(result.grad_fn is None for result in as_tuple(results))
