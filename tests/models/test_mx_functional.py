import pytest
import torch
import torch.nn.functional as F

from torch_qops import mx

FORMATS = {"weights": "mxfp4", "activations": "mxfp8_e4m3"}


def emulate_conv2d(x, weight, bias, groups=1, **options):
    x = mx.fake_quantize(x.unflatten(-3, (groups, -1)), FORMATS["activations"], -3).flatten(-4, -3)
    return F.conv2d(x, mx.fake_quantize(weight, FORMATS["weights"], 1), bias, groups=groups, **options)


def emulate_linear(x, weight, bias):
    return F.linear(
        mx.fake_quantize(x, FORMATS["activations"]), mx.fake_quantize(weight, FORMATS["weights"]), bias
    )


def assert_same_values_and_gradients(actual, expected, leaves):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    grad = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, leaves, grad) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "options"),
    [
        ((2, 64, 7, 6), (5, 64, 3, 3), {"padding": 1}),
        ((2, 3, 9, 9), (4, 3, 5, 3), {"stride": (2, 3), "padding": (2, 0)}),
        ((2, 3, 15, 13), (24, 3, 1, 1), {}),
        ((1, 80, 6, 6), (6, 40, 3, 3), {"groups": 2, "dilation": 2, "padding": "same"}),
        ((2, 8, 5, 5), (8, 1, 3, 3), {"groups": 8, "padding": "valid", "stride": [2]}),
        ((2, 40, 6, 7), (3, 40, 2, 4), {"padding": "same"}),
        ((40, 5, 5), (3, 40, 1, 1), {}),
        ((0, 40, 5, 5), (3, 40, 3, 3), {}),
    ],
)
def test_conv2d_matches_emulation(input_shape, weight_shape, options):
    leaves = [
        torch.randn(shape, requires_grad=True) for shape in (input_shape, weight_shape, weight_shape[:1])
    ]
    actual = mx.conv2d(*leaves, **options, **FORMATS)
    assert_same_values_and_gradients(actual, emulate_conv2d(*leaves, **options), leaves)
    with torch.no_grad():
        assert torch.equal(mx.conv2d(*leaves, **options, **FORMATS), actual)


@pytest.mark.parametrize("input_shape", [(40,), (3, 40), (2, 3, 40), (2, 0, 40)])
@pytest.mark.parametrize(("weight_shape", "bias_shape"), [((5, 40), (5,)), ((5, 40), ())])
def test_linear_matches_emulation(input_shape, weight_shape, bias_shape):
    leaves = [torch.randn(shape, requires_grad=True) for shape in (input_shape, weight_shape, bias_shape)]
    x, weight, bias = leaves
    assert_same_values_and_gradients(
        mx.linear(*leaves, **FORMATS), emulate_linear(x, weight, None) + bias, leaves
    )


@pytest.mark.parametrize("bias_shape", [(1,), (1, 5), (3, 1), (3, 5)])
def test_linear_broadcasts_its_bias(bias_shape):
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((3, 40), (5, 40), bias_shape)]
    assert_same_values_and_gradients(mx.linear(*leaves, **FORMATS), emulate_linear(*leaves), leaves)


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (mx.linear, (3, 40)),
        (mx.conv2d, (3, 40, 2, 2)),
        (lambda a, b: mx.fake_quantize(a, "mxfp4") * mx.fake_quantize(b, "mxint8"), (3, 40)),
    ],
)
def test_gradients_pass_through_vmap(function, shape, in_dims):
    leaves = [torch.randn((2, *shape) if dim == 0 else shape, requires_grad=True) for dim in in_dims]
    batches = (leaf.expand(2, *shape) for leaf in leaves)
    expected = torch.stack([function(*operands) for operands in zip(*batches, strict=True)])
    mapped = torch.vmap(function, in_dims)
    gradients = torch.func.grad(lambda *operands: mapped(*operands).sum(), (0, 1))(*leaves)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum(), leaves, retain_graph=True))
    assert_same_values_and_gradients(mapped(*leaves), expected, leaves)


