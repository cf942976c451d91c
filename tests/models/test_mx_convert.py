import copy
import functools
import threading
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from torch_qops import mx

from .weight_readers import make_ones


def get_layer_notes(model):
    return {layer.name: layer.note for layer in mx.summary(model, verbose=False).layers}


def get_layer_formats(model):
    return {layer.name: layer.weights for layer in mx.summary(model, verbose=False).layers}


def make_mlp(depth=2):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(depth)))


def test_returns_a_copy_of_the_same_class():
    class Model(nn.Sequential):
        labels = ("cat", "dog")

    model = Model(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32)).eval()
    model[0].gain = 2
    before = copy.deepcopy(model.state_dict())
    converted = mx.convert(model, "mxfp4")
    assert (type(converted), type(converted[0]), converted[0].gain) == (Model, mx.Conv2d, 2)
    assert not any(module.training for module in converted.modules())
    assert converted[0].weight.shape == model[0].weight.shape
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"])
@pytest.mark.parametrize("shape", [(2, 40, 6, 7), (40, 6, 7)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_every_padding_mode(mode, padding, shape):
    layer, x = nn.Conv2d(40, 4, (3, 4), padding=padding, padding_mode=mode), torch.randn(shape)
    actual = mx.convert(layer, "mxfp4")(x)
    layer.weight.data = mx.fake_quantize(layer.weight.data, "mxfp4", 1)
    torch.testing.assert_close(actual, layer(mx.fake_quantize(x, "mxfp4", -3)), rtol=1e-4, atol=1e-4)


def test_editing_the_stride_takes_effect():
    layer = mx.convert(nn.Conv2d(32, 4, 1), "mxfp4")
    layer.stride = (2, 2)
    assert layer(torch.ones(1, 32, 4, 4)).shape == (1, 4, 2, 2)


def test_a_shared_layer_stays_shared():
    layer = nn.Linear(32, 32)
    converted = mx.convert(nn.Sequential(layer, nn.ReLU(), layer), "mxfp4", overrides={"2": "mxint8"})
    assert converted[0] is converted[2]
    assert converted[0].recipe.weights == "mxint8"


def test_layers_are_also_replaced_in_plain_lists_and_closures():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = make_mlp()
            self.steps = [self.first, lambda x: self.second(x)]

        def forward(self, x):
            return self.steps[1](self.steps[0](x))

    model, x = Model(), torch.randn(2, 32)
    converted = mx.convert(model, "mxfp4")
    assert torch.equal(converted(x), mx.Linear(model.second, "mxfp4")(mx.Linear(model.first, "mxfp4")(x)))
    assert torch.equal(model(x), model.second(model.first(x)))


def test_overrides_apply_inside_modules_and_the_first_wins():
    model = nn.ModuleDict(
        {"body": make_mlp(), "head": make_mlp(), "thin": nn.Linear(8, 8), "thin2": nn.Linear(8, 8)}
    )
    overrides = {"body.0": None, "b*": "mxint8", "thin": "mxfp4"}
    assert get_layer_formats(mx.convert(model, "mxfp4", overrides=overrides)) == {
        "body.0": "float32",
        "body.1": "mxint8",
        "head.0": "mxfp4",
        "head.1": "mxfp4",
        "thin": "mxfp4",
        "thin2": "float32",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "fp4"}, "weights to be one of"),
        ({"activations": "int8"}, "activations"),
        ({"scale_rule": "nearest"}, "scale_rule"),
        ({"overrides": {"0": "fp4"}}, r"overrides\['0'\]"),
        ({"overrides": {"0": ("mxfp4", "fp8")}}, r"activations of overrides\['0'\]"),
        ({"overrides": {"haed": None}}, "'haed' in overrides matches"),
        ({"overrides": {"*": None, "1": "mxint8"}}, "'1' in overrides has no effect"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        mx.convert(make_mlp(), **{"weights": "mxfp4", **arguments})


def test_an_override_can_be_a_pair():
    converted = mx.convert(
        make_mlp(), "mxfp4", "mxint8", overrides={"0": ("mxfp6_e2m3", "mxfp8_e5m2"), "1": "mxfp4"}
    )
    assert [layer.recipe[:2] for layer in converted] == [("mxfp6_e2m3", "mxfp8_e5m2"), ("mxfp4", "mxint8")]


def test_an_override_never_converts_a_depthwise_layer():
    block = nn.Sequential(nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3, groups=32), nn.Conv2d(32, 32, 1))
    model = nn.ModuleDict({"block": block})
    assert list(get_layer_formats(mx.convert(model, overrides={"block": "mxfp4"})).values()) == [
        "float32",
        "float32",
        "mxfp4",
    ]
    with pytest.raises(ValueError, match=r"no effect: block\.1 stays in float: under 16"):
        mx.convert(model, overrides={"block.1": "mxfp4"})


def make_tied_model():
    model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 40), nn.Linear(40, 50, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("weights", "overrides", "expected"),
    [
        ("mxfp4", None, "mxint8"),
        ("mxfp8_e4m3", None, "mxfp8_e4m3"),
        ("mxint8", {"2": "mxfp4"}, "mxfp4"),
        ("mxint8", {"0": None}, "float32"),
    ],
)
def test_a_tied_head_is_stored_once(weights, overrides, expected):
    model, tokens = make_tied_model(), torch.arange(50)
    converted = mx.convert(model, weights, overrides=overrides)
    assert get_layer_formats(converted) == {"0": expected, "1": weights, "2": expected}
    assert mx.summary(converted, verbose=False).layers[2].nbytes == 0
    rounded = model[0].weight if expected == "float32" else mx.fake_quantize(model[0].weight, expected)
    assert torch.equal(converted[0](tokens), rounded)


