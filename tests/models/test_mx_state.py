import copy
import io
import pickle
import pickletools

import pytest
import safetensors.torch
import torch
from torch import nn

from torch_qops import mx

from .weight_readers import READERS, make_ones

INPUT = torch.randn(2, 40, 4, 4, generator=torch.Generator().manual_seed(0))


def make_float_model():
    layers = nn.Conv2d(40, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    return nn.Sequential(*layers).eval()


def make_converted_model(weights="mxfp4", **options):
    return mx.convert(make_float_model(), weights, **options)


def get_mx_bytes(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers() if "weight_" in name}


@pytest.mark.parametrize(
    "cast",
    [
        nn.Module.half,
        nn.Module.float,
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.float16),
        lambda model: model.to(memory_format=torch.channels_last),
    ],
)
def test_casting_the_model_preserves_the_bytes(cast):
    model = make_converted_model()
    before = get_mx_bytes(model)
    torch.testing.assert_close(get_mx_bytes(cast(model)), before, rtol=0, atol=0, check_stride=True)
    dtype = model[0].bias.dtype
    assert model(INPUT.to(dtype)).dtype == model[0].weight.dtype == dtype


def load_into_new_model(state, **options):
    model = make_converted_model()
    model.load_state_dict(state, **options)
    return model


def round_trip_torch_save(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return load_into_new_model(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@pytest.mark.parametrize(
    "round_trip",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        round_trip_torch_save,
        lambda model: load_into_new_model(safetensors.torch.load(safetensors.torch.save(model.state_dict()))),
        lambda model: load_into_new_model(model.state_dict(), assign=True),
    ],
)
def test_round_trips(round_trip):
    model = make_converted_model()
    assert torch.equal(round_trip(model)(INPUT), model(INPUT))


def test_native_dtypes_load_as_their_bytes():
    model = make_converted_model()
    native = {"weight_scale": torch.float8_e8m0fnu, "weight_data": torch.float4_e2m1fn_x2}
    state = {key: t.view(native.get(key[2:], t.dtype)) for key, t in model.state_dict().items()}
    torch.testing.assert_close(get_mx_bytes(load_into_new_model(state)), get_mx_bytes(model), rtol=0, atol=0)


def test_new_weights_are_used_after_a_first_call():
    model, other = make_converted_model(), make_converted_model()
    model(INPUT)
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(INPUT), other(INPUT))


def test_a_trainable_layer_uses_its_edited_weight():
    model = make_converted_model(trainable=True)
    model(INPUT)
    model[4].weight.data.zero_()
    assert torch.equal(model(INPUT), model[4].bias.expand(2, 5))


def make_edited_state_dict(key, edit):
    state = make_converted_model("mxfp8_e4m3").state_dict()
    if (value := edit(state.pop(key))) is not None:
        state[key] = value
    return state


@pytest.mark.parametrize(
    ("make_state", "message"),
    [
        (lambda: make_converted_model("mxfp8_e5m2").state_dict(), "got 'mxfp8_e5m2"),
        (lambda: make_converted_model("mxfp8_e4m3", overrides={"4": "mxint8"}).state_dict(), "4.mx_header"),
        (lambda: make_converted_model("mxfp8_e4m3", activations="mxfp4").state_dict(), "activation format"),
        (
            lambda: make_edited_state_dict("4.mx_header", lambda t: t.new_empty(0, 3, *t.shape[2:])),
            "of version 2",
        ),
        (lambda: make_edited_state_dict("4.weight_scale", lambda t: None), "no 4.weight_scale"),
        (lambda: make_edited_state_dict("4.bias", lambda t: t[1:]), r"4\.bias to have shape \[5\]"),
        (lambda: make_edited_state_dict("4.weight_data", lambda t: t[1:]), r"4\.weight_data to have shape"),
        (lambda: make_edited_state_dict("4.mx_header", lambda t: None), "no 4.mx_header"),
        (
            lambda: make_edited_state_dict("4.weight_data", lambda t: t.view(torch.float8_e5m2)),
            "got dtype torch.float8_e5m2",
        ),
        (lambda: make_edited_state_dict("4.weight_scale", torch.Tensor.float), "got dtype torch.float32"),
        (lambda: make_float_model().state_dict(), "float 0.weight"),
    ],
)
def test_another_format_is_rejected_and_nothing_is_loaded(make_state, message):
    model = make_converted_model("mxfp8_e4m3")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(make_state(), strict=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_padding_does_not_hide_a_channel_mismatch():
    narrow, wide = (mx.convert(nn.Linear(width, 8), "mxfp4") for width in (40, 64))
    with pytest.raises(RuntimeError, match="tosa 40', got 'mxfp4 mxfp4 tosa 64'"):
        narrow.load_state_dict(wide.state_dict())


def test_a_single_layer_rejects_another_format():
    layer = nn.Linear(32, 4)
    with pytest.raises(RuntimeError, match="mxfp6_e3m2"):
        mx.Linear(layer, "mxfp6_e2m3").load_state_dict(mx.Linear(layer, "mxfp6_e3m2").state_dict())


def test_functional_call_takes_the_state_dict_and_checks_its_format():
    model, x = mx.convert(make_ones(), "mxfp8_e4m3"), torch.ones(32)
    assert torch.func.functional_call(model, model.state_dict(), x, strict=True).item() == 32
    with pytest.raises(RuntimeError, match="mxfp8_e5m2"):
        torch.func.functional_call(model, mx.convert(make_ones(), "mxfp8_e5m2").state_dict(), x, strict=True)


def test_a_trainable_model_takes_a_float_state_dict():
    model, student = make_float_model(), make_converted_model(trainable=True)
    student.load_state_dict(model.state_dict())
    assert torch.equal(student(INPUT), mx.convert(model, "mxfp4")(INPUT))


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("reader", ["conv1d", "subclass with matmul", "encoder layer"])
def test_pickles_name_only_public_paths(reader, trainable):
    model, x = mx.convert(READERS[reader]().eval(), trainable=trainable), torch.randn(2, 40, 40)
    data = pickle.dumps(model)
    strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {string for string in strings if "torch_qops" in string} == {"torch_qops.mx"}
    assert torch.equal(pickle.loads(data)(x), model(x))


def test_a_header_without_its_bytes_loads_nothing():
    model, state = make_converted_model(), make_converted_model().state_dict()
    expected = model(INPUT)
    del state["4.weight_data"], state["4.weight_scale"]
    with pytest.raises(RuntimeError, match=r"no 4\.weight_data"):
        model.load_state_dict(state)
    assert torch.equal(model(INPUT), expected)


class DoubledLinear(mx.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_subclass_of_an_mx_layer_keeps_its_class(duplicate):
    layer = DoubledLinear(nn.Linear(32, 4), "mxint8")
    x = torch.randn(2, 32)
    assert type(duplicate(layer)) is DoubledLinear
    assert torch.equal(duplicate(layer)(x), layer(x))
