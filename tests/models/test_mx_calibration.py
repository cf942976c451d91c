"""`convert(..., calibration=...)`."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_qops import cast_from_block_scaled, mx
from torch_qops.formats import FORMATS, WEIGHT_FORMATS
from torch_qops.mx import _calibration, _hessians

from .weight_readers import Reader

pytestmark = pytest.mark.filterwarnings("error:.*rounded to nearest")


def calibrate(model, batches, weights="mxfp4", **options):
    return mx.convert(model, weights, "mxint8", calibration=batches, progress=False, **options)


def make_correlated(*shape):
    """Inputs close to a subspace of rank 4, where GPTQ can cancel most of the error."""
    return torch.randn(*shape[:-1], 4) @ torch.randn(4, shape[-1]) + 0.05 * torch.randn(shape)


def make_mlp(depth=2):
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(depth)))


def assert_states_equal(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
@pytest.mark.parametrize("channel_count", [40, 160])
def test_output_error_decreases_on_unseen_inputs(format, channel_count):
    layer = nn.Linear(channel_count, 48, bias=False)
    calibration, x = make_correlated(512, channel_count).chunk(2)
    nearest, calibrated = mx.convert(layer, format, "mxint8"), calibrate(layer, calibration, format)
    before, after = (mx.sqnr(layer(x), x @ model.weight.dequantize().T) for model in (nearest, calibrated))
    assert after > before + 6
    padded = cast_from_block_scaled(calibrated.weight_data, calibrated.weight_scale, format)
    assert not padded[:, channel_count:].any()
    nearest.load_state_dict(calibrated.state_dict())
    assert torch.equal(nearest(x), calibrated(x))


def test_result_matches_the_inverse_hessian_form_of_gptq():
    layer = nn.Linear(160, 16)
    x = make_correlated(400, 160) + torch.randn(400, 160)
    converted = calibrate(layer, x)
    scales = (2.0 ** (converted.weight_scale.double() - 127)).repeat_interleave(32, 1)
    hessian = x.double().T @ x.double()
    order = hessian.diagonal().argsort(descending=True)
    diagonal = hessian.diagonal()
    damping = 0.2 * diagonal + 0.01 * diagonal.mean() + 160 / 400 * diagonal.median()
    inverse = (hessian + torch.diag(damping)).inverse()
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    expected = layer.weight.detach().double()
    for column in order:
        values = expected[:, column]
        candidates = scales[:, column, None] * torch.cat([grid, -grid])
        rounded = candidates.gather(1, (candidates - values[:, None]).abs().argmin(1, keepdim=True))[:, 0]
        update = inverse[column] / inverse[column, column]
        expected -= torch.outer(values - rounded, update)
        inverse -= torch.outer(inverse[:, column], update)
    # A near tie may round differently in float32, which changes the rest of that row.
    assert ((converted.weight.dequantize() - expected).abs().amax(1) < 1e-6).sum() >= 15


def test_few_rows_do_not_increase_the_error_on_other_inputs():
    layer = nn.Linear(256, 64, bias=False)
    nn.init.normal_(layer.weight)
    actual = calibrate(layer, torch.randn(32, 256)).weight.dequantize()
    assert (
        mx.sqnr(layer.weight, actual) > mx.sqnr(layer.weight, mx.fake_quantize(layer.weight, "mxfp4")) - 0.3
    )


def test_scale_search_clips_a_weight_whose_input_is_negligible():
    layer = nn.Linear(32, 1, bias=False)
    layer.weight.data.fill_(0.25)[0, 0] = 6
    calibrated = calibrate(layer, torch.eye(32)[1:].repeat(16, 1))
    assert calibrated.weight.dequantize()[0].tolist() == [3] + [0.25] * 31
    assert calibrate(layer, torch.eye(32)).weight.dequantize()[0, 0] == 6


def test_nvfp4_scale_search_maps_a_block_maximum_to_4():
    layer = nn.Linear(32, 1, bias=False)
    layer.weight.data = torch.tensor([[4.0] + [3.0] * 15 + [10.5] * 16])
    assert not torch.equal(mx.convert(layer, "nvfp4").weight.dequantize(), layer.weight)
    assert torch.equal(calibrate(layer, torch.eye(32), "nvfp4").weight.dequantize(), layer.weight)


@pytest.mark.parametrize(
    ("layer_type", "options", "shape"),
    [
        (nn.Conv2d, {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2)}, (3, 40, 7, 6)),
        (nn.Conv2d, {"kernel_size": 2, "dilation": (1, 2), "padding": "same", "groups": 2}, (2, 40, 6, 5)),
        (nn.Conv2d, {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, (40, 6, 5)),
        (nn.Conv1d, {"kernel_size": 3, "stride": 2, "dilation": 2, "padding": 1, "groups": 2}, (3, 40, 17)),
    ],
)
@pytest.mark.parametrize("max_patch_elements", [500, 2**23])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolution_hessian_gives_the_output_energy(
    monkeypatch, layer_type, options, shape, max_patch_elements
):
    monkeypatch.setattr(_hessians, "_MAX_PATCH_ELEMENTS", max_patch_elements)
    layer, x = layer_type(40, 8, bias=False, **options), torch.randn(shape)
    with _hessians.HessianRecorder([layer.weight], [], 2**30) as recorder:
        output = layer(x)
    expected = output.movedim(1 - layer.weight.dim(), 0).flatten(1).square().sum(1)
    rows = layer.weight.movedim(1, -1).flatten(1)
    (hessians,) = recorder.hessians.values()
    actual = [
        (rows[outputs] @ hessian.matrix * rows[outputs]).sum(1) for outputs, hessian in hessians.items()
    ]
    torch.testing.assert_close(torch.cat(actual), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_grouped_convolution_error_decreases(memory_format, format):
    layer = nn.Conv2d(80, 16, 3, groups=2, bias=False).to(memory_format=memory_format)
    calibration, x = make_correlated(8, 12, 12, 80).movedim(-1, 1).chunk(2)
    nearest = mx.convert(layer, format, "mxint8")
    assert mx.sqnr(layer(x), calibrate(layer, calibration, format)(x)) > mx.sqnr(layer(x), nearest(x)) + 6


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: layer(input=x),
        lambda layer, x: F.linear(input=x, weight=layer.weight.data),
        lambda layer, x: x @ layer.weight.T,
        lambda layer, x: layer.weight @ x.T,
        lambda layer, x: torch.mm(x, mat2=layer.weight.t()),
        lambda layer, x: torch.addmm(layer.bias, x, layer.weight.T),
        lambda layer, x: [F.linear(x, part) for part in layer.weight.chunk(2)],
        lambda layer, x: [
            layer(x[:50]),
            F.linear(x[50:], layer.weight[:16]),
            F.linear(x[50:], layer.weight[16:]),
        ],
        lambda layer, x: layer(torch.nested.as_nested_tensor([x], layout=torch.jagged)),
    ],
)
def test_direct_use_of_the_weight_is_calibrated(function):
    layer, x = nn.Linear(64, 32), make_correlated(100, 64)
    assert_states_equal(calibrate(Reader(layer, function), x).layer, calibrate(layer, x))


def test_transformers_conv1d_matches_linear():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 64)
    linear, x = nn.Linear(64, 48), make_correlated(2, 50, 64)
    linear.weight.data = conv1d.weight.data.T.clone()
    expected = calibrate(linear, x).weight.dequantize().T
    assert torch.equal(calibrate(conv1d, x).weight.dequantize(), expected)
    assert torch.equal(calibrate(conv1d, x, trainable=True).weight, expected)


@pytest.mark.parametrize("key_size", [64, 32])
def test_attention_projections_use_their_own_inputs(key_size):
    attention = nn.MultiheadAttention(64, 2, kdim=key_size, vdim=key_size)
    query, memory = make_correlated(50, 1, 64), make_correlated(60, 1, key_size)
    converted = calibrate(attention, (query, memory, memory))

    def get_projections(module):
        if key_size == 64:
            return module.in_proj_weight.chunk(3)
        return module.q_proj_weight, module.k_proj_weight, module.v_proj_weight

    for x, weight, actual in zip(
        (query, memory, memory), *map(get_projections, (attention, converted)), strict=True
    ):
        linear = nn.Linear(weight.shape[1], 64)
        linear.weight.data = weight.detach()
        assert torch.equal(actual.dequantize(), calibrate(linear, x).weight.dequantize())


def test_fused_encoder_path_does_not_hide_layers():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1).eval()
    batch = {"src": make_correlated(2, 30, 64), "src_key_padding_mask": torch.arange(30).expand(2, 30) > 27}
    calibrated, nearest = calibrate(encoder, batch).state_dict(), mx.convert(encoder, "mxfp4").state_dict()
    assert [torch.equal(calibrated[key], nearest[key]) for key in nearest if "_data" in key] == [False] * 4


def test_embedding_and_tied_head_are_rounded_to_nearest():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 50))
    model[2].weight = model[0].weight
    converted = calibrate(model, torch.arange(10))
    assert converted[2].weight_data is converted[0].weight_data
    assert torch.equal(converted[2].weight.dequantize(), mx.fake_quantize(model[0].weight, "mxint8"))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_tied_layers_share_one_hessian_and_one_result(format):
    model, x = make_mlp(), make_correlated(100, 64)
    model[1].weight = model[0].weight
    converted = calibrate(model, x, format)
    assert converted[0].weight_data is converted[1].weight_data
    assert len(list(converted.buffers())) == len(list(converted[0].buffers())) + 1  # The second header.
    assert_states_equal(converted[0], calibrate(model[0], [x, model[0](x)], format))


def test_parameters_that_share_memory_keep_their_formats():
    model = make_mlp()
    model[1].weight.data = model[0].weight.data
    converted = calibrate(model, torch.randn(100, 64), overrides={"1": "mxint8"})
    assert mx.sqnr(model[1].weight, converted[1].weight.dequantize()) > 35


def test_singular_hessian():
    layer = nn.Linear(32, 4, bias=False)
    nn.init.ones_(layer.weight)
    x = torch.ones(1, 32)
    x[0, 0] = 0
    converted = calibrate(layer, x)
    assert torch.equal(converted.weight.dequantize(), layer.weight)
    assert converted(x).tolist() == [[31] * 4]


def test_nonfinite_rows_are_ignored():
    layer, x = nn.Linear(64, 8), make_correlated(100, 64)
    invalid = torch.randn(3, 64)
    invalid[:, 5] = torch.tensor([torch.nan, torch.inf, 1e30])
    assert_states_equal(calibrate(layer, torch.cat([invalid, x])), calibrate(layer, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: x,
        lambda layer, x: layer(x[:0]),
        lambda layer, x: layer(x * 0),
        lambda layer, x: layer(x * 2e-23),
        lambda layer, x: layer(x * torch.nan),
    ],
)
def test_layer_without_usable_inputs_is_rounded_to_nearest(function):
    model = nn.Sequential(nn.Linear(64, 64), Reader(nn.Linear(64, 8), function))
    with pytest.warns(
        UserWarning, match=r"1 of 2 weights are rounded to nearest.*: 1\.layer\.weight$"
    ) as record:
        converted = calibrate(model, torch.randn(9, 64))
    assert record[0].filename == __file__
    assert_states_equal(converted[1], mx.convert(model[1], "mxfp4", "mxint8"))


def test_nonfinite_weight_is_rounded_to_nearest():
    layer = nn.Linear(64, 8)
    layer.weight.data[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="rounded to nearest"):
        assert_states_equal(calibrate(layer, torch.randn(9, 64)), mx.convert(layer, "mxfp4", "mxint8"))


@pytest.mark.parametrize(("max_hessian_count", "pass_count"), [(0, 5), (2, 3), (5, 1)])
def test_hessians_stay_within_the_memory_budget(monkeypatch, max_hessian_count, pass_count):
    model, batches = make_mlp(5), list(make_correlated(2, 50, 64))
    expected = calibrate(model, batches)
    live_hessians, live_counts = weakref.WeakValueDictionary(), []

    class TrackingRecorder(_hessians.HessianRecorder):
        def __exit__(self, *args):
            super().__exit__(*args)
            live_hessians.update({id(h): h for ranges in self.hessians.values() for h in ranges.values()})
            live_counts.append(len(live_hessians))

    monkeypatch.setattr(_calibration, "HessianRecorder", TrackingRecorder)
    monkeypatch.setattr(_calibration, "MAX_HESSIAN_BYTES", max_hessian_count * 64 * 64 * 4)
    assert_states_equal(calibrate(model, iter(batches)), expected)
    assert max(live_counts) == max(max_hessian_count, 1)
    assert len(live_counts) == pass_count * len(batches)


class StatefulModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 8))
        self.total = nn.Buffer(torch.zeros(()))
        self.call_count = 0

    def forward(self, x):
        assert not self.body[1].training
        self.total += torch.rand(())
        self.call_count += 1
        return self.body(x.mul_(2))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_model_state_is_preserved(inplace, fails):
    model, x = StatefulModel(), torch.randn(20, 64)
    model.body[2].eval()
    handle = model.body[0].register_forward_hook(lambda *args: None)
    original, original_x, rng_state = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    if fails:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            calibrate(model, [x, x[:, :5]], inplace=inplace)
    else:
        converted = calibrate(model, x, inplace=inplace)
        assert (converted is model) == inplace
        assert (converted.call_count, converted.total, converted.training) == (0, 0, True)
        assert_states_equal(converted.body[1], original.body[1])
    assert_states_equal(model, calibrate(original, x) if inplace and not fails else original)
    assert [m.training for m in model.modules()] == [m.training for m in original.modules()]
    assert model.call_count == 0
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.equal(x, original_x)
    assert len(model.body[0]._forward_hooks) == 1
    handle.remove()
    assert not model.body[0]._forward_hooks


def test_model_that_modifies_its_weight_is_rejected():
    model = Reader(nn.Linear(64, 8), lambda layer, x: layer.weight.data.div_(2))
    original = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="modifies a weight in place, with div_"):
        calibrate(model, torch.randn(2, 64))
    assert_states_equal(model, original)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_trainable_model_starts_from_the_calibrated_weights(format, dtype):
    model, x = make_mlp().to(dtype), make_correlated(100, 64).to(dtype)
    original = copy.deepcopy(model)
    student = calibrate(model, x, format, trainable=True)
    expected = calibrate(model, x, format)(x)
    assert torch.equal(student(x), expected)
    assert torch.equal(mx.convert(student)(x), expected)
    student(x).sum().backward()
    assert student[0].weight.grad.any()
    assert_states_equal(model, original)


def test_trainable_nvfp4_weights_survive_the_next_cast():
    layer = nn.Linear(72, 48, bias=False)
    layer.weight.data[0, :16] = 0
    calibration, x = make_correlated(512, 72).chunk(2)
    student = calibrate(layer, calibration, "nvfp4", trainable=True)
    torch.testing.assert_close(mx.convert(student).weight.dequantize(), student.weight, rtol=1e-6, atol=0)
    assert mx.sqnr(layer(x), student(x)) > mx.sqnr(layer(x), mx.convert(layer, "nvfp4")(x)) + 5


def test_inplace_trainable_keeps_the_parameter_objects():
    model, x = make_mlp(), make_correlated(100, 64)
    weight, expected = model[0].weight, calibrate(model, x)[0].weight.dequantize()
    assert calibrate(model, x, trainable=True, inplace=True)[0].weight is weight
    assert torch.equal(weight, expected)


def test_freezing_with_calibration_uses_the_float_weights():
    model, x = nn.TransformerEncoderLayer(64, 2, 64), make_correlated(50, 2, 64)
    student = mx.convert(model, "mxfp4", "mxint8", trainable=True)
    assert_states_equal(mx.convert(student, calibration=x, progress=False), calibrate(model, x))


def test_inference_mode_and_autocast():
    layer, x = nn.Linear(64, 8), make_correlated(100, 64)
    with torch.inference_mode(), torch.autocast("cpu"):
        converted = calibrate(copy.deepcopy(layer), x.clone())
    assert_states_equal(converted, calibrate(layer, x))


def test_progress_bar(capsys):
    calibrate(make_mlp(), torch.randn(2, 64))
    assert not capsys.readouterr().err
    mx.convert(make_mlp(), calibration=torch.randn(2, 64))
    assert "calibrate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "calibration", "error", "message"),
    [
        (make_mlp(), [], ValueError, "expected calibration not to be empty"),
        (make_mlp(), 3, TypeError, "expected calibration to hold tensors, tuples or dicts, got int"),
        (make_mlp(), ["text"], TypeError, "expected calibration to hold .* got str"),
        (make_mlp().to("meta"), torch.ones(64), ValueError, "0.weight to be on the CPU for calibration"),
        (nn.Embedding(4, 64), torch.arange(4), ValueError, "calibration has no effect"),
        (calibrate(make_mlp(), torch.ones(64)), torch.ones(64), ValueError, "calibration has no effect"),
    ],
)
def test_invalid_calibration(model, calibration, error, message):
    types = [type(module) for module in model.modules()]
    with pytest.raises(error, match=message):
        calibrate(model, calibration, inplace=True)
    assert [type(module) for module in model.modules()] == types


def test_compare_takes_calibration_and_format_pairs():
    model = make_mlp()
    calibration, x = make_correlated(200, 64).chunk(2)
    formats = ["mxfp4", ("mxfp4", "mxint8")]
    results = mx.compare(model, x, formats, calibration=iter([calibration]), progress=False).formats
    assert list(results) == ["mxfp4", "mxfp4/mxint8"]
    assert results["mxfp4/mxint8"].sqnr == pytest.approx(mx.sqnr(model(x), calibrate(model, calibration)(x)))
    assert results["mxfp4"].sqnr < results["mxfp4/mxint8"].sqnr - 6
    with pytest.raises(ValueError, match=r"each of formats .* got 'int8'"):
        mx.compare(model, x, [("mxfp4", "int8")])
