"""`pt2e.lower` on explicit quantized graphs and on the results of torchao's and ExecuTorch's quantizers."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # Registers the quantized_decomposed operators.
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

from torch_qops import mx, pt2e

from .graph_helpers import count_operators, save_and_load

decomposed = torch.ops.quantized_decomposed


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def fake_quantize(x, scale=2**-4, zero_point=3, bounds=(-128, 127), dtype=torch.int8):
    """Scales are powers of two, so the float graph is exact and the lowered graph must equal it."""
    parameters = scale, zero_point, *bounds, dtype
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *parameters), *parameters)


class Graph(nn.Module):
    """Calls `function(self, fake_quantize(x))`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.data = nn.Buffer(torch.randint(-128, 128, (8, 8, 4, 4), dtype=torch.int8))
        self.scale = nn.Buffer(2.0 ** torch.randint(-10, -7, (8,)))
        self.zero_point = nn.Buffer(torch.randint(-5, 5, (8,)))
        self.bias = nn.Buffer(torch.randint(-20, 20, (8,)) / 16)

    def get_weight(self, *shape, axis=0):
        data = self.data.flatten(1)[:, : torch.Size(shape).numel()].reshape(8, *shape)
        return decomposed.dequantize_per_channel(
            data, self.scale, self.zero_point, axis, -128, 127, torch.int8
        )

    def convolve(self, x, **options):
        return F.conv2d(x, self.get_weight(8 // options.get("groups", 1), 3, 2), self.bias, **options)

    def activate(self, x):
        return fake_quantize(self.convolve(x, padding="same"))

    def forward(self, x):
        return self.function(self, fake_quantize(x))


def lower_and_compare(function):
    shape = (2, 8, 8, 12)
    original = torch.export.export(Graph(function), (torch.randn(shape),)).module()
    code = original.code
    lowered = pt2e.lower(original)
    assert original.code == code
    x = torch.randn(shape) * 3
    # The stride of a dimension of size 1 has no effect.
    actual, expected = tree_map(torch.squeeze, (lowered(x), original(x)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    return lowered


# Each function of the module `m` and the input `x`, and an operator that it lowers to.
INTEGER_GRAPHS = {
    "conv": (lambda m, x: m.convolve(x, stride=(2, 1), padding=(1, 2), dilation=(1, 3)), "quantized_conv2d"),
    "conv valid": (lambda m, x: m.convolve(x, padding="valid", groups=2), "quantized_conv2d"),
    "depthwise": (lambda m, x: m.convolve(x, groups=8), "quantized_conv2d"),
    "unbatched conv": (lambda m, x: m.convolve(x[0]), "quantized_conv2d"),
    "conv1d": (lambda m, x: F.conv1d(x.flatten(2), m.get_weight(8, 3), None, 2, 1), "quantized_conv2d"),
    "unbatched conv1d": (
        lambda m, x: F.conv1d(x[0, 0], m.get_weight(8, 4), padding="same"),
        "quantized_conv2d",
    ),
    "linear": (lambda m, x: F.linear(m.activate(x), m.get_weight(12), m.bias), "quantized_linear"),
    "relu": (lambda m, x: m.convolve(x).relu_(), "quantized_conv2d"),
    "relu6": (lambda m, x: F.relu6(m.convolve(x)), "quantized_conv2d"),
    "hardtanh": (lambda m, x: F.hardtanh(m.convolve(x), -0.3, 1.7, inplace=True).relu(), "quantized_conv2d"),
    "clamp out of range": (lambda m, x: m.convolve(x).clamp(min=100), "quantized_conv2d"),
    "separate relu": (lambda m, x: m.activate(x).relu(), "requantize"),
    "residual": (lambda m, x: m.activate(x).add_(x).relu_(), "quantized_add_per_tensor"),
    "broadcast add": (lambda m, x: x[0, 0] + m.activate(x), "quantized_add_per_tensor"),
    "max pool": (lambda m, x: F.max_pool2d(m.activate(x), 3, 2, 1), "maximum"),
    "max pool after conv": (lambda m, x: F.max_pool2d(m.convolve(x), 2).relu(), "maximum"),
    "max pool dilated": (lambda m, x: F.max_pool2d(x, (2, 3), (1, 2), (1, 0), (3, 2)), "maximum"),
    "max pool ceil": (lambda m, x: F.max_pool2d(x, (3, 2), (2, 5), (0, 1), ceil_mode=True), "maximum"),
    "max pool ceil in padding": (lambda m, x: F.max_pool2d(x, 2, 3, 1, ceil_mode=True), "maximum"),
    "average pool": (lambda m, x: F.avg_pool2d(m.activate(x), (2, 4), (1, 3), (1, 2)), "requantize"),
    "average pool divisor": (lambda m, x: F.avg_pool2d(x, 3, divisor_override=8), "requantize"),
    "average pool ceil": (lambda m, x: F.avg_pool2d(x, 2, ceil_mode=True), "requantize"),
    "adaptive pool": (lambda m, x: F.adaptive_avg_pool2d(m.activate(x), (4, 3)), "requantize"),
    "global pool": (lambda m, x: F.adaptive_avg_pool2d(m.activate(x[..., :8]), 1), "sum"),
    "spatial mean": (lambda m, x: m.activate(x[..., :8]).mean((-1, 2)), "sum"),
    "channel mean": (lambda m, x: m.activate(x).mean(1, keepdim=True), "sum"),
    "cat channels": (lambda m, x: torch.cat([m.convolve(x, padding="same").relu(), x, x], 1), "cat"),
    "cat width": (lambda m, x: torch.cat([m.activate(x), x], -1), "cat"),
    "views": (
        lambda m, x: F.dropout(m.convolve(x), training=False).view(2, -1)[:, 3:].unsqueeze(0),
        "reshape",
    ),
    "chunk": (lambda m, x: torch.add(*m.activate(x).chunk(2, 1)), "quantized_add_per_tensor"),
    "silu": (lambda m, x: F.silu(m.activate(x), inplace=True), "lookup_table"),
    "hardswish": (lambda m, x: F.hardswish(x), "lookup_table"),
    "gelu": (lambda m, x: F.gelu(x, approximate="tanh"), "lookup_table"),
    "composite activation": (lambda m, x: x * F.relu6(x + 3) / 8 + x, "lookup_table"),
    "gate": (
        lambda m, x: fake_quantize(x[:, :, :1, :1].sigmoid(), 2**-8, -128) * m.activate(x),
        "requantize",
    ),
}


@pytest.mark.parametrize("name", INTEGER_GRAPHS)
def test_computes_in_integers(name):
    function, operator = INTEGER_GRAPHS[name]
    lowered = lower_and_compare(lambda m, x: fake_quantize(function(m, x), 2**-3, -7, (-100, 120)))
    counts = count_operators(lowered)
    assert counts[operator] > 0
    assert counts["quantize"] == 1
    assert pt2e.get_float_operations(lowered) == []


def write_through_view(m, x):
    y = m.convolve(x)
    y.view(-1)[::3].zero_()
    return fake_quantize(y)


def write_with_live_alias(m, x):
    y = m.convolve(x)
    row = y[0]
    return fake_quantize(y.relu_()), row


def write_to_dequantized_input(m, x):
    x[:, 0].zero_()
    return m.convolve(x)


def use_result_twice(m, x):
    y = m.convolve(x).relu()
    return fake_quantize(y), y


FLOAT_GRAPHS = {
    "no integer form": lambda m, x: fake_quantize(m.activate(x).cumsum(1)).view(-1),
    "weight is not quantized": lambda m, x: F.conv2d(m.activate(x), m.data / 256),
    "input is not quantized": lambda m, x: m.convolve(x * 2),
    "per output channel": lambda m, x: F.conv2d(x, m.get_weight(8, 1, 1, axis=1)),
    "weight is not a constant": lambda m, x: F.conv2d(x, x),
    "bias is not a constant": lambda m, x: F.conv2d(x, m.get_weight(8, 1, 1), x[0, 0, :, 0]),
    "alpha": lambda m, x: fake_quantize(torch.add(x, m.activate(x), alpha=2)),
    "divisor varies": lambda m, x: fake_quantize(F.avg_pool2d(x, 2, 2, 1, count_include_pad=False)),
    "varies between windows": lambda m, x: fake_quantize(F.avg_pool2d(x, 4, 3, ceil_mode=True)),
    "does not divide": lambda m, x: fake_quantize(F.adaptive_avg_pool2d(x, (8, 8))),
    "no batch dimension": lambda m, x: fake_quantize(F.max_pool2d(x[0], 2)),
    "can be negative": lambda m, x: fake_quantize(x * x[:, :, :1, :1]),
    "modified in place": write_with_live_alias,
    "is modified in place": write_through_view,
    "its input is not quantized": write_to_dequantized_input,
    "used in float": use_result_twice,
}


@pytest.mark.parametrize("reason", FLOAT_GRAPHS)
def test_stays_in_float_and_reports_why(reason):
    assert reason in pt2e.format_float_operations(lower_and_compare(FLOAT_GRAPHS[reason]))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.convolve(x),
        lambda m, x: m.convolve(x).mT,
        lambda m, x: m.activate(x).as_strided((5, 5), (7, 2)).clone(),
        lambda m, x: (m.convolve(x) * 2).view(2, -1),
        lambda m, x: m.convolve(x.contiguous(memory_format=torch.channels_last)),
    ],
)
def test_float_results_keep_their_strides(function):
    assert count_operators(lower_and_compare(function))["quantized_conv2d"] == 1


def test_same_parameters_need_no_requantize_unless_the_range_narrows():
    assert "requantize" not in count_operators(lower_and_compare(lambda m, x: fake_quantize(x.flatten(1))))
    assert "requantize" in count_operators(lower_and_compare(lambda m, x: fake_quantize(x, bounds=(-9, 9))))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6(), nn.Conv2d(16, 16, 1)
        )
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 10))

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        y = self.block(x)
        y += x
        return self.head(y.relu_())


