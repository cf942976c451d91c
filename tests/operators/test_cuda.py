"""CUDA tensors run the Python references. Their results must be those of the CPU kernels."""

import copy
import itertools

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import torch_qops
from torch_qops import int8, mx, reference
from torch_qops.formats import FORMATS, SCALE_RULES, WEIGHT_FORMATS

from .support.blocks import (
    CAST_DTYPES,
    make_blocks_with_prefix,
    make_exhaustive_operand,
    make_random_blocks,
    make_random_bytes,
    make_threshold_blocks,
    make_tie_blocks,
)
from .support.calls import ALL_KEYS, PRODUCT_KEYS, make_sample_call
from .support.compare import as_tuple, assert_same_bits, describe_value, get_effective_strides
from .support.inputs import (
    BYTE_DTYPES,
    FLOAT_DTYPES,
    FLOAT_ROUNDINGS,
    INTEGER_DTYPES,
    INTEGER_ROUNDINGS,
    make_all_pairs,
    make_edge_case_floats,
    make_edge_case_integers,
    make_random_integers,
    make_random_scale,
    make_random_scales,
    make_random_zero_point,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = torch.device("cuda", 0)
# With 0.1 and 0.3, dividing and multiplying by the reciprocal round differently. 1e-38 gives denormals.
SCALES = [1.0, 0.1, 0.3, 0.047, 1.2e-38]
GEOMETRY = [1, 0, 2, 1], [2, 1], [1, 2]


def copy_to_device(values):
    return tree_map_only(Tensor, lambda tensor: tensor.to(DEVICE, copy=True), values)


def assert_close_sums(actual, expected, context=""):
    """The devices add floats in different orders."""
    tolerance = max(1e-5, torch.finfo(expected.dtype).eps) * expected.abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=lambda text: f"{text} {context}")


def assert_matches_cpu(function, *args, compare=assert_same_bits, **kwargs):
    device_args, device_kwargs = copy_to_device((args, kwargs))
    actual_results = as_tuple(function(*device_args, **device_kwargs))
    expected_results = as_tuple(function(*args, **kwargs))
    context = f"with {describe_value(args)}, {describe_value(kwargs)}"
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.device == DEVICE
        assert get_effective_strides(actual) == get_effective_strides(expected)
        compare(actual.cpu(), expected, context)


@pytest.mark.parametrize("key", ALL_KEYS)
@pytest.mark.parametrize("interface", ["function", "operator"])
def test_every_overload(key, interface):
    call = make_sample_call(key)
    assert_matches_cpu(
        lambda **tensors: call.replace(**tensors).run(interface),
        compare=assert_close_sums if key in PRODUCT_KEYS else assert_same_bits,
        **call.tensors,
    )


@pytest.mark.parametrize("compute", [None, "onnx"])
@pytest.mark.parametrize("float_dtype", FLOAT_DTYPES, ids=str)
def test_quantize(float_dtype, compute):
    for dtype, scale in itertools.product(INTEGER_DTYPES, SCALES):
        x = make_edge_case_floats(float_dtype)
        assert_matches_cpu(torch_qops.quantize, torch.cat([x, x * scale]), scale, 3, dtype, compute=compute)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_dequantize(dtype):
    for float_dtype, scale in itertools.product(FLOAT_DTYPES, [*SCALES, 1e-42, 1e37]):
        assert_matches_cpu(torch_qops.dequantize, make_edge_case_integers(dtype), scale, 3, float_dtype)


@pytest.mark.parametrize("compute", [None, "float32", "float64", "int64", "tvm_float32", "tvm_float64"])
def test_requantize(compute):
    roundings = INTEGER_ROUNDINGS if compute == "int64" else FLOAT_ROUNDINGS
    for x_dtype, dtype, rounding in itertools.product(INTEGER_DTYPES, INTEGER_DTYPES, roundings):
        x = make_edge_case_integers(x_dtype)
        per_channel = make_random_scales(x.shape)
        for in_scale, out_scale in [(0.05, 0.1), (0.45, 0.3), (0.031, 0.047), (per_channel, 0.3)]:
            arguments = x, in_scale, 3, out_scale, 5, dtype
            assert_matches_cpu(torch_qops.requantize, *arguments, compute=compute, rounding=rounding)


