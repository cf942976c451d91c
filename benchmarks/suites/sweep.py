"""Every operator and dtype, through every interface, on seeded random shapes and layouts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from random import Random

import torch
from torch import Tensor

import torch_qops
from benchmarks.affine_case import BYTE_DTYPES, LAYOUTS, AffineSpec, Shape, format_dtype
from benchmarks.harness import BenchmarkCase, Peer, Row, assign_goal
from benchmarks.interfaces import INTERFACES, make_compiled_call, make_exported_call, make_operator_call
from benchmarks.limits import MAX_LIMIT_RATIO, make_memory_baseline
from benchmarks.peers.onednn import make_onednn_peers
from benchmarks.peers.runtimes import make_onnx_runtime_peers, make_xnnpack_peers
from benchmarks.peers.torch_affine import make_builtin_peers, make_decomposed_peer
from benchmarks.product_case import Conv, Formats, Layer, Matmul, ProductCase, permute_to_nhwc
from benchmarks.suites import casts, int8
from torch_qops import reference
from torch_qops.formats import BLOCK_SIZE, FORMATS, SCALE_RULES, WEIGHT_FORMATS

# Every row aims for this speed-up over its fastest peer, or else to be at the hardware's limit.
GOAL = 2.0

INTEGER_DTYPES = (*BYTE_DTYPES, torch.int16, torch.int32)
CAST_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*CAST_DTYPES, torch.float64)
MIN_ELEMENTS = 1_000
MAX_ELEMENTS = 16_000_000
# Below this size the cost of entering a compiled function exceeds the work: it is not worth compiling a peer.
COMPILED_PEER_ELEMENTS = 50_000
# Few rows are compiled or exported, as that takes far longer than timing. A cycle's length shares no factor
# with the number of dtypes or kinds of layer, so that each of them meets every interface.
INTERFACE_CYCLE = (*INTERFACES, "function", "torch.ops", "function")
LAYER_INTERFACE_CYCLE = (
    "function",
    "layer",
    "torch.ops",
    "bfloat16 layer",
    "compiled",
    "exported",
    "layer",
    "compiled layer",
    "exported layer",
)
ROWS_PER_KIND = 9
INTEGER_ROWS_PER_KIND = 4


def _sample_log_uniform(random: Random, low: int, high: int) -> int:
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def _sample_image_shape(random: Random, elements: int) -> Shape:
    channels = min(random.choice((3, 24, 64, 96, 255, 512)), elements // 16)
    side = min(random.choice((7, 13, 28, 56, 113)), math.isqrt(elements // channels))
    return elements // (channels * side**2), channels, side, side


def _build_affine_case(spec: AffineSpec, interface: str) -> BenchmarkCase:
    case = spec.build()
    if interface == "compiled":  # Both calls then include the torch.compile call overhead.
        peers = [make_decomposed_peer(case, compile=True)]
    elif interface == "exported":  # Likewise for the input checks of an exported program.
        decomposed = make_decomposed_peer(case, compile=False).call
        assert isinstance(decomposed, partial)
        peers = [Peer("decomposed, exported", make_exported_call(decomposed.func, *decomposed.args))]
    else:
        compile = math.prod(spec.shape) >= COMPILED_PEER_ELEMENTS
        peers = [
            *make_builtin_peers(case),
            make_decomposed_peer(case, compile=compile),
            *make_xnnpack_peers(case),
            *make_onnx_runtime_peers(case),
        ]
    return BenchmarkCase(
        case.make_call(interface), assign_goal(GOAL, peers), case.make_memory_baseline(), MAX_LIMIT_RATIO
    )


def _generate_affine_specs(random: Random) -> Iterator[AffineSpec]:
    def sample_spec(operator: str, source: torch.dtype, target: torch.dtype, elements: int = 0) -> AffineSpec:
        shape = _sample_image_shape(
            random, elements or _sample_log_uniform(random, MIN_ELEMENTS, MAX_ELEMENTS)
        )
        layout = random.choice([name for name in LAYOUTS if operator == "add" or name != "broadcast"])
        axis = None if operator == "add" else random.choice((None, None, None, 0, 1, 1, 3))
        return AffineSpec(operator, source, target, shape, layout, axis)

    yield from (sample_spec("add", dtype, dtype) for dtype in INTEGER_DTYPES + BYTE_DTYPES * 2)
    for operator in ("requantize", "rescale"):
        yield from (sample_spec(operator, *dtypes) for dtypes in product(INTEGER_DTYPES, INTEGER_DTYPES))
    for float_dtype, integer_dtype in product(FLOAT_DTYPES, INTEGER_DTYPES):
        yield sample_spec("quantize", float_dtype, integer_dtype)
        yield sample_spec("dequantize", integer_dtype, float_dtype)
    # The extreme sizes, where argument parsing or page faults dominate the time.
    for elements in (MIN_ELEMENTS, MAX_ELEMENTS):
        yield sample_spec("add", torch.int8, torch.int8, elements)
        yield sample_spec("requantize", torch.int32, torch.int8, elements)
        yield sample_spec("quantize", torch.float32, torch.int8, elements)
        yield sample_spec("dequantize", torch.int8, torch.float32, elements)


def _build_multiplier_case(count: int, interface: str) -> BenchmarkCase:
    scale = torch.rand(count)

    def convert_output(result: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return result[0].double().ldexp(-result[1])

    peer = Peer("reference", partial(reference.quantize_multiplier, scale), convert_output, goal=GOAL)
    call = make_operator_call(interface, "quantize_multiplier", scale)
    return BenchmarkCase(
        call,
        [peer],
        make_memory_baseline([scale], sum(part.nbytes for part in call())),
        MAX_LIMIT_RATIO,
        convert_output,
    )


def _generate_affine_rows(random: Random) -> Iterator[Row]:
    for spec, interface in zip(_generate_affine_specs(random), cycle(INTERFACE_CYCLE)):
        yield Row(spec.operator, f"{spec}, {interface}", partial(_build_affine_case, spec, interface))
    for interface in INTERFACES:
        count = _sample_log_uniform(random, MIN_ELEMENTS, 100_000)
        yield Row(
            "quantize_multiplier", f"{count}, {interface}", partial(_build_multiplier_case, count, interface)
        )


def _build_lookup_table_case(shape: Shape, dtype: torch.dtype, interface: str) -> BenchmarkCase:
    """The table is a sigmoid, with the output parameters that the built-in quantized sigmoid fixes."""
    scale = 0.03
    low = torch.iinfo(dtype).min
    zero_point = low + 128
    inputs = torch_qops.dequantize(torch.arange(low, low + 256).to(dtype), scale, zero_point)
    table = torch_qops.quantize(inputs.sigmoid(), 1 / 256, low, dtype)
    x = torch.randint(low, low + 256, shape, dtype=dtype)
    quantized = torch._make_per_tensor_quantized_tensor(x, scale, zero_point)

    def index_table(x: Tensor, table: Tensor) -> Tensor:
        return table[x.int() - low]

    peers = [
        Peer("built-in sigmoid", quantized.sigmoid, convert_output=Tensor.int_repr),
        Peer("indexing", partial(index_table, x, table)),
    ]
    if x.numel() >= COMPILED_PEER_ELEMENTS:
        peers.append(Peer("Inductor", make_compiled_call(index_table, x, table)))
    call = make_operator_call(interface, "lookup_table", x, table)
    baseline = make_memory_baseline([x], x.nbytes, equivalent_call=x.clone)
    return BenchmarkCase(call, assign_goal(GOAL, peers), baseline, MAX_LIMIT_RATIO)


def _generate_lookup_table_rows(random: Random) -> Iterator[Row]:
    for dtype, interface in product(BYTE_DTYPES, INTERFACES):
        shape = _sample_image_shape(random, _sample_log_uniform(random, MIN_ELEMENTS, MAX_ELEMENTS))
        name = f"{format_dtype(dtype)} {'x'.join(map(str, shape))}, {interface}"
        yield Row("lookup_table", name, partial(_build_lookup_table_case, shape, dtype, interface))


def _build_integer_case(build: Callable[..., BenchmarkCase], *arguments: object) -> BenchmarkCase:
    case = build(*arguments)
    return replace(case, peers=assign_goal(GOAL, case.peers))


def _generate_integer_product_rows(random: Random) -> Iterator[Row]:
    def sample_channels() -> int:
        return 8 * _sample_log_uniform(random, 2, 64)

    def sample_conv(kernel: int) -> int8.Convolution:
        size = _sample_log_uniform(random, 7, 80)
        return int8.Convolution(size, sample_channels(), sample_channels(), kernel, random.choice((1, 1, 2)))

    interfaces = cycle(INTERFACE_CYCLE)
    for _ in range(INTEGER_ROWS_PER_KIND):
        depthwise = sample_conv(random.choice((3, 5)))
        groups = random.choice((2, 4, 8))
        layers = {
            "3x3": sample_conv(3),
            "1x1": sample_conv(1),
            "depthwise": depthwise._replace(filters=depthwise.channels, groups=depthwise.channels),
            "grouped": sample_conv(3)._replace(groups=groups),
        }
        for (kind, layer), interface in zip(layers.items(), interfaces, strict=False):
            build = partial(_build_integer_case, int8.build_convolution_case, layer, interface)
            yield Row(f"quantized_conv2d {kind}", f"{layer} g{layer.groups}, {interface}", build)
        for (low, high), interface in zip(((1, 16), (17, 600)), interfaces, strict=False):
            sizes = (
                _sample_log_uniform(random, low, high),
                8 * sample_channels(),
                _sample_log_uniform(random, 100, 4096),
            )
            build = partial(_build_integer_case, int8.build_linear_case, *sizes, interface)
            yield Row(f"quantized_linear {low} to {high} rows", f"{Matmul(*sizes)}, {interface}", build)


def _generate_cast_rows(random: Random) -> Iterator[Row]:
    for (format, dtype), interface in zip(product(WEIGHT_FORMATS, CAST_DTYPES), cycle(INTERFACE_CYCLE)):
        width = BLOCK_SIZE * random.choice((1, 3, 8, 24))
        shape = _sample_log_uniform(random, MIN_ELEMENTS, MAX_ELEMENTS) // width, width
        rule = random.choice(SCALE_RULES)
        name = f"{format} {format_dtype(dtype)} {shape[0]}x{width}"
        yield Row(
            "cast to MX",
            f"{name} {rule}, {interface}",
            partial(casts.build_cast_to_case, shape, format, dtype, rule, GOAL, interface),
        )
        yield Row(
            "cast from MX",
            f"{name}, {interface}",
            partial(casts.build_cast_from_case, shape, format, dtype, GOAL, interface),
        )


def _build_product_case(layer: Layer, formats: Formats, interface: str) -> BenchmarkCase:
    case = ProductCase.build(layer, formats)
    dtype = torch.bfloat16 if interface == "bfloat16 layer" else torch.float32
    peers = [*make_onednn_peers(case), *(make_onednn_peers(case, dtype) if dtype != torch.float32 else [])]
    if isinstance(layer, Matmul):
        peers.append(
            Peer("F.linear", partial(layer.run_float, case.input.values, case.weight.values, case.bias))
        )
    peers_with_goal = assign_goal(GOAL, peers)
    if interface in INTERFACES:
        return BenchmarkCase(
            case.make_call(interface), peers_with_goal, case.compute_limit(), MAX_LIMIT_RATIO
        )
    module_interface = {"compiled layer": "compiled", "exported layer": "exported"}.get(interface, "eager")
    call = case.make_module_call(dtype, module_interface)
    return BenchmarkCase(
        call, peers_with_goal, case.compute_limit(), MAX_LIMIT_RATIO, convert_output=permute_to_nhwc
    )


def _generate_layers(random: Random) -> Iterator[tuple[str, Layer]]:
    def sample_channels(max_block_count: int) -> int:
        return BLOCK_SIZE * _sample_log_uniform(random, 1, max_block_count)

    def sample_conv() -> Conv:
        size = _sample_log_uniform(random, 9, 80)
        channels = _sample_log_uniform(random, 24, 384)
        return Conv(size, sample_channels(12), channels, kernel=3, batch=random.choice((1, 1, 2, 3)))

    def sample_matmul(rows: int) -> Matmul:
        return Matmul(rows, 4 * sample_channels(32), _sample_log_uniform(random, 100, 4096))

    for _ in range(ROWS_PER_KIND):
        groups = random.choice((2, 3, 4))
        yield "conv 3x3", sample_conv()
        yield "conv 1x1", sample_conv()._replace(kernel=1, in_channels=sample_channels(32))
        yield "conv stride 2", sample_conv()._replace(kernel=random.choice((1, 3, 5)), stride=2)
        yield (
            "conv 7x7 planes",
            sample_conv()._replace(size=7, kernel=random.choice((1, 3)), in_channels=2 * sample_channels(16)),
        )
        yield "conv few outputs", sample_conv()._replace(out_channels=random.randint(1, 20))
        yield (
            "conv 5x5 or dilated",
            sample_conv()._replace(**random.choice(({"kernel": 5}, {"dilation": 2}, {"dilation": 3}))),
        )
        yield (
            "conv grouped",
            sample_conv()._replace(
                in_channels=groups * sample_channels(4),
                out_channels=groups * random.randint(8, 96),
                groups=groups,
            ),
        )
        yield "matmul 1 row", sample_matmul(1)
        yield "matmul 2 to 16 rows", sample_matmul(random.randint(2, 16))
        yield "matmul", sample_matmul(_sample_log_uniform(random, 17, 600))


def _generate_product_rows(random: Random) -> Iterator[Row]:
    pairs = [Formats(*pair) for pair in product(FORMATS, WEIGHT_FORMATS)]
    # Half of the rows use a weight format with its default activations.
    pairs += 6 * [*(Formats(format, format) for format in FORMATS), Formats("mxint8", "nvfp4")]
    random.shuffle(pairs)
    for (kind, layer), formats, interface in zip(
        _generate_layers(random), cycle(pairs), cycle(LAYER_INTERFACE_CYCLE)
    ):
        yield Row(
            kind, f"{layer} {formats}, {interface}", partial(_build_product_case, layer, formats, interface)
        )


def generate_rows(seed: int) -> Iterator[Row]:
    for generate_family_rows in (
        _generate_affine_rows,
        _generate_lookup_table_rows,
        _generate_integer_product_rows,
        _generate_cast_rows,
        _generate_product_rows,
    ):
        yield from generate_family_rows(Random(seed))
