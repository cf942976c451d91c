"""The MX and NVFP4 casts against torchao and the time to move their bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import torch_qops
from benchmarks.affine_case import Shape, format_dtype
from benchmarks.harness import BenchmarkCase, Peer, Row, assign_goal
from benchmarks.interfaces import make_operator_call
from benchmarks.limits import MAX_LIMIT_RATIO, make_memory_baseline
from benchmarks.peers import torchao_mx
from benchmarks.product_case import encode_operand, make_activations, select_tensor_scale
from torch_qops import reference
from torch_qops.formats import SCALE_RULES, WEIGHT_FORMATS

SHAPE = (4, 56, 56, 64)
# Speed-up over torchao, by the width of an element. If torchao lacks the cast, the peer is the reference.
TO_GOALS = {8: 5.0, 6: 5.0, 4: 30.0}
FROM_GOAL = 10.0


def _make_signed_activations(shape: Shape) -> torch.Tensor:
    return make_activations(shape) * torch.randn(shape[-1]).sign()


def build_cast_to_case(
    shape: Shape, format: str, dtype: torch.dtype, scale_rule: str, goal: float, interface: str = "function"
) -> BenchmarkCase:
    x = _make_signed_activations(shape).to(dtype)
    tensor_scale = select_tensor_scale(x, format)
    options: dict[str, Any] = {"scale_rule": scale_rule, "tensor_scale": tensor_scale}
    call = make_operator_call(interface, "cast_to_block_scaled", x, format, **options)

    def convert_output(result: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return torch_qops.cast_from_block_scaled(*result, format, tensor_scale=tensor_scale)

    peers = list(torchao_mx.make_cast_to_peers(x, format, scale_rule, tensor_scale)) or [
        Peer("reference", partial(reference.cast_to_block_scaled, x, format, **options), convert_output)
    ]
    limit = make_memory_baseline([x], sum(part.nbytes for part in call()))
    return BenchmarkCase(call, assign_goal(goal, peers), limit, MAX_LIMIT_RATIO, convert_output)


def build_cast_from_case(
    shape: Shape, format: str, dtype: torch.dtype, goal: float, interface: str = "function"
) -> BenchmarkCase:
    operand = encode_operand(_make_signed_activations(shape), format)
    args = operand.data, operand.scale, format
    options: dict[str, Any] = {"dtype": dtype, "tensor_scale": operand.tensor_scale}
    peers = list(torchao_mx.make_cast_from_peers(operand, dtype)) or [
        Peer("reference", partial(reference.cast_from_block_scaled, *args, **options))
    ]
    call = make_operator_call(interface, "cast_from_block_scaled", *args, **options)
    limit = make_memory_baseline([operand.data, operand.scale], operand.values.numel() * dtype.itemsize)
    return BenchmarkCase(call, assign_goal(goal, peers), limit, MAX_LIMIT_RATIO)


def generate_rows(seed: int) -> Iterator[Row]:
    for name, format in WEIGHT_FORMATS.items():
        to_format = partial(build_cast_to_case, SHAPE, name, goal=TO_GOALS[format.bits])
        for dtype in (torch.float32, torch.bfloat16):
            yield Row(f"to {name}", format_dtype(dtype), partial(to_format, dtype, "tosa"))
            yield Row(
                f"from {name}",
                format_dtype(dtype),
                partial(build_cast_from_case, SHAPE, name, dtype, FROM_GOAL),
            )
        if name in ("mxfp8_e4m3", "mxfp4"):
            for rule in (rule for rule in SCALE_RULES if rule != "tosa"):
                yield Row(f"to {name}", f"float32 {rule}", partial(to_format, torch.float32, rule))
