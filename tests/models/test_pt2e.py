"""`pt2e.rewrite` gives the bits of the original graph."""

from collections import Counter

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Registers the quantized_decomposed operators.
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torch_qops import mx, pt2e

pytest.importorskip("executorch")
pytest.importorskip("skimage")

from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)

from examples.resnet import load_photos, load_resnet18

decomposed = torch.ops.quantized_decomposed
ADD = "torch_qops.quantized_add_per_tensor"


def count_quantization_operators(graph_module):
    names = (
        str(node.target).rpartition(".")[0] for node in graph_module.graph.nodes if node.op == "call_function"
    )
    return Counter(name for name in names if name.startswith(("torch_qops", "quantized_decomposed")))


def quantize_model(model, *inputs, **config):
    quantizer = XNNPACKQuantizer().set_global(
        get_symmetric_quantization_config(is_per_channel=True, **config)
    )
    prepared = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
    prepared(*inputs)
    return convert_pt2e(prepared)


@pytest.mark.network
@pytest.mark.slow
@torch.no_grad()
def test_resnet18_gives_identical_logits_and_compiles():
    x = load_photos()[:1]
    original = quantize_model(load_resnet18(), x)
    before = count_quantization_operators(original)
    rewritten = pt2e.rewrite(original)
    assert count_quantization_operators(original) == before
    assert count_quantization_operators(rewritten)[ADD] == 8
    assert all(name.startswith("torch_qops") for name in count_quantization_operators(rewritten))
    assert torch.equal(rewritten(x), original(x))
    assert mx.sqnr(original(x), torch.compile(rewritten, fullgraph=True)(x)) > 15


@torch.no_grad()
@pytest.mark.parametrize("first_value", [3.0, float("inf")])
def test_dynamic_quantization(first_value):
    x = torch.randn(4, 32)
    original = quantize_model(nn.Sequential(nn.Linear(32, 8)), x, is_dynamic=True)
    rewritten = pt2e.rewrite(original)
    assert count_quantization_operators(rewritten)["torch_qops.dequantize"] == 1
    x[0, 0] = first_value
    torch.testing.assert_close(rewritten(x), original(x), rtol=0, atol=0, equal_nan=True)


class PositionEmbedding(nn.Module):
    def forward(self, position, x):
        return (position + x.transpose(1, 2)).view(-1)


@pytest.mark.parametrize("transform", [pt2e.rewrite, pt2e.lower])
def test_broadcast_add_keeps_the_strides_that_a_view_needs(transform):
    inputs = torch.randn(1, 5, 8), torch.randn(2, 8, 5)
    original = quantize_model(PositionEmbedding(), *inputs)
    transformed = transform(original)
    assert count_quantization_operators(transformed)[ADD] == 1
    assert torch.equal(transformed(*inputs), original(*inputs))


def dequantize(x, scale=0.5, zero_point=3, **options):
    return decomposed.dequantize_per_tensor(x, scale, zero_point, -128, 127, x.dtype, **options)


def quantize(x, scale=1.0, zero_point=-7, dtype=torch.int8, bounds=(-100, 120)):
    return decomposed.quantize_per_tensor(x, scale, zero_point, *bounds, dtype)


class Function(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, a, b):
        return self.function(a, b, *self.buffers())


def count_rewritten_operators(function, **buffers):
    """Checks the rewrite on all pairs of int8 values, and counts its quantization operators."""
    values = torch.arange(-128, 128, dtype=torch.int8)
    inputs = values.repeat(256, 1), values[:, None].clone()
    original = torch.export.export(Function(function, **buffers), inputs).module()
    rewritten = pt2e.rewrite(original)
    actual, expected = (module(*(x.clone() for x in inputs)) for module in (rewritten, original))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    return count_quantization_operators(rewritten)


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda a, b: quantize(dequantize(a) + dequantize(b)), ADD),
        (lambda a, b: quantize((dequantize(b, 0.1) + dequantize(a, 0.1)).relu(), 0.2), ADD),
        (lambda a, b: quantize(dequantize(a).add_(dequantize(b)).relu_()), ADD),
        (lambda a, b: quantize((x := dequantize(a)) + x), ADD),
        (lambda a, b: quantize(dequantize(a), dtype=torch.int16), "torch_qops.requantize"),
        (lambda a, b: quantize(dequantize(a).relu_()), "torch_qops.requantize"),
    ],
)
def test_fuses_chains(function, fused):
    assert count_rewritten_operators(function) == {fused: 1}


