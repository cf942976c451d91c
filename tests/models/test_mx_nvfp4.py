"""What nvfp4 adds to the MX formats: blocks of 16, and a tensor scale that every path must carry."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from torch_qops import mx

from .weight_readers import KERNEL_READERS, READERS, Reader


def make_linear():
    """Its rows differ in magnitude, so a slice has another tensor scale than the whole weight."""
    layer = nn.Linear(40, 8)
    layer.weight.data *= torch.linspace(1, 9, 8)[:, None]
    return layer


def make_exact_linear():
    """Its tensor scale is not representable in float32."""
    layer = mx.convert(make_linear(), "nvfp4")
    layer.weight_tensor_scale.view(torch.float64).fill_(1 / 3000)
    return layer


def test_bytes_equal_torchao():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.randn(8, 48)
    tensor_scale = nvfp4.per_tensor_amax_to_scale(x.abs().max())
    expected = nvfp4.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=tensor_scale)
    actual = mx.quantize(x, "nvfp4")
    assert torch.equal(actual.data, expected.qdata.view(torch.uint8))
    assert torch.equal(actual.scale, expected.scale.view(torch.uint8))
    torch.testing.assert_close(actual.tensor_scale, tensor_scale, rtol=0, atol=0)
    torch.testing.assert_close(actual.dequantize(), expected.dequantize(torch.float32))
    assert actual.nbytes == 8 * (24 + 3) + 4


@pytest.mark.parametrize("axis", [0, 1])
def test_fake_quantize_equals_quantize(axis):
    x = torch.randn(5, 40, requires_grad=True)
    actual = mx.fake_quantize(x, "nvfp4", axis)
    assert torch.equal(actual, mx.quantize(x, "nvfp4", axis).dequantize())
    assert mx.sqnr(x, actual) > 18
    assert torch.equal(torch.autograd.grad(actual.sum(), x)[0], torch.ones_like(x))


@pytest.mark.parametrize("x", [torch.zeros(1, 32), torch.zeros(0, 8), F.pad(torch.tensor([2.625]), (16, 15))])
def test_zero_blocks_round_trip(x):
    assert torch.equal(mx.quantize(x, "nvfp4").dequantize(), x)


@pytest.mark.parametrize("channel_count", [16, 40, 64])
@pytest.mark.parametrize(
    ("layer_type", "function", "kernel_size"), [(nn.Linear, mx.linear, ()), (nn.Conv2d, mx.conv2d, (2, 2))]
)
def test_products_use_mxint8_activations(layer_type, function, kernel_size, channel_count):
    layer = layer_type(channel_count, 8, *kernel_size[:1])
    x = torch.randn(3, channel_count, *kernel_size)
    converted = getattr(mx, layer_type.__name__)(layer, "nvfp4")
    actual = converted(x)
    for weight in (layer.weight, mx.quantize(layer.weight, "nvfp4", 1), converted.weight):
        assert torch.equal(function(x, weight, layer.bias, weights="nvfp4"), actual)
    layer.weight.data = mx.fake_quantize(layer.weight.data, "nvfp4", 1)
    assert torch.equal(converted.weight.dequantize(), layer.weight)
    torch.testing.assert_close(actual, layer(mx.fake_quantize(x, "mxint8", 1)))


@pytest.mark.parametrize(
    "call",
    [
        lambda layer, x: mx.convert(layer, "nvfp4", "nvfp4"),
        lambda layer, x: mx.convert(layer, overrides={"": ("mxfp4", "nvfp4")}),
        lambda layer, x: mx.linear(x, layer.weight, activations="nvfp4"),
        lambda layer, x: mx.compare(layer, x, [("nvfp4", "nvfp4")]),
    ],
)
def test_activations_are_rejected(call):
    with pytest.raises(ValueError, match=r"activations.* got 'nvfp4', which is for weights only"):
        call(make_linear(), torch.ones(40))


SLICE_READERS = {
    "slice": lambda: Reader(make_linear(), lambda layer, x: x @ layer.weight[:4][1:].T),
    "lookup": lambda: Reader(make_linear(), lambda layer, x: x * layer.weight[:4][torch.tensor([1])]),
}


@pytest.mark.parametrize("reader", READERS | SLICE_READERS)
def test_readers_see_the_rounded_weight(reader):
    model = (READERS | SLICE_READERS)[reader]().eval()
    converted = mx.convert(model, overrides={"*": "nvfp4"})
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.data = mx.fake_quantize(parameter.data, "nvfp4", 1)
            assert converted.get_buffer(f"{name}_tensor_scale").shape == (8,)
    x = torch.randn(2, 40, 40)
    assert mx.sqnr(model(x), converted(x)) > 33


@pytest.mark.parametrize("reader", [*KERNEL_READERS, "embedding"])
def test_freezing_changes_no_output(reader):
    student = mx.convert(READERS[reader]().eval(), overrides={"*": "nvfp4"}, trainable=True)
    for parameter in student.parameters():
        if parameter.dim() > 1 and parameter.numel():
            parameter.data[-1] *= 3
    x = torch.randn(2, 40, 40)
    actual = student(x)
    assert torch.equal(mx.convert(student)(x), actual)
    actual.square().sum().backward()
    assert all(parameter.grad is not None for parameter in student.parameters() if parameter.requires_grad)


def test_tied_embedding_needs_an_override():
    model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 50, bias=False))
    model[1].weight = model[0].weight
    assert mx.convert(model, "nvfp4")[1].recipe.weights == "mxint8"
    converted = mx.convert(model, overrides={"0": "nvfp4"})
    assert converted[0].weight_tensor_scale is converted[1].weight_tensor_scale
    assert mx.summary(converted, verbose=False).nbytes == 50 * (32 + 4) + 8


@pytest.mark.parametrize(
    "transform",
    [
        nn.Module.half,
        nn.Module.float,
        lambda layer: layer.to(torch.bfloat16),
        lambda layer: layer.type(torch.float16),
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: mx.load(make_linear().half(), layer.state_dict()),
    ],
)
def test_tensor_scale_is_never_rounded(transform):
    bits = transform(make_exact_linear()).weight_tensor_scale
    assert (bits.dtype, bits.view(torch.float64).tolist()) == (torch.uint8, [1 / 3000])


def test_symbolic_trace_keeps_the_tensor_scale_buffer():
    traced = torch.fx.symbolic_trace(mx.convert(make_linear(), "nvfp4"))
    layer = make_exact_linear()
    traced = pickle.loads(pickle.dumps(traced))
    traced.load_state_dict(layer.state_dict(), strict=False)
    x = torch.randn(2, 40)
    assert torch.equal(traced(x), layer(x))


def test_checkpoint_round_trips(tmp_path):
    layer = make_exact_linear()
    x = torch.randn(2, 40)
    save_file(layer.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(mx.load(make_linear().to("meta"), tmp_path / "model.safetensors")(x), layer(x))
    other = mx.convert(make_linear(), "nvfp4")
    native_entries = {
        "weight_scale": layer.weight_scale.view(torch.float8_e4m3fn),
        "weight_tensor_scale": layer.weight_tensor_scale.view(torch.float64),
    }
    other.load_state_dict(layer.state_dict() | native_entries)
    assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize(
    ("tensor_scale", "message"),
    [
        (None, "no weight_tensor_scale"),
        (torch.ones(1).half(), "weight_tensor_scale to hold nvfp4 bytes"),
    ],
)
def test_missing_or_rounded_tensor_scale_is_rejected(tensor_scale, message):
    layer = make_exact_linear()
    state = layer.state_dict() | {"weight_tensor_scale": tensor_scale}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({key: value for key, value in state.items() if value is not None}, strict=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_of_tensors_keep_the_tensor_scale(duplicate):
    for tensor in (make_exact_linear().weight, mx.quantize(torch.randn(40), "nvfp4")):
        assert torch.equal(duplicate(tensor).dequantize(), tensor.dequantize())


def test_tensor_pickled_without_the_field_opens():
    tensor = mx.quantize(torch.ones(32), "mxfp4")
    del vars(tensor)["tensor_scale"]
    assert torch.equal(pickle.loads(pickle.dumps(tensor)).dequantize(), torch.ones(32))


def test_compare():
    layer = nn.Linear(256, 64)
    nn.init.normal_(layer.weight)
    results = mx.compare(layer, torch.randn(8, 256), ["nvfp4", ("mxfp4", "mxint8")], progress=False).formats
    assert results["nvfp4"].sqnr > results["mxfp4/mxint8"].sqnr + 0.5


def test_the_header_index_of_nvfp4_is_stable():
    layer = mx.Linear(torch.nn.Linear(32, 1), "nvfp4")
    assert layer.state_dict()["mx_header"].shape == (0, 2, 7, 6, 1, 32)
