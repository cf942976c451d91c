"""The affine operators against PyTorch, XNNPACK, ONNX Runtime and the time to move their bytes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import float32, int8, int32, uint8

from benchmarks.affine_case import BYTE_DTYPES, AffineCase, AffineSpec, Shape
from benchmarks.harness import BenchmarkCase, Peer, Row, assign_goal
from benchmarks.limits import MAX_LIMIT_RATIO
from benchmarks.peers.runtimes import make_onnx_runtime_peers, make_xnnpack_peers
from benchmarks.peers.torch_affine import make_builtin_peers, make_decomposed_peer

SIZES = {"800k": (4, 64, 56, 56), "16M": (80, 64, 56, 56)}
SMALL_SHAPE = (1000,)
COMPILED_SHAPE = (1500,)

ADD_GOAL = 2.5
TORCH_GOAL = 2.0
RUNTIME_GOAL = 1.5
LAYOUT_GOAL = 1 / 1.5
SHORT_ROW_GOAL = 1 / 3
COMPILED_GOAL = 0.9
INTEGER_FLOW_GOAL = 1 / 2
SMALL_CALL_GOALS = {"torch.ops": 1.0, "function": 2.0}

ADD = ("add", uint8, uint8)
REQUANTIZE = ("requantize", int8, int8)
ACCUMULATOR = ("requantize", int32, int8)
QUANTIZE = ("quantize", float32, int8)
DEQUANTIZE = ("dequantize", int8, float32)
COMMON_OPERATIONS = (ADD, REQUANTIZE, QUANTIZE, DEQUANTIZE)
OTHER_OPERATIONS = (
    ("add", int8, int8),
    ("requantize", uint8, int8),
    ACCUMULATOR,
    ("quantize", float32, uint8),
    ("dequantize", uint8, float32),
)

# The speed of the 8-bit add and requantize depends on how many results lie on ties. Each entry has the scales
# of the two operands and of the result.
SCALES = {
    "calibrated": (0.0291733, 0.0241971, 0.0398177),
    "0.05 to 0.1": (0.05, 0.05, 0.1),
    "0.05 to 0.04": (0.05, 0.03, 0.04),
}

FLOWS: list[dict[str, Any]] = [
    {"compute": "float32", "rounding": "half_away"},
    {"compute": "float64"},
    {"compute": "tvm_float32", "rounding": "half_up"},
    {"compute": "tvm_float64", "rounding": "half_away"},
    *(
        {"compute": "int64", "rounding": rounding}
        for rounding in ("half_even", "half_up", "half_away", "double")
    ),
]

# For each `compute` mode whose runtime can be installed: that runtime's peers, and the target speed-up.
REPRODUCED_RUNTIMES = {
    "xnnpack": (make_xnnpack_peers, 1.3),
    "litert": (make_xnnpack_peers, 1.0),
    "onnx": (make_onnx_runtime_peers, 1.0),
}

# (shape, layout, axis): the first, a middle and the last axis, with few channels and small planes.
PER_CHANNEL = [
    ((512, 174, 3, 3), "contiguous", 0),
    ((4, 64, 56, 56), "contiguous", 1),
    ((32, 512, 7, 7), "contiguous", 1),
    ((4, 64, 56, 56), "channels_last", 1),
    ((1045, 768), "contiguous", 1),
    ((33450, 24), "contiguous", 1),
    ((267600, 3), "contiguous", 1),
]


def _make_runtime_peers(case: AffineCase) -> list[Peer]:
    return assign_goal(RUNTIME_GOAL, [*make_xnnpack_peers(case), *make_onnx_runtime_peers(case)])


def build_peer_case(spec: AffineSpec, scales: tuple[float, ...] | None = None) -> BenchmarkCase:
    case = spec.build()
    if scales:
        sources = [source._replace(scale=scale) for source, scale in zip(case.sources, scales, strict=False)]
        case = replace(case, sources=sources, target=case.target._replace(scale=scales[-1]))
    goal = ADD_GOAL if spec.operator == "add" and spec.source in BYTE_DTYPES else TORCH_GOAL
    torch_peers = assign_goal(goal, [*make_builtin_peers(case), make_decomposed_peer(case, compile=True)])
    return BenchmarkCase(
        case.make_call(),
        torch_peers + _make_runtime_peers(case),
        case.make_memory_baseline(),
        MAX_LIMIT_RATIO,
    )


def build_out_case(spec: AffineSpec) -> BenchmarkCase:
    """Passes `out`, because the runtimes reuse their output. This excludes page faults."""
    case = spec.build()
    out = case.allocate_output()
    peers = _make_runtime_peers(case) or assign_goal(TORCH_GOAL, make_builtin_peers(case))
    return BenchmarkCase(case.make_call(out=out), peers, case.make_memory_baseline(out), MAX_LIMIT_RATIO)


def build_runtime_case(spec: AffineSpec) -> BenchmarkCase:
    """A `compute` mode against the runtime that it reproduces. Passes `out`, as `build_out_case` does."""
    assert spec.compute is not None
    case = spec.build()
    out = case.allocate_output()
    make_peers, goal = REPRODUCED_RUNTIMES[spec.compute]
    peers = assign_goal(goal, list(make_peers(case)) or make_builtin_peers(case))
    return BenchmarkCase(case.make_call(out=out), peers, case.make_memory_baseline(out), MAX_LIMIT_RATIO)


def build_flow_case(spec: AffineSpec, **options: Any) -> BenchmarkCase:
    case = spec.build()
    float32_flow = Peer(
        "torch_qops, float32 flow", replace(case, operator="requantize").make_call(), goal=INTEGER_FLOW_GOAL
    )
    peers = [float32_flow, *make_builtin_peers(case), *make_xnnpack_peers(case)]
    return BenchmarkCase(case.make_call(**options), peers, case.make_memory_baseline())


def build_layout_case(spec: AffineSpec, goal: float = LAYOUT_GOAL) -> BenchmarkCase:
    case = spec.build()
    contiguous_case = spec._replace(shape=(math.prod(spec.shape),), layout="contiguous", axis=None).build()
    peers = [
        Peer("torch_qops, contiguous", contiguous_case.make_call(), convert_output=None, goal=goal),
        *make_builtin_peers(case),
        *make_onnx_runtime_peers(case),
    ]
    return BenchmarkCase(case.make_call(), peers, case.make_memory_baseline())


def build_small_case(spec: AffineSpec, interface: str) -> BenchmarkCase:
    case = spec.build()
    return BenchmarkCase(
        case.make_call(interface),
        assign_goal(SMALL_CALL_GOALS[interface], make_builtin_peers(case)),
        case.make_memory_baseline(),
    )


def build_compiled_case(spec: AffineSpec) -> BenchmarkCase:
    case = spec.build()
    return BenchmarkCase(
        case.make_call("compiled"), assign_goal(COMPILED_GOAL, [make_decomposed_peer(case, compile=True)])
    )


def _generate_layout_specs() -> Iterator[AffineSpec]:
    shape = SIZES["800k"]
    for layout in ("channels_last", "channel slice", "channels_last slice"):
        yield from (AffineSpec(*operation, shape, layout) for operation in COMMON_OPERATIONS)
    yield from (AffineSpec(*ADD, planes, "broadcast") for planes in (shape, (32, 512, 7, 7)))
    for operation in (REQUANTIZE, ACCUMULATOR, QUANTIZE, DEQUANTIZE):
        yield from (AffineSpec(*operation, *configuration) for configuration in PER_CHANNEL)


def _generate_runtime_specs(shape: Shape) -> Iterator[AffineSpec]:
    for dtype in BYTE_DTYPES:
        yield AffineSpec("add", dtype, dtype, shape, compute="xnnpack")
        yield AffineSpec("add", dtype, dtype, shape, compute="litert")
    yield AffineSpec(*ADD, shape, "broadcast", compute="xnnpack")
    yield AffineSpec(*QUANTIZE, shape, compute="onnx")
    yield AffineSpec(*QUANTIZE, shape, axis=1, compute="onnx")


def generate_rows(seed: int) -> Iterator[Row]:
    for size, shape in SIZES.items():
        specs = [AffineSpec(*operation, shape) for operation in (*COMMON_OPERATIONS, *OTHER_OPERATIONS)]
        specs += [AffineSpec(*ACCUMULATOR, shape, axis=1), AffineSpec("rescale", int32, int8, shape)]
        for spec in specs:
            yield Row(f"{spec.operator} {size}", str(spec), partial(build_peer_case, spec))
        for spec in (AffineSpec(*operation, shape) for operation in COMMON_OPERATIONS):
            yield Row(f"out= {size}", str(spec), partial(build_out_case, spec))
        for spec in _generate_runtime_specs(shape):
            yield Row(f"runtimes {size}", str(spec), partial(build_runtime_case, spec))
        for operation, axis in ((REQUANTIZE, None), (ACCUMULATOR, None), (ACCUMULATOR, 1)):
            spec = AffineSpec(*operation, shape, axis=axis)
            for flow in FLOWS:
                name = " ".join([str(spec), *flow.values()])
                yield Row(f"flows {size}", name, partial(build_flow_case, spec, **flow))
            spec = spec._replace(operator="rescale")
            yield Row(f"flows {size}", str(spec), partial(build_flow_case, spec))
    for name, scales in SCALES.items():
        for spec in (AffineSpec(*operation, SIZES["800k"]) for operation in (ADD, REQUANTIZE)):
            yield Row("scales", f"{spec}, {name}", partial(build_peer_case, spec, scales))
    for operation in (QUANTIZE, DEQUANTIZE):
        spec = AffineSpec(*operation, (200704, 4), axis=0)
        yield Row("short rows", str(spec), partial(build_layout_case, spec, SHORT_ROW_GOAL))
    for spec in (AffineSpec(*operation, COMPILED_SHAPE) for operation in COMMON_OPERATIONS):
        yield Row("small compiled", str(spec), partial(build_compiled_case, spec))
    for spec in _generate_layout_specs():
        yield Row(
            "layouts" if spec.axis is None else "per channel", str(spec), partial(build_layout_case, spec)
        )
    for interface in SMALL_CALL_GOALS:
        for spec in (AffineSpec(*operation, SMALL_SHAPE) for operation in COMMON_OPERATIONS):
            yield Row(f"small {interface}", str(spec), partial(build_small_case, spec, interface))