def reuse_sum(a, b):
    total = dequantize(a) + dequantize(b)
    return quantize(total), total


def add_in_place_with_live_view(a, b):
    x = dequantize(a)
    row = x[0]
    return quantize(x.add_(dequantize(b))), row


def mutate_operand_through_view(a, b):
    x = dequantize(a)
    x[0].zero_()
    return quantize(x + dequantize(b))


def mutate_integers_after_dequantize(a, b):
    x = dequantize(a)
    a.zero_()
    return quantize(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: quantize(torch.add(dequantize(a), dequantize(b), alpha=2)),
        lambda a, b: quantize(dequantize(a) + 1.5),
        lambda a, b: quantize(dequantize(a) + dequantize(b), dtype=torch.int16),
        lambda a, b: quantize(dequantize(a).relu(), zero_point=125),
        reuse_sum,
        add_in_place_with_live_view,
        mutate_operand_through_view,
        mutate_integers_after_dequantize,
    ],
)
def test_replaces_unfused_casts_one_for_one(function):
    assert set(count_rewritten_operators(function)) == {"torch_qops.quantize", "torch_qops.dequantize"}


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: quantize(a.float(), 0.3, dtype=torch.int32),
        lambda a, b: dequantize(a, 0.3, out_dtype=torch.bfloat16),
        lambda a, b: dequantize(a, zero_point=300),
        lambda a, b: dequantize(a, -0.5),
    ],
)
def test_keeps_casts_whose_bits_would_differ(function):
    (name,) = count_rewritten_operators(function)
    assert name.startswith("quantized_decomposed")


@pytest.mark.parametrize(
    ("scale", "zero_point", "replaced"),
    [
        (torch.linspace(0.1, 3, 256), torch.arange(-128, 128), 2),
        (torch.linspace(0.1, 3, 256), torch.arange(-128, 128, dtype=torch.int8), 1),
        (torch.linspace(0.1, 3, 256).double(), torch.arange(-128, 128), 1),
        (torch.linspace(0.1, 3, 256, dtype=torch.float64), torch.arange(-128, 128), 0),
    ],
)
def test_per_channel_depends_on_the_dtypes_of_the_parameters(scale, zero_point, replaced):
    def function(a, b, scale, zero_point):
        parameters = scale, zero_point, 0, -128, 127, torch.int8
        return decomposed.dequantize_per_channel(a, *parameters), decomposed.quantize_per_channel(
            a / 2, *parameters
        )

    counts = count_rewritten_operators(function, scale=scale, zero_point=zero_point)
    assert sum(name.startswith("torch_qops") for name in counts) == replaced


def test_per_channel_without_zero_points():
    def function(a, b, scale):
        return decomposed.dequantize_per_channel(a, scale, None, 1, -128, 127, torch.int8)

    assert count_rewritten_operators(function, scale=torch.linspace(0.1, 3, 256)) == {
        "torch_qops.dequantize": 1
    }


def test_rejects_other_modules():
    with pytest.raises(TypeError, match="GraphModule"):
        pt2e.rewrite(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("scale_dtype", "zero_point_dtype", "namespace"),
    [
        (torch.float32, torch.int32, "torch_qops"),
        (torch.float16, torch.int32, "quantized_decomposed"),
        (torch.float32, torch.float32, "quantized_decomposed"),
    ],
)
def test_run_time_parameters_depend_on_their_dtypes(scale_dtype, zero_point_dtype, namespace):
    def function(a, b):
        parameters = a.max().to(scale_dtype) / 50, b.max().to(zero_point_dtype) - 120
        return decomposed.quantize_per_tensor.tensor(a.float(), *parameters, -128, 127, torch.int8)

    (name,) = count_rewritten_operators(function)
    assert name.startswith(namespace)
