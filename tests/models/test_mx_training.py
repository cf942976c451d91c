import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torch_qops import mx


def make_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(32, 32, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*layers).eval()


def test_gradients_reach_the_input_of_a_frozen_model():
    model, x = make_model(), torch.randn(8, 32, 3, 3, requires_grad=True)
    actual, expected = (torch.autograd.grad(m(x).sum(), x)[0] for m in (mx.convert(model, "mxint8"), model))
    assert F.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.98


def test_a_few_steps_recover_accuracy():
    teacher = make_model()
    x = (torch.randn(128, 6) @ torch.randn(6, 32 * 9)).view(128, 32, 3, 3)
    target = teacher(x).detach()
    student = mx.convert(teacher, "mxfp4", "mxfp8_e4m3", trainable=True).train()
    before = mx.sqnr(target, student(x))
    optimizer = torch.optim.Adam(student.parameters(), 2e-4)
    for _ in range(30):
        optimizer.zero_grad()
        F.mse_loss(student(x), target).backward()
        optimizer.step()
    assert mx.sqnr(target, mx.convert(student.eval(), "mxfp4")(x)) > before + 3


def test_freezing_keeps_the_function_and_the_settings():
    model = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1), *make_model())
    overrides = {"2": None, "3": "mxint8"}
    trained = mx.convert(
        model, "mxfp4", "mxfp6_e2m3", overrides=overrides, scale_rule="floor", trainable=True
    )
    x = torch.randn(4, 32, 3, 3)
    trained(x)
    frozen = mx.convert(trained.eval(), "mxfp4")
    assert torch.equal(frozen(x), trained(x))
    assert [name for name, p in frozen.named_parameters() if p.dim() > 1] == ["2.weight"]
    assert torch.equal(mx.convert(frozen, "mxfp4")(x), frozen(x))
    assert torch.equal(mx.convert(trained)(x), frozen(x))


@pytest.mark.parametrize("arguments", [{"weights": "mxint8"}, {"weights": "mxfp4", "trainable": True}])
def test_a_frozen_model_cannot_be_converted_differently(arguments):
    with pytest.raises(ValueError, match="0 is frozen"):
        mx.convert(mx.convert(make_model(), "mxfp4"), **arguments)


def compute_gradients(model, x):
    model(x).square().mean().backward()
    return [parameter.grad.tolist() for parameter in model.parameters()]


def compute_distributed_gradients(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=120), world_size=2, rank=rank)
    try:
        model = DistributedDataParallel(mx.convert(make_model(), "mxfp4", trainable=True).train())
        return compute_gradients(model, torch.randn(8, 32, 3, 3).chunk(2)[rank])
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first, second = pool.map(compute_distributed_gradients, (0, 1), [tmp_path / "rendezvous"] * 2)
    assert first == second
    expected = compute_gradients(mx.convert(make_model(), "mxfp4", trainable=True), torch.randn(8, 32, 3, 3))
    torch.testing.assert_close(*([torch.tensor(g) for g in result] for result in (first, expected)))
