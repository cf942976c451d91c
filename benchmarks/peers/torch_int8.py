"""PyTorch's own int8: the deprecated layers and FX quantization, and Inductor's lowering of PT2E graphs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_dynamic, quantize_fx
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

X86_ENGINES = ("fbgemm", "onednn")


@contextmanager
def use_engine(engine: str) -> Iterator[None]:
    previous = torch.backends.quantized.engine
    torch.backends.quantized.engine = engine
    try:
        yield
    finally:
        torch.backends.quantized.engine = previous


def pack_for_each_engine(pack: Callable[[], Any]) -> dict[str, Any]:
    """Packed weights keep running on the engine that packed them."""
    engines: list[str] = [name for name in torch.backends.quantized.supported_engines if name in X86_ENGINES]
    packed = {}
    for engine in engines or ["qnnpack"]:
        with use_engine(engine):
            packed[engine] = pack()
    return packed


def convert_with_fx(model: nn.Module, calibration: Tensor) -> nn.Module:
    config = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(copy.deepcopy(model), config, (calibration,))
    observed(calibration)
    return quantize_fx.convert_fx(observed)


def convert_dynamically(model: nn.Module) -> nn.Module:
    return quantize_dynamic(model, {nn.Linear})


def compile_with_freezing(model: nn.Module, calibration: Tensor, x: Tensor) -> Callable[[], Tensor]:
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(
        torch.export.export(copy.deepcopy(model), (x,)).module(check_guards=False), quantizer
    )
    for sample in calibration:
        observed(sample.expand_as(x))
    call = partial(torch.compile(convert_pt2e(observed), dynamic=False), x)
    # Dynamo reads this setting too, so `options` of `torch.compile` would come too late.
    with torch._inductor.config.patch(freezing=True):
        call()
    return call
