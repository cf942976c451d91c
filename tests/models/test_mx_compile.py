import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_qops
from torch_qops import mx

from .weight_readers import READERS

pytestmark = pytest.mark.slow

SHAPES = [(2, 40, 9, 11), (3, 40, 12, 10), (5, 40, 16, 14)]


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def make_converted_model(**options):
    model = nn.Sequential(
        nn.Conv2d(40, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 24, 3, padding="same", padding_mode="reflect", groups=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 10, bias=False),
    )
    return mx.convert(model.eval(), "mxfp4", "mxint8", overrides={"6": "nvfp4"}, **options)


def assert_outputs_close(actual, expected):
    """Compiled float code may flip a rounding in a later cast."""
    assert mx.sqnr(expected, actual, centered=False) > 40


@torch.no_grad()
def test_one_graph_handles_every_shape():
    model = make_converted_model()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    compiled(torch.randn(SHAPES[0]))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in map(torch.randn, SHAPES):
            assert_outputs_close(compiled(x), model(x))


@pytest.mark.parametrize("trainable", [False, True])
def test_compiled_gradients(trainable):
    model = make_converted_model(trainable=trainable).train()
    x = torch.randn(SHAPES[0], requires_grad=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), leaves) for m in (compiled, model)))


@pytest.mark.parametrize("compiled", [False, True])
def test_vmap(compiled):
    model, x = make_converted_model(), torch.randn(2, *SHAPES[0], requires_grad=True)
    # vmap asks a module for its repr, and Dynamo cannot trace that of BatchNorm.
    mapped = torch.compile(
        torch.vmap(lambda batch: model(batch)), backend="aot_eager", fullgraph=True, disable=not compiled
    )
    actual, expected = mapped(x), torch.stack([model(batch) for batch in x])
    assert_outputs_close(actual, expected)
    assert_outputs_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))


@pytest.mark.parametrize(
    "function", [lambda x: mx.fake_quantize(x, "mxfp4"), lambda x: mx.linear(x, torch.ones(2, 32))]
)
def test_compiled_vmap_when_only_the_batch_has_a_gradient(function):
    x = torch.randn(2, 3, 32, requires_grad=True)
    mapped = torch.compile(torch.vmap(function), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (mapped, function)))


def export_model(model, strict=False):
    sizes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    return torch.export.export(model, (torch.randn(SHAPES[0]),), dynamic_shapes=(sizes,), strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(strict, tmp_path):
    model = make_converted_model()
    torch.export.save(export_model(model, strict), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2").module()
    for x in map(torch.randn, SHAPES):
        assert_outputs_close(program(x), model(x))


def test_aot_inductor(tmp_path):
    model = make_converted_model()
    package = torch._inductor.aoti_compile_and_package(
        export_model(model), package_path=str(tmp_path / "model.pt2")
    )
    runner = torch._inductor.aoti_load_package(package)
    for x in map(torch.randn, SHAPES):
        assert_outputs_close(runner(x), model(x))


TRACERS = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("reader", READERS)
def test_traced_models_agree_forward_and_backward(reader, tracer, trainable):
    model = mx.convert(READERS[reader]().eval(), "mxfp4", "mxfp6_e2m3", trainable=trainable)
    x = torch.randn(2, 40, 40, requires_grad=True)
    results = []
    for function in (model, TRACERS[tracer](model, x)):
        y = function(x)
        results.append((y, torch.autograd.grad(y.square().sum(), x)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("reader", ["conv1d", "cross attention", "embedding"])
def test_traced_nvfp4_models_agree(reader, tracer, trainable):
    model = mx.convert(READERS[reader]().eval(), overrides={"*": "nvfp4"}, trainable=trainable)
    x = torch.randn(2, 40, 40)
    torch.testing.assert_close(TRACERS[tracer](model, x)(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_fake_quantize_has_a_gradient(tracer):
    class Model(nn.Module):
        def forward(self, x):
            return mx.fake_quantize(x, "nvfp4") + mx.fake_quantize(x, "mxfp4")

    x = torch.randn(3, 40, requires_grad=True)
    TRACERS[tracer](Model(), x)(x).sum().backward()
    assert x.grad.unique().tolist() == [2]


def test_fx_traces_affine_parameters():
    traced = torch.fx.symbolic_trace(lambda x, scale, zero: torch_qops.quantize(x, scale, zero, torch.int8))
    assert traced(torch.tensor([3.0]), 0.5, 1).item() == 7
    assert traced(torch.tensor([3.0]), torch.tensor(1.5), torch.tensor(-1)).item() == 1


@pytest.mark.parametrize("reader", ["residual", "conv1d", "subclass with matmul"])
def test_a_traced_trainable_model_uses_its_updated_weights(reader):
    model, x = mx.convert(READERS[reader](), trainable=True), torch.randn(2, 40, 40)
    traced = torch.fx.symbolic_trace(model)
    for parameter in model.parameters():
        parameter.data.normal_()
    assert torch.equal(traced(x), model(x))


def test_fx_traces_the_functions():
    def apply(x, kernel, matrix):
        return mx.linear(mx.conv2d(x, kernel, padding=1), matrix, weights="mxfp4")

    args = torch.randn(1, 32, 4, 4), torch.randn(2, 32, 3, 3), torch.randn(3, 4)
    assert torch.equal(torch.fx.symbolic_trace(apply)(*args), apply(*args))
