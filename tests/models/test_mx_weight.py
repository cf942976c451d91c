"""Code that reads or writes the weight of an MX layer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from torch_qops import mx

from .weight_readers import KERNEL_READERS, READERS, make_ones

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reader", READERS)
def test_outputs_stay_close_to_float(reader, mode):
    model, x = READERS[reader]().eval(), torch.randn(2, 40, 40)
    converted = mx.convert(model)
    with mode():
        assert 33 < mx.sqnr(model(x), converted(x)) < 70


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reader", KERNEL_READERS)
def test_products_run_on_the_kernels_and_freezing_keeps_them(reader, mode):
    trainable, x = (
        mx.convert(KERNEL_READERS[reader]().eval(), "mxfp4", trainable=True),
        torch.randn(2, 40, 40),
    )
    frozen = mx.convert(trainable)
    with mode():
        assert torch.equal(trainable(x), frozen(x))
        with torch.profiler.profile() as profile:
            frozen(x)
    names = {event.name for event in profile.events()}
    assert names & {"torch_qops::mx_linear", "torch_qops::mx_conv"}
    assert not names & {"torch_qops::cast_from_block_scaled", "aten::addmm", "aten::mm", "aten::convolution"}


@pytest.mark.parametrize("reader", KERNEL_READERS)
def test_every_trainable_parameter_gets_a_gradient(reader):
    model, x = KERNEL_READERS[reader]().eval(), torch.randn(2, 40, 40)
    grad = torch.randn_like(model(x))
    expected, actual = (
        torch.autograd.grad(m(x), list(m.parameters()), grad)
        for m in (model, mx.convert(model, trainable=True))
    )
    for pair in zip(expected, actual, strict=True):
        assert mx.sqnr(*pair, centered=False) > 15


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w, b: F.linear(x, w, b),
        lambda x, w, b: F.linear(x, weight=w.data, bias=b),
        lambda x, w, b: x @ w.T + b,
        lambda x, w, b: torch.matmul(x, w.detach().mT) + b,
        lambda x, w, b: torch.mm(x, w.transpose(0, 1)) + b,
        lambda x, w, b: torch.addmm(b, x, w.t()),
        lambda x, w, b: (w @ x.T).T + b,
        lambda x, w, b: torch.stack([w @ row for row in x]) + b,
        lambda x, w, b: torch.cat([F.linear(x, part) for part in w.to(x.dtype).split(3)], 1) + b,
        lambda x, w, b: torch.cat([F.linear(x, w[:5]), F.linear(x, w[5:])], 1) + b,
        lambda x, w, b: mx.linear(x, w, b),
    ],
)
def test_usual_products_match_the_layer(product):
    layer, x = mx.convert(nn.Linear(40, 8), "mxfp4"), torch.randn(3, 40)
    with FlopCounterMode(display=False) as counter:
        actual = product(x, layer.weight, layer.bias)
    assert counter.get_flop_counts()["Global"] == {torch.ops.torch_qops.mx_linear: 2 * 3 * 40 * 8}
    torch.testing.assert_close(actual, layer(x))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w,
        lambda w: w.data,
        lambda w: w.T.contiguous(),
        lambda w: w.view(-1)[3:],
        lambda w: w[2],
        lambda w: w[:, 1:5],
        lambda w: w[torch.tensor([[1, -1]])],
        lambda w: w[w > 0],
        lambda w: w.split(7, 1)[1],
        lambda w: w.clone().add_(1),
        lambda w: w.to(torch.float64).mul_(2),
        lambda w: w.norm(dim=1),
        lambda w: torch.ones(8) @ w,
        lambda w: w @ w.T,
        lambda w: torch.addmm(torch.ones(8), torch.ones(2, 40), w.T, alpha=2),
        lambda w: torch.cat([w, 2 * w]),
        lambda w: torch.einsum("oi,oi->o", w, w),
        lambda w: torch.zeros(8, 40).copy_(w),
        lambda w: torch.zeros(8, 40).add_(w),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(float(f"{w[0, 1]:.9f}")),
        lambda w: torch.tensor(w.detach().cpu().numpy()),
        lambda w: w.new_ones(w.stride()),
        lambda w: pickle.loads(pickle.dumps(w)),
        copy.deepcopy,
    ],
)
def test_reading_gives_the_rounded_values(read, mode):
    float_layer = nn.Linear(40, 8)
    expected = read(mx.fake_quantize(float_layer.weight.detach(), "mxfp4"))
    layer = mx.convert(float_layer, "mxfp4")
    early = layer.weight
    with mode():
        for weight in (early, layer.weight):
            torch.testing.assert_close(read(weight).clone(), expected)


def assign_attribute(target, name, value):
    setattr(target, name, value)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.detach().copy_(torch.zeros(1, 32)),
        lambda layer: layer.weight.__setitem__(0, 0.0),
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight[:1].__iadd__(1),
        lambda layer: layer.weight.T.zero_(),
        lambda layer: layer.weight.float().reshape(-1).split(4)[1].zero_(),
        lambda layer: layer.weight.contiguous().zero_(),
        lambda layer: layer.weight.numpy().fill(0),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: torch.neg(torch.ones(1, 32), out=layer.weight),
        lambda layer: torch._foreach_mul_([layer.weight], 2),
        lambda layer: F.relu(layer.weight, inplace=True),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: torch.utils.swap_tensors(layer.weight, torch.zeros(1, 32)),
        lambda layer: torch.utils.swap_tensors(torch.zeros(32), layer.weight[0]),
        lambda layer: assign_attribute(layer.weight, "data", torch.zeros(1, 32)),
        lambda layer: assign_attribute(layer, "weight", nn.Parameter(torch.zeros(1, 32))),
    ],
)
def test_writing_is_an_error(write, mode):
    model = mx.convert(make_ones(), "mxfp8_e4m3")
    with mode(), pytest.raises((RuntimeError, AttributeError, ValueError), match="read-only"):
        write(model[0])
    assert model(torch.ones(32)).item() == 32


def test_writing_to_a_trainable_attention_weight_takes_effect():
    layer, x = mx.convert(nn.MultiheadAttention(32, 2, bias=False), trainable=True), torch.randn(3, 32)
    layer(x, x, x)[0].sum().backward()
    assert layer.out_proj.weight.grad.any()
    with pytest.raises(RuntimeError, match="cannot swap an MXWeight"):
        torch.utils.swap_tensors(layer.out_proj.weight, torch.zeros(32, 32))
    layer.out_proj.weight.data.zero_()
    assert not layer(x, x, x)[0].any()


@pytest.mark.parametrize("overrides", [{"layers.0": None}, {"*self_attn": None}])
@torch.no_grad()
def test_the_fused_encoder_does_not_skip_converted_layers(overrides):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5).expand(2, 5) > 2
    trainable = mx.convert(model, "mxfp4", overrides=overrides, trainable=True)
    outputs = [m(x, src_key_padding_mask=padding) for m in (trainable, mx.convert(trainable))]
    assert torch.equal(*outputs)


def test_a_stored_float_forward_still_runs_on_the_kernels():
    layer, x = nn.Linear(32, 8), torch.randn(32)
    expected = mx.convert(layer, "mxfp4")(x)
    layer.forward = layer.forward
    assert torch.equal(mx.convert(layer, "mxfp4", trainable=True, inplace=True)(x), expected)


class WeightUser(nn.Module):
    def __init__(self, use_weight):
        super().__init__()
        self.linear = nn.Linear(32, 4)
        self.use_weight = use_weight

    def forward(self, x):
        return self.use_weight(self.linear.weight).sum() + self.linear(x)


TRACERS = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict_export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.view(-1).zero_(),
        lambda w: w.view(-1).data.zero_(),
        lambda w: w.float()[0].split(4)[1].mul_(2),
        lambda w: torch.neg(torch.ones(32), out=w[0]),
    ],
)
def test_writing_in_traced_code_is_an_error(write, tracer, mode):
    torch.compiler.reset()
    model, x = mx.convert(WeightUser(write)), torch.randn(2, 32)
    with mode(), pytest.raises(RuntimeError, match="read-only"):
        TRACERS[tracer](model, x)(x)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("read", [lambda w: w.view(-1)[3:] * 2, lambda w: w.T.contiguous().add_(1)])
def test_traced_code_reads_views_and_writes_to_copies(read, tracer):
    torch.compiler.reset()
    model, x = mx.convert(WeightUser(read)), torch.randn(2, 32)
    torch.testing.assert_close(TRACERS[tracer](model, x)(x), model(x))


@pytest.mark.parametrize("writes", [False, True])
def test_a_view_stays_read_only_across_a_graph_break(writes):
    def use_weight(weight):
        view = weight.view(-1)
        torch._dynamo.graph_break()
        return view.zero_() if writes else view * 2

    torch.compiler.reset()
    model, x = mx.convert(WeightUser(use_weight)), torch.randn(2, 32)
    compiled = torch.compile(model, backend="aot_eager")
    if writes:
        with pytest.raises(RuntimeError, match="read-only"):
            compiled(x)
    else:
        torch.testing.assert_close(compiled(x), model(x))
