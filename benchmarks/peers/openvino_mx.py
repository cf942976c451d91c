"""OpenVINO's kernel for float activations times MXFP4 weights."""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.harness import Peer
from benchmarks.product_case import ProductCase
from torch_qops.formats import BLOCK_SIZE

# Importing OpenVINO's model converter sends telemetry, and the runtime works without it.
sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
import openvino as ov  # noqa: E402
import openvino.opset15 as ops  # noqa: E402


def _make_decoded_constant(data: Tensor, element_type: ov.Type, shape: list[int]) -> ov.Node:
    tensor = ov.Tensor(element_type, shape)
    tensor.data.view("uint8").flat = data.numpy()
    return ops.convert(ov.op.Constant(tensor), ov.Type.f32)


def _build_model(case: ProductCase) -> ov.Model:
    """The pattern that the CPU plug-in fuses into one kernel on compressed weights."""
    blocks = list(case.weight.scale.shape)
    elements = _make_decoded_constant(case.weight.data, ov.Type.f4e2m1, [*blocks, BLOCK_SIZE])
    scales = _make_decoded_constant(case.weight.scale, ov.Type.f8e8m0, [*blocks, 1])
    weight = ops.reshape(ops.multiply(elements, scales), list(case.layer.weight_shape), special_zero=False)
    input = ops.parameter(list(case.layer.input_shape), ov.Type.f32)
    product = ops.matmul(input, weight, transpose_a=False, transpose_b=True)
    return ov.Model([ops.add(product, ops.constant(case.bias[None].numpy()))], [input])


def _make_peer(core: ov.Core, case: ProductCase, precision: str) -> Peer:
    config = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # It would pin the calling thread for the other timed calls too.
    }
    request = core.compile_model(_build_model(case), "CPU", config).create_infer_request()
    request.set_input_tensor(ov.Tensor(case.input.values.numpy()))
    return Peer(
        f"OpenVINO {precision}",
        lambda: request.infer(share_outputs=True),
        convert_output=lambda outputs: torch.tensor(outputs[0]),
        has_own_threads=True,
    )


def make_openvino_peers(case: ProductCase) -> Iterator[Peer]:
    core = ov.Core()
    yield _make_peer(core, case, "f32")
    # OpenVINO's list ignores ONEDNN_MAX_CPU_ISA, which its kernels obey.
    is_bf16_enabled = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if is_bf16_enabled and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        yield _make_peer(core, case, "bf16")