@pytest.mark.parametrize("compute", [None, "xnnpack", "litert"])
@pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)
def test_add(dtype, compute):
    a, b = make_all_pairs(dtype)
    random_scales = [[make_random_scale(-5, 0) for _ in range(3)] for _ in range(10)]
    for a_scale, b_scale, out_scale in [(0.05, 0.05, 0.1), (0.15, 0.45, 0.3), *random_scales]:
        arguments = a, a_scale, make_random_zero_point(dtype), b, b_scale, 4, out_scale, 5
        assert_matches_cpu(torch_qops.quantized_add_per_tensor, *arguments, compute=compute)


@pytest.mark.parametrize("rounding", INTEGER_ROUNDINGS)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float64], ids=str)
def test_quantize_multiplier_and_rescale(scale_dtype, rounding):
    scale = make_edge_case_floats(scale_dtype).abs().nan_to_num()
    scale = torch.cat([scale, (1 / scale).nan_to_num()])
    assert_matches_cpu(torch_qops.quantize_multiplier, scale)
    x = make_random_integers(scale.shape, torch.int32)
    parameters = torch_qops.quantize_multiplier(scale)
    assert_matches_cpu(torch_qops.rescale, x, *parameters, 3, 4, torch.int32, rounding=rounding)


@pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)
def test_lookup_table(dtype):
    x = make_random_integers([50, 70], dtype).mT
    assert_matches_cpu(torch_qops.lookup_table, x, make_random_bytes([256]))


@pytest.mark.parametrize("compute", [None, "float64", "int64"])
@pytest.mark.parametrize("dtype", [*INTEGER_DTYPES, *FLOAT_DTYPES], ids=str)
def test_integer_products(dtype, compute):
    if compute == "int64" and dtype.is_floating_point:
        compute = "float32"
    x = make_random_bytes([2, 19, 17, 64])
    weight = make_random_integers([24, 3, 3, 32], torch.int8)
    bias = make_random_integers([24], torch.int32) if compute else torch.randn(24)
    parameters = make_random_scales([24]) / 100, bias
    output = 0.3 if dtype.itemsize == 1 else 3e-4, 0, dtype
    options = {"compute": compute, "weight_zero_point": make_random_integers([24], torch.int8)}
    arguments = x, 0.1, 131, weight, *parameters, *GEOMETRY, *output
    assert_matches_cpu(torch_qops.quantized_conv2d, *arguments, groups=2, **options)
    arguments = x[..., :32], 0.1, 131, weight[:, 0, 0], *parameters, *output
    assert_matches_cpu(torch_qops.quantized_linear, *arguments, **options)


def make_edge_case_blocks(format):
    special = [make_blocks_with_prefix([value]) for value in (-0.0, 1e-44, 3e38, torch.inf, torch.nan)]
    ties = make_tie_blocks(format)
    return torch.cat([ties, make_threshold_blocks(), make_random_blocks(2000, -140, 120), *special])


@pytest.mark.parametrize("format", FORMATS)
def test_mx_casts(format):
    x = make_edge_case_blocks(format)
    for dtype, rule in itertools.product(CAST_DTYPES, SCALE_RULES):
        assert_matches_cpu(torch_qops.cast_to_block_scaled, x.to(dtype), format, scale_rule=rule)
        assert_matches_cpu(torch_qops.mx_fake_quantize, x.to(dtype), format, 0, rule)
    operand = make_exhaustive_operand(format)
    for dtype in CAST_DTYPES:
        assert_matches_cpu(torch_qops.cast_from_block_scaled, *operand, format, dtype=dtype)
    assert_matches_cpu(torch_qops.cast_from_block_scaled, *operand.view_native_dtypes(format), format)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("value", [None, 0.0, 0.1, 0.3, 2**-120, 1e30])
