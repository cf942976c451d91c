"""timm's pretrained ResNet-18 at batch 1: converted to MX, and in int8 after the PT2E rewrite."""

import copy
from collections.abc import Iterator
from functools import cache, partial

import timm
import torch
from torch import Tensor, nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config

from benchmarks.harness import BenchmarkCase, Peer, Row
from benchmarks.interfaces import make_compiled_call
from benchmarks.suites.conv import select_goal
from examples.resnet import fold_batch_norm, load_photos
from torch_qops import mx, pt2e

# Speed-up over float32: (with AVX-512 VNNI and BF16, without). Activations are mxint8, except with mxfp8.
GOALS = {"mxint8": (2.0, 1.3), "mxfp4": (2.6, 2.1), "mxfp8_e4m3": (2.0, 1.0)}
REWRITE_GOAL = 1.4
# One rounding difference propagates through a network, so logits agree only as far as the format is accurate.
TOLERANCES = {"mxint8": 0.2, "mxfp8_e4m3": 0.5, "mxfp6_e2m3": 0.5, "nvfp4": 1.0, "mxfp4": 1.5}


@cache
def _load_model() -> nn.Module:
    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


@cache
def _load_image(memory_format: torch.memory_format = torch.channels_last) -> Tensor:
    return load_photos()[:1].contiguous(memory_format=memory_format)


def _convert_model(format: str, memory_format: torch.memory_format = torch.channels_last) -> nn.Module:
    model = mx.convert(_load_model(), format, format if format == "mxfp8_e4m3" else "mxint8")
    return model.to(memory_format=memory_format)  # type: ignore[call-overload]


def build_eager_case(format: str) -> BenchmarkCase:
    float32 = partial(fold_batch_norm(_load_model()), _load_image())
    peer = Peer("float32, folded", float32, tolerance=TOLERANCES[format], goal=select_goal(GOALS[format]))
    return BenchmarkCase(partial(_convert_model(format), _load_image()), [peer])


def build_weight_format_case(weights: str) -> BenchmarkCase:
    model = mx.convert(_load_model(), weights, "mxint8").to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    float32 = partial(fold_batch_norm(_load_model()), _load_image())
    peer = Peer("float32, folded", float32, tolerance=TOLERANCES[weights], goal=1.0)
    return BenchmarkCase(partial(model, _load_image()), [peer])


def build_nchw_case(format: str) -> BenchmarkCase:
    image = _load_image(torch.contiguous_format)
    float32 = partial(fold_batch_norm(_load_model()).to(memory_format=torch.contiguous_format), image)  # type: ignore[call-overload]
    peers = [
        Peer("float32, folded", float32, tolerance=TOLERANCES[format], goal=select_goal(GOALS[format])),
        Peer(
            "torch_qops, channels_last",
            partial(_convert_model(format), _load_image()),
            tolerance=TOLERANCES[format],
        ),
    ]
    return BenchmarkCase(partial(_convert_model(format, torch.contiguous_format), image), peers)


def build_compiled_case(format: str) -> BenchmarkCase:
    model = _convert_model(format)
    peer = Peer("torch_qops, eager", partial(model, _load_image()), tolerance=TOLERANCES[format], goal=1.0)
    return BenchmarkCase(make_compiled_call(model, _load_image()), [peer])


def build_pt2e_case() -> BenchmarkCase:
    image = _load_image(torch.contiguous_format)
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(torch.export.export(_load_model(), (image,)).module(), quantizer)
    observed(image)
    model = convert_pt2e(observed)
    peer = Peer("before the rewrite", partial(model, image), tolerance=0, goal=REWRITE_GOAL)
    return BenchmarkCase(partial(pt2e.rewrite(copy.deepcopy(model)), image), [peer])


def generate_rows(seed: int) -> Iterator[Row]:
    for format in GOALS:
        for name, build in (
            ("eager", build_eager_case),
            ("NCHW", build_nchw_case),
            ("compiled", build_compiled_case),
        ):
            yield Row(f"resnet18 {name}", format, partial(build, format))
    for format in TOLERANCES:
        yield Row("resnet18 mxint8 activations", format, partial(build_weight_format_case, format))
    yield Row("resnet18 pt2e", "int8", build_pt2e_case)