def test_linear_with_a_vector_as_weight():
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((3, 40), (40,))]
    assert_same_values_and_gradients(mx.linear(*leaves, **FORMATS), emulate_linear(*leaves, None), leaves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 32, 4, 4), (2, 1, 4, 4), (2, 32, 1, 1), (2, 32, 30, 31)])
def test_result_has_the_dtype_and_strides_of_the_float_convolution(dtype, memory_format, shape):
    x = torch.randn(shape, dtype=dtype).to(memory_format=memory_format).requires_grad_()
    weight, bias = torch.randn(6, shape[1], 1, 1, dtype=dtype), torch.randn(6, dtype=dtype)
    y = mx.conv2d(x, weight, bias, padding=1)
    assert y.dtype == dtype
    assert y.is_contiguous(memory_format=memory_format)
    assert torch.equal(y, mx.conv2d(x.float(), weight.float(), bias.float(), padding=1).to(dtype))
    y.relu_().sum().backward()
    assert x.grad.dtype == dtype


@pytest.mark.parametrize(
    "compute",
    [
        lambda: mx.conv2d(torch.randn(1, 8, 16, 16), torch.randn(32, 8, 1, 1)),
        lambda: mx.conv2d(torch.randn(2, 8, 1, 1), torch.randn(4, 8, 1, 1)),
        lambda: mx.conv2d(torch.randn(1, 4, 4, 8).movedim(-1, 1), torch.randn(4, 8, 1, 1)),
        lambda: mx.conv2d(torch.randn(8, 4, 4), torch.randn(4, 8, 1, 1)),
        lambda: mx.linear(torch.randn(2, 3, 8), torch.randn(4, 8)),
        lambda: mx.linear(torch.randn(2, 8), torch.randn(8)),
        lambda: mx.quantize(torch.randn(2, 64), "mxfp4").dequantize(),
        lambda: mx.quantize(torch.randn(()), "mxfp4").dequantize(),
    ],
)
def test_frozen_result_takes_a_trainable_update_in_place(compute):
    offset = torch.ones((), requires_grad=True)
    with torch.no_grad():
        y = compute()
    y.add_(offset).sum().backward()
    assert offset.grad == y.numel()


def test_prequantized_weights():
    x, weight = torch.randn(1, 40, 4, 4), torch.randn(3, 40, 2, 2)
    assert torch.equal(mx.conv2d(x, mx.quantize(weight, "mxint8", 1)), mx.conv2d(x, weight, weights="mxint8"))
    with pytest.raises(RuntimeError, match="along axis 1"):
        mx.conv2d(x, mx.quantize(weight, "mxint8"))
    with pytest.raises(ValueError, match="already mxint8"):
        mx.conv2d(x, mx.quantize(weight, "mxint8", 1), weights="mxfp4")


def test_padding_to_blocks_does_not_hide_a_channel_mismatch():
    with pytest.raises(RuntimeError, match=r"expected input to have 40 channels .* got 50"):
        mx.conv2d(torch.ones(1, 50, 3, 3), torch.ones(2, 40, 1, 1))
    with pytest.raises(RuntimeError, match="expected input to have 40 features"):
        mx.linear(torch.ones(1, 50), torch.ones(2, 40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "full"}, "padding"),
        ({"padding": "same", "stride": 2}, "stride"),
        ({"padding": -1}, "pad"),
        ({"dilation": (1, 1, 1)}, "dilation"),
        ({"groups": 0}, "groups"),
    ],
)
def test_invalid_geometry(options, message):
    with pytest.raises(RuntimeError, match=message):
        mx.conv2d(torch.ones(1, 32, 5, 5), torch.ones(2, 32, 1, 1), **options)


def test_second_derivatives():
    x, weight = torch.randn(3, 40, requires_grad=True), torch.randn(5, 40, requires_grad=True)
    results = []
    for y in (mx.linear(x, weight, **FORMATS), emulate_linear(x, weight, None)):
        gradients = torch.autograd.grad(y.square().sum(), (x, weight), create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().mean() for g in gradients), (x, weight)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-2)


def test_forward_mode_is_rejected_rather_than_dropped():
    x = torch.randn(3, 32)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: mx.linear(x, torch.ones(2, 32)), (x,), (x,))