def make_tied_to_unknown_layer():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.ConvTranspose2d(32, 32, 1))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: prune.l1_unstructured(nn.Linear(32, 32), "weight", 0.5), "a hook computes"),
        (lambda: parametrizations.weight_norm(nn.Linear(32, 32)), "parametrized"),
        (make_tied_to_unknown_layer, "tied"),
        (lambda: nn.ConvTranspose2d(32, 32, 1), "no MX counterpart"),
        (lambda: nn.Conv2d(2, 2, 3), "under 16 input channels"),
        (lambda: nn.Linear(32, 32).double(), "float64"),
        (lambda: nn.Embedding(32, 32, max_norm=1), "max_norm"),
    ],
)
def test_what_cannot_be_converted_stays_in_float_with_a_reason(make, reason):
    converted = mx.convert(nn.Sequential(make(), nn.Linear(32, 32)))
    *float_notes, last_note = get_layer_notes(converted).values()
    assert float_notes and all(reason in note for note in float_notes)
    assert last_note == ""
    with pytest.raises(ValueError, match=f"no layer that can be converted: .*{reason}"):
        mx.convert(make())


def test_overrides_may_ask_for_nothing_to_be_converted():
    assert set(get_layer_formats(mx.convert(make_mlp(), overrides={"*": None})).values()) == {"float32"}


def test_hooks_are_preserved():
    layer, x = nn.Linear(32, 32), torch.randn(32)
    expected = -mx.convert(layer)(x)
    layer.register_forward_hook(lambda module, args, output: -output)
    assert torch.equal(mx.convert(layer)(x), expected)


def test_batch_norm_is_not_folded():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32)).eval()
    model[1].running_mean.normal_()
    converted, x = mx.convert(model), torch.randn(2, 32, 4, 4)
    assert mx.sqnr(model[0](x), converted[0](x)) > 35
    assert mx.sqnr(model(x), converted(x)) > 35