def make_quantizer(backend, is_dynamic=False, is_per_channel=True):
    if backend == "x86":
        config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
        return x86.X86InductorQuantizer().set_global(config)
    xnnpack = pytest.importorskip("executorch.backends.xnnpack.quantizer.xnnpack_quantizer")
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=is_per_channel, is_dynamic=is_dynamic)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def quantize_model(model, x, quantizer, **options):
    program = torch.export.export(model.eval(), (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    prepared = prepare_pt2e(program.module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared, **options)


@pytest.mark.parametrize(
    ("backend", "is_per_channel", "fold_quantize"),
    [("xnnpack", True, True), ("xnnpack", False, False), ("x86", True, True)],
)
def test_static_quantizers(backend, is_per_channel, fold_quantize):
    x = torch.randn(4, 3, 24, 24)
    quantizer = make_quantizer(backend, is_per_channel=is_per_channel)
    original = quantize_model(Classifier(), x, quantizer, fold_quantize=fold_quantize)
    lowered = pt2e.lower(original)
    assert mx.sqnr(original(x[:3]), lowered(x[:3])) > 40
    counts = count_operators(lowered)
    assert (counts["quantized_conv2d"], counts["quantized_linear"]) == (3, 1)
    assert not any(name.startswith("quantized_decomposed") for name in counts)
    assert all(tensor.dtype == torch.int8 for tensor in lowered.state_dict().values() if tensor.dim() > 1)
    float_operators = [operation.operator for operation in pt2e.get_float_operations(lowered)]
    if backend == "x86":  # This quantizer does not quantize the last sum, which only pooling uses.
        assert float_operators == ["aten.add.Tensor", "aten.relu.default", "aten.adaptive_avg_pool2d.default"]
    else:
        assert float_operators == []
        assert (counts["quantize"], counts["dequantize"], counts["permute"]) == (1, 1, 2)


@pytest.mark.parametrize("backend", ["xnnpack", "x86"])
def test_dynamic_quantizers(backend):
    x = torch.randn(4, 5, 32)
    model = nn.Sequential(nn.Linear(32, 16, bias=False), nn.GELU(), nn.Linear(16, 8))
    original = quantize_model(model, x, make_quantizer(backend, is_dynamic=True))
    lowered = pt2e.lower(original)
    assert count_operators(lowered)["quantized_linear"] == 2
    assert mx.sqnr(original(5 * x), lowered(5 * x)) > 50
    assert [(operation.module, operation.operator) for operation in pt2e.get_float_operations(lowered)] == [
        ("1", "aten.gelu.default")
    ]


@pytest.mark.parametrize("infinity", [float("inf"), -float("inf")])
def test_dynamic_quantization_propagates_an_infinity(infinity):
    x = torch.randn(4, 32)
    original = quantize_model(nn.Sequential(nn.Linear(32, 8)), x, make_quantizer("x86", is_dynamic=True))
    x[0, 0] = infinity
    assert not original(x).isfinite().any()
    assert not pt2e.lower(original)(x).isfinite().any()


def test_rejects_other_modules():
    with pytest.raises(TypeError, match="graph_module"):
        pt2e.lower(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="result of lower"):
        pt2e.get_float_operations(torch.fx.symbolic_trace(nn.ReLU()))


@pytest.mark.parametrize("residual_gain", [1, 30])
def test_x86_residual_adds_stay_in_integers(residual_gain):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Conv2d(8, 8, 3, padding=1)
            self.second = nn.Conv2d(8, 4, 1)

        def forward(self, x):
            return self.second(torch.relu(self.first(x) + x))

    model = Residual().eval()
    x = torch.randn(2, 8, 9, 9)
    model.first.weight.data.mul_(residual_gain)
    original = quantize_model(model, x, make_quantizer("x86"))
    lowered = pt2e.lower(original)
    assert not pt2e.get_float_operations(lowered)
    assert count_operators(lowered)["quantized_add_per_tensor"] == 1
    for input in (x, 3 * x):
        assert mx.sqnr(original(input), lowered(input)) > 50


@pytest.mark.parametrize("transform", [pt2e.lower, pt2e.rewrite])
def test_result_saves_and_loads(transform):
    x = torch.randn(4, 32)
    transformed = transform(quantize_model(nn.Sequential(nn.Linear(32, 8)), x, make_quantizer("x86")))
    assert torch.equal(save_and_load(transformed)(x[:1]), transformed(x[:1]))


class Guarded(nn.Module):
    def forward(self, x, others, *, mode):
        y = others["x"]
        z = others["z"][0]
        resized = F.interpolate(fake_quantize(x)[None], scale_factor=0.7)
        return resized.sum() + y[1::2] + z.sum() if resized.shape[-1] % 4 else x


@pytest.mark.parametrize("is_loaded", [False, True], ids=["exported", "loaded"])
def test_result_checks_inputs_as_the_guard_module_does(is_loaded, tmp_path):
    def make_arguments(x=(4, 8), y=9, z=4, mode="x"):
        return {"x": torch.ones(x), "others": {"x": torch.ones(y), "z": [torch.ones(z)]}, "mode": mode}

    rows = torch.export.Dim("rows", min=3, max=9)
    shapes = {0: rows, 1: torch.export.Dim.AUTO}, {"x": {0: 2 * rows + 1}, "z": [{0: rows}]}, None
    program = torch.export.export(Guarded(), (), make_arguments(), dynamic_shapes=shapes)
    if is_loaded:
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    original = program.module()
    lowered = save_and_load(pt2e.lower(original))
    valid = make_arguments((5, 10), 11, 5)
    for module in (lowered, torch.compile(lowered, fullgraph=True, backend="eager", dynamic=True)):
        assert torch.equal(module(**valid), original(**valid))
    sizes = [{"x": (2, 8), "y": 5, "z": 2}, {"x": (10, 8), "y": 21, "z": 10}, {"x": (4, 12)}, {"y": 8}]
    for changes in [*sizes, {"z": 5}, {"mode": "mean"}]:
        for module in (original, lowered):
            with pytest.raises(AssertionError, match="Guard failed"):
                module(**make_arguments(**changes))