def test_nvfp4_casts(value, scale_dtype):
    options = {"tensor_scale": None if value is None else torch.tensor(value, dtype=scale_dtype)}
    # These blocks' scales are ties between two e4m3 values, and the neighbors of those.
    ties = make_tie_blocks("mxfp8_e4m3").reshape(-1, 1) * torch.linspace(-6, 6, 32)
    blocks = torch.cat([make_edge_case_blocks("mxfp4"), ties, make_random_blocks(2000, -6, 10)])
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scale = data.mT[:, :32].contiguous()
    for dtype in CAST_DTYPES:
        x = (blocks * (value or 1)).to(dtype)
        assert_matches_cpu(torch_qops.cast_to_block_scaled, x, "nvfp4", **options)
        assert_matches_cpu(torch_qops.mx_fake_quantize, x, "nvfp4", 0, "tosa", **options)
        assert_matches_cpu(torch_qops.cast_from_block_scaled, data, scale, "nvfp4", dtype=dtype, **options)


def test_nvfp4_tensor_scale():
    for x in [*torch.randn(100, 8), torch.zeros(8), torch.tensor([torch.nan, torch.inf, 3.0])]:
        assert_matches_cpu(torch_qops.compute_tensor_scale, x)


def cast_weight(weight, format):
    """The data and scale, and the tensor scale if the format has one."""
    if format in FORMATS:
        return *torch_qops.cast_to_block_scaled(weight, format), None
    tensor_scale = torch_qops.compute_tensor_scale(weight)
    return *torch_qops.cast_to_block_scaled(weight, format, tensor_scale=tensor_scale), tensor_scale


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_block_scaled_products(format):
    bias = torch.randn(24)
    image = torch_qops.cast_to_block_scaled(torch.randn(2, 9, 11, 64), "mxfp8_e4m3")
    *kernel, tensor_scale = cast_weight(torch.randn(24, 3, 3, 32), format)
    assert_matches_cpu(
        torch_qops.conv2d_block_scaled, *image, *kernel, bias, *GEOMETRY, "mxfp8_e4m3",
        weight_format=format, groups=2, weight_tensor_scale=tensor_scale, compare=assert_close_sums,
    )  # fmt: skip
    *matrix, tensor_scale = cast_weight(torch.randn(24, 64), format)
    assert_matches_cpu(
        torch_qops.matmul_t_block_scaled, *image, *matrix, bias, "mxfp8_e4m3",
        b_format=format, b_tensor_scale=tensor_scale, compare=assert_close_sums,
    )  # fmt: skip


def test_scalar_parameters_may_be_on_the_cpu():
    x = torch.randn(1000)
    parameters = torch.tensor(0.03), torch.tensor(3), torch.int8
    assert_matches_cpu(lambda x: torch_qops.quantize(x, *parameters), x)


def test_result_overwrites_the_input():
    def requantize_in_place(x):
        torch_qops.requantize(x, 0.1, 3, 0.3, 4, x.dtype, out=x)
        return x

    assert_matches_cpu(requantize_in_place, make_random_bytes([1000]))


@pytest.mark.parametrize("module", [torch_qops, reference], ids=["function", "reference"])
def test_errors_name_the_argument(module):
    x = make_random_bytes([8])
    on_device = x.to(DEVICE)
    for a, b in [(x, on_device), (on_device, x)]:
        with pytest.raises(RuntimeError, match=f"expected b to be on {a.device}"):
            module.quantized_add_per_tensor(a, 0.1, 0, b, 0.1, 0, 0.1, 0)
    with pytest.raises(RuntimeError, match="expected scale to be finite"):
        module.dequantize(on_device, torch.tensor(-1.0, device=DEVICE), 0)
    with pytest.raises(RuntimeError, match="expected out to alias x"):
        module.requantize(on_device[1:], 0.1, 0, 0.1, 0, torch.uint8, out=on_device[:-1])


@pytest.mark.slow
def test_compiled_call_with_changing_scales():
    compiled = torch.compile(torch_qops.requantize, fullgraph=True)
    x = make_random_bytes([1000])
    for scale in (0.1, 0.3, 0.7):
        expected = torch_qops.requantize(x, scale, 3, 0.3, 4, torch.int8)
        assert_same_bits(compiled(x.to(DEVICE), scale, 3, 0.3, 4, torch.int8).cpu(), expected)