def test_conversion_runs_no_model_code_and_changes_no_global_state():
    class Model(nn.Sequential):
        def forward(self, x):
            raise AssertionError("convert called forward")

    model = Model(*make_mlp(20))
    methods, random_state = dict(vars(nn.Module)), torch.get_rng_state()
    results = []
    threads = [threading.Thread(target=lambda: results.append(mx.convert(model))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(get_layer_formats(result).values()) for result in results] == [{"mxint8"}] * 4
    assert dict(vars(nn.Module)) == methods
    assert torch.equal(torch.get_rng_state(), random_state)


def test_inplace_frees_the_float_weights_and_keeps_references():
    model = make_mlp()
    layer, weight = model[0], weakref.ref(model[0].weight)
    with pytest.raises(ValueError, match="no effect"):
        mx.convert(model, overrides={"*": "mxfp4", "1": None}, inplace=True)
    assert type(layer) is nn.Linear
    assert mx.convert(model, inplace=True) is model
    assert type(layer) is mx.Linear
    assert weight() is None


def test_a_model_converted_under_inference_mode_has_gradients_outside_it():
    with torch.inference_mode():
        model = mx.convert(make_ones())
    x = torch.ones(32, requires_grad=True)
    model(x).backward()
    assert x.grad.unique().tolist() == [1]


def test_autocast_gives_its_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        y = mx.convert(make_ones())(torch.ones(32))
    assert (y.dtype, y.item()) == (torch.bfloat16, 32)


def test_a_frozen_layer_saves_no_input():
    layer, leaf = mx.convert(nn.Linear(32, 32)), torch.randn(32, requires_grad=True)
    x = leaf.clone()
    x += layer(x)
    x.sum().backward()
    torch.testing.assert_close(leaf.grad, 1 + layer.weight.sum(0))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested_input(layout):
    layer, items = mx.convert(nn.Linear(32, 32)), [torch.randn(2, 32), torch.randn(5, 32)]
    x = torch.nested.nested_tensor(items, layout=layout)
    torch.testing.assert_close((x + layer(x)).unbind(), [item + layer(item) for item in items])


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("trainable", [False, True])
def test_layouts_follow_pytorch(kernel, trainable):
    model, x = nn.Conv2d(32, 8, kernel), torch.randn(2, 32, 5, 5)
    converted = mx.convert(model, trainable=trainable)
    for memory_format in (torch.contiguous_format, torch.channels_last):
        model.to(memory_format=memory_format)
        converted.to(memory_format=memory_format).float()
        for input in (x, x.to(memory_format=torch.channels_last)):
            assert converted(input).stride() == mx.convert(model)(input).stride() == model(input).stride()


def test_the_weight_follows_the_dtype_of_the_model():
    assert mx.convert(make_ones()).bfloat16()[0].weight.dtype == torch.bfloat16


def test_summary_prints_formats_bytes_and_reasons(capsys):
    model = nn.Sequential(nn.Conv2d(3, 32, 1, bias=False), nn.Conv2d(32, 64, 1, bias=False))
    result = mx.summary(mx.convert(model, "mxfp4", "mxfp8_e4m3"))
    assert [layer.nbytes for layer in result.layers] == [3 * 32 * 4, 64 * (16 + 1)]
    assert result.nbytes == sum(layer.nbytes for layer in result.layers)
    printed = capsys.readouterr().out
    assert printed.startswith("95.5% of the weights are converted")
    assert "mxfp8_e4m3" in printed
    assert "under 16 input channels per group (3)" in printed


@pytest.mark.parametrize("layer", [nn.Linear(32, 32), nn.Conv2d(32, 32, 1)])
def test_isinstance_is_unchanged(layer):
    class Model(nn.Sequential):
        def forward(self, x):
            if type(x) is tuple:
                raise TypeError(f"{type(x)} in {type(self).__name__}")
            return self[0](x).relu() if isinstance(self[0], (nn.Linear, nn.Conv2d)) else self[0](x)

    converted = mx.convert(Model(layer), "mxfp4")
    assert get_layer_formats(converted) == {"0": "mxfp4"}
    assert converted(torch.randn(32, 2, 32)).min() == 0


def test_summary_groups_repeated_layers():
    text = str(mx.summary(mx.convert(nn.ModuleDict({"blocks": make_mlp(12)})), verbose=False))
    assert text.splitlines()[-1].split()[:2] == ["blocks.*", "12"]


def wrap_forward_in_object(forward):
    holder = types.SimpleNamespace(run=forward)
    return lambda x: holder.run(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda forward: torch.compile(forward, backend="eager"),
        lambda forward: lambda x: forward(x) * 2,
        lambda forward: lambda x, run=forward: run(x),
        lambda forward: functools.partial(lambda scale, x: forward(x) * scale, 2),
        lambda forward: eval("lambda x: forward(x)", {"forward": forward}),
        wrap_forward_in_object,
    ],
)
def test_a_copy_that_would_run_the_original_is_rejected(wrap):
    model = make_mlp()
    model.forward = wrap(model.forward)
    with pytest.raises(ValueError, match=r"model\.forward refers to the original"):
        mx.convert(model, "mxfp4")


def test_an_uninitialized_layer_is_rejected():
    with pytest.raises(ValueError, match=r"0\.weight is not initialized"):
        mx.convert(nn.Sequential(nn.LazyLinear(4)), "mxfp4")


def test_a_frozen_model_without_biases_has_a_parameter_with_its_dtype():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[0](x.to(next(self.parameters()).dtype))

    converted, x = mx.convert(Model(nn.Linear(32, 4, bias=False)), "mxfp4").bfloat16(), torch.ones(1, 32)
    assert converted(x).dtype == torch.bfloat16
    assert list(converted.state_dict()) == ["0.mx_header", "0.weight_data", "0.weight_scale"]
    converted.load_state_dict(converted.state_dict(), assign=True)
    assert converted(x).dtype == torch.bfloat16


def test_only_a_trainable_weight_can_be_replaced():
    layer, x = mx.convert(nn.Linear(32, 4), "mxfp4", trainable=True), torch.ones(1, 32)
    prune.l1_unstructured(layer, "weight", 1.0)
    assert torch.equal(layer(x)[0], layer.bias)
    frozen = mx.convert(prune.remove(layer, "weight"), "mxfp4")
    assert torch.equal(frozen(x)[0], layer.bias)
    with pytest.raises(AttributeError, match="trainable=True"):
        frozen.weight = layer.weight