def test_vmap():
    quantize = torch.vmap(lambda x, scale: torch_qops.quantize(x, scale, 3, torch.int8))
    assert_matches_cpu(quantize, torch.randn(4, 100), make_random_scales([4]))


# Each layer and its input's shape. In a deeper model, a sum's last bit could change the next layer's cast.
LAYERS = {
    "linear": (lambda: nn.Linear(40, 24), (3, 5, 40)),
    "conv1d": (lambda: nn.Conv1d(40, 24, 4, padding="same", groups=2), (40, 9)),
    "conv2d": (lambda: nn.Conv2d(40, 24, 3, 2, 1), (2, 40, 9, 8)),
}


def compute_output_and_gradients(model, x):
    x = x.clone().requires_grad_()
    inputs = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    # By default cuDNN rounds the operands of a float32 convolution to TF32.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output = model(x)
        return output, *torch.autograd.grad(output.square().sum(), inputs)


@pytest.mark.parametrize("trainable", [False, True], ids=["frozen", "trainable"])
@pytest.mark.parametrize("format", WEIGHT_FORMATS)
@pytest.mark.parametrize("name", LAYERS)
def test_converted_layer_forward_and_backward(name, format, trainable):
    make_layer, shape = LAYERS[name]
    layer = make_layer()
    x = torch.randn(shape)
    converted = mx.convert(layer, format, trainable=trainable)
    expected_results = compute_output_and_gradients(converted, x)
    moved = copy.deepcopy(converted).to(DEVICE)
    converted_on_device = mx.convert(layer.to(DEVICE), format, trainable=trainable)
    for model in (moved, converted_on_device):
        for key, expected in converted.state_dict().items():
            assert_same_bits(model.state_dict()[key].cpu(), expected, key)
        actual_results = compute_output_and_gradients(model, x.to(DEVICE))
        for actual, expected in zip(actual_results, expected_results, strict=True):
            assert actual.device == DEVICE
            assert_close_sums(actual.cpu(), expected)


@pytest.mark.parametrize("trainable", [False, True], ids=["frozen", "trainable"])
@pytest.mark.parametrize("format", ["mxint8", "nvfp4"])
def test_converted_transformer(format, trainable):
    model = nn.Sequential(nn.Embedding(50, 64), nn.TransformerEncoderLayer(64, 4, 96, dropout=0))
    converted = mx.convert(model, format, trainable=trainable)
    moved = copy.deepcopy(converted).to(DEVICE)
    tokens = torch.randint(50, (7, 2))
    target = torch.randn(7, 2, 64)
    expected = converted(tokens)
    actual = moved(tokens.to(DEVICE)).cpu()
    assert mx.sqnr(expected, actual) > 45
    ((expected + actual) * target).sum().backward()
    for expected, actual in zip(converted.parameters(), moved.parameters(), strict=True):
        if expected.requires_grad:
            torch.testing.assert_close(actual.grad.cpu(), expected.grad, rtol=0.02, atol=0.02)
    restored = mx.load(model, moved.state_dict()).cpu()
    assert_same_bits(restored(tokens), converted(tokens))


def test_autocast():
    layer = mx.convert(nn.Linear(40, 24), trainable=True)
    x = torch.randn(5, 40)
    expected = layer(x.half())
    with torch.autocast(DEVICE.type, torch.float16):
        actual = layer.to(DEVICE)(x.to(DEVICE))
    assert_close_sums(actual.cpu(), expected)


@pytest.mark.slow
def test_int8_model():
    pytest.importorskip("torchao")
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.SiLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 1), nn.ReLU(),
        nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10),
    )  # fmt: skip
    x = torch.randn(4, 3, 16, 16)
    converted = int8.convert(model, x, progress=False)
    expected = converted(x)
    assert_same_bits(converted.to(DEVICE)(x.to(DEVICE)).cpu(), expected)
