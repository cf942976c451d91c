"""The integer convolution, linear layer and table lookup against their references, bit for bit."""

import functools
import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import torch_qops
from torch_qops import reference

from .support.compare import describe_value
from .support.inputs import BYTE_DTYPES, FLOAT_DTYPES, INTEGER_DTYPES
from .support.layouts import reverse_stride_order, to_channels_first
from .support.state import reseed, use_thread_count

DTYPE_PAIRS = list(itertools.product(BYTE_DTYPES, BYTE_DTYPES))
ONE = torch.ones(1)
NO_PADDING = {"pad": [0, 0, 0, 0], "stride": [1, 1], "dilation": [1, 1]}
ACCUMULATORS = {"out_scale": 1.0, "out_zero_point": 0, "dtype": torch.int32}


@pytest.fixture(params=[1, 2], ids=["1 thread", "2 threads"])
def thread_count(request):
    with use_thread_count(request.param):
        yield


def make_integers(shape, dtype):
    """Uniform over the dtype, or in one call of four only its two extremes."""
    limits = torch.iinfo(dtype)
    if random.random() < 0.25:
        return torch.where(torch.rand(shape) < 0.5, limits.min, limits.max).to(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def make_zero_point(dtype):
    limits = torch.iinfo(dtype)
    return random.choice([0, limits.min, limits.max, random.randint(limits.min, limits.max)])


def make_strided(tensor):
    """The same values: dense in most calls, else with gaps, an offset or reversed dimension order."""
    layout = random.randrange(10)
    if layout == 0:
        return torch.stack([tensor, ~tensor if not tensor.is_floating_point() else -tensor], -1)[..., 0]
    if layout == 1:
        return F.pad(tensor, (1, 2))[..., 1:-2]
    if layout == 2:
        return reverse_stride_order(tensor)
    if layout == 3 and tensor.dim() == 4:
        return to_channels_first(tensor)
    return tensor


def make_arguments(x_shape, weight_shape):
    """Random arguments other than the geometry. Half of the calls are typical of a quantized model."""
    is_typical = random.random() < 0.5
    x_dtype = random.choice(BYTE_DTYPES)
    weight_dtype = torch.int8 if is_typical else random.choice(BYTE_DTYPES)
    dtype = random.choice((*BYTE_DTYPES, torch.float32) if is_typical else INTEGER_DTYPES * 2 + FLOAT_DTYPES)
    filters = weight_shape[0]
    channel_shapes = [(filters,), (filters,), (1,), ()]
    arguments = {
        "x": make_strided(make_integers(x_shape, x_dtype)),
        "x_zero_point": make_zero_point(x_dtype),
        "weight": make_strided(make_integers(weight_shape, weight_dtype)),
        "dtype": dtype,
    }
    if not is_typical:
        if random.random() < 0.6:
            zero_points = make_integers(random.choice(channel_shapes), weight_dtype)
            arguments["weight_zero_point"] = zero_points.to(random.choice([weight_dtype, torch.int64]))
        computes = [None, "float32", "float64"] + ([] if dtype.is_floating_point else ["int64"])
        arguments["compute"] = random.choice(computes)
        roundings = ["half_even", "half_up", "half_away"] + ["double"] * (arguments["compute"] == "int64")
        arguments["rounding"] = random.choice(roundings)

    # The scales put most results inside the output range. Powers of two produce ties.
    magnitude = 150 * 100 * max(1, torch.Size(weight_shape[1:]).numel()) ** 0.5
    output_range = 100 if dtype in BYTE_DTYPES else 10000
    scale_shape = random.choice(channel_shapes)
    if random.random() < 0.3:
        x_scale = 0.5
        weight_scale = 2.0 ** torch.randint(-2, 2, scale_shape)
        out_scale = 2.0 ** max(0, int(magnitude / output_range).bit_length() - random.randrange(3))
    else:
        x_scale = random.uniform(0.01, 0.1)
        weight_scale = torch.rand(scale_shape, dtype=random.choice([torch.float32, torch.float64])) + 0.1
        out_scale = x_scale * magnitude / output_range
    arguments |= {"x_scale": x_scale, "weight_scale": weight_scale, "out_scale": out_scale}

    bias = torch.randn(filters) * magnitude / 4
    biases = [None, bias.int()] + ([] if arguments.get("compute") == "int64" else [bias * x_scale])
    bias = random.choice(biases)
    arguments["bias"] = None if bias is None else make_strided(bias)
    arguments["out_zero_point"] = 0
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        zero_point = (limits.min + limits.max) // 2 + random.randint(-60, 60)
        arguments["out_zero_point"] = make_zero_point(dtype) if random.random() < 0.15 else zero_point
        if random.random() < 0.3:
            arguments["quant_min"] = zero_point - random.choice([0, 40])
            arguments["quant_max"] = random.choice([None, zero_point + 50])
    if random.random() < 0.15:
        for name in ("x_scale", "x_zero_point", "out_scale", "out_zero_point"):
            arguments[name] = torch.tensor(arguments[name])
    return arguments


def make_convolution(channels, filters, kernel, *, groups=1, stride=None, dilation=None, max_size=12):
    stride = stride or [random.choice([1, 1, 2, 3]) for _ in kernel]
    dilation = dilation or [random.choice([1, 1, 1, 2, 3]) for _ in kernel]
    windows = [(size - 1) * step + 1 for size, step in zip(kernel, dilation, strict=True)]
    if random.random() < 0.6:
        pad = [window // 2 for window in windows for _ in range(2)]
    else:
        pad = [random.choice([0, 0, 1, 2, window + 1]) for window in windows for _ in range(2)]
    sizes = [
        max(random.randint(1, max_size), window - pad[2 * axis] - pad[2 * axis + 1])
        for axis, window in enumerate(windows)
    ]
    x_shape = (random.choice([1, 1, 2, 3]), *sizes, channels * groups)
    arguments = make_arguments(x_shape, (filters * groups, *kernel, channels))
    return arguments | {"pad": pad, "stride": stride, "dilation": dilation, "groups": groups}


def choose_size(limit):
    """Favors the sizes next to a multiple of a vector or tile width."""
    sizes = [
        base + offset for base in (2, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512) for offset in (-1, 0, 0, 1)
    ]
    return random.choice([random.randint(1, limit), random.choice([size for size in sizes if size <= limit])])


def choose_kernel():
    return [random.choice([1, 2, 3, 3, 5]) for _ in range(2)]


def make_depthwise(multiplier):
    kernel = random.choice([[3, 3], [3, 3], [5, 5], [7, 7], choose_kernel()])
    geometry = random.choice([{}, *({"stride": [step, step], "dilation": [1, 1]} for step in (1, 2))])
    return make_convolution(1, multiplier, kernel, groups=choose_size(150), max_size=20, **geometry)


def make_stem():
    size, step = random.choice([(7, 2), (3, 2), (3, 1), (4, 4), (5, 1), (16, 16)])
    channels = random.choice([3, 3, 3, 1, 2, 4])
    geometry = {"stride": [step, step], "dilation": [1, 1], "max_size": 45}
    return make_convolution(channels, choose_size(70), [size, size], **geometry)


def make_3x3(max_channels, max_size):
    geometry = {"stride": [1, 1], "dilation": [1, 1], "max_size": max_size}
    return make_convolution(choose_size(max_channels), choose_size(130), [3, 3], **geometry)


def make_linear():
    leading = random.choice([(), (1,), (random.randint(2, 9),), (choose_size(130),), (2, 1, choose_size(20))])
    channels = choose_size(random.choice([70, 600, 5000]))
    return make_arguments((*leading, channels), (choose_size(130), channels))


def make_per_row_linear():
    arguments = make_linear()
    x = arguments["x"]
    shape = (*x.shape[:-1], 1)
    if random.random() < 0.7:
        arguments["x_zero_point"] = make_strided(make_integers(shape, x.dtype))
    if arguments.get("compute") != "int64" and random.random() < 0.8:
        arguments["x_scale"] = make_strided((torch.rand(shape) + 0.5) * arguments["x_scale"])
    return arguments


# Each family's generator and number of calls.
FAMILIES = {
    "general": (lambda: make_convolution(choose_size(70), choose_size(70), choose_kernel()), 120),
    "pointwise": (lambda: make_convolution(choose_size(300), choose_size(130), [1, 1], max_size=20), 50),
    "grouped": (
        lambda: make_convolution(
            choose_size(20), choose_size(20), choose_kernel(), groups=random.randint(2, 5)
        ),
        40,
    ),
    "narrow groups": (
        lambda: make_convolution(
            random.randint(1, 8), random.randint(1, 8), choose_kernel(), groups=random.choice([6, 8, 17, 32])
        ),
        20,
    ),
    "depthwise": (lambda: make_depthwise(1), 100),
    "depthwise multiplier": (lambda: make_depthwise(random.randint(2, 5)), 30),
    "stem": (make_stem, 60),
    "3x3": (lambda: make_3x3(130, 18), 100),
    "3x3 large image": (lambda: make_3x3(70, 60), 10),
    "3x3 many channels": (lambda: make_3x3(1100, 15), 10),
    "linear": (make_linear, 120),
    "linear per row": (make_per_row_linear, 60),
}


def get_operator(namespace, arguments):
    return namespace.quantized_conv2d if "pad" in arguments else namespace.quantized_linear


def check_call(arguments, expected=None):
    if expected is None:
        expected = get_operator(reference, arguments)(**arguments)
    actual = get_operator(torch_qops, arguments)(**arguments)
    assert actual.is_contiguous()
    torch.testing.assert_close(
        actual,
        expected,
        rtol=0,
        atol=0,
        equal_nan=True,
        msg=lambda text: f"{text}\n{describe_value(arguments)}",
    )


@functools.cache
def make_cases(family):
    """Cached, so that every instruction set and thread count shares one run of the reference."""
    reseed(family)
    make_call, count = FAMILIES[family]
    calls = [make_call() for _ in range(count)]
    return [(arguments, get_operator(reference, arguments)(**arguments)) for arguments in calls]


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_match_the_reference(family, isa, thread_count):
    for arguments, expected in make_cases(family):
        check_call(arguments, expected)


def test_reference_accumulators_match_torch_conv2d():
    for arguments, _ in make_cases("grouped")[:20]:
        geometry = {name: arguments[name] for name in ("stride", "dilation", "groups")}
        x, zero_point, weight, pad = (arguments[name] for name in ("x", "x_zero_point", "weight", "pad"))
        image = F.pad((x.double() - zero_point).permute(0, 3, 1, 2), [*pad[2:], *pad[:2]])
        expected = F.conv2d(image, weight.double().permute(0, 3, 1, 2), **geometry).permute(0, 2, 3, 1)
        actual = reference.quantized_conv2d(
            x, 1.0, zero_point, weight, ONE, None, pad, **geometry, **ACCUMULATORS
        )
        assert torch.equal(actual.double(), expected)


def make_extremes(shape, dtype):
    """Along the first dimension: all minimum, all maximum, and random extremes."""
    limits = torch.iinfo(dtype)
    values = torch.where(torch.rand(shape) < 0.5, limits.min, limits.max).to(dtype)
    values[0] = limits.min
    values[1] = limits.max
    return values


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), DTYPE_PAIRS)
@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((3, 32768), (3, 32768)),
        ((13, 32768), (17, 32768)),
        ((3, 2, 3, 8192), (3, 2, 2, 8192)),
        ((3, 6, 6, 3640), (3, 3, 3, 3640)),
        ((3, 14, 14, 256), (32, 3, 3, 256)),
        ((3, 12, 12, 32), (32, 7, 7, 1)),
    ],
    ids=["gemv", "gemm", "2x2", "3x3 longest", "3x3 many tiles", "depthwise"],
)
def test_extreme_values_are_exact(x_shape, weight_shape, x_dtype, weight_dtype, isa):
    x = make_extremes(x_shape, x_dtype)
    weight = make_extremes(weight_shape, weight_dtype)
    geometry = NO_PADDING | {"groups": x_shape[-1] // weight_shape[-1]} if x.dim() == 4 else {}
    # Sums reach 255 * 255 * 32768, so adding these biases overflows int32. float64 holds the result.
    bias = torch.tensor([-(2**31), 2**31 - 1, 2**31 - 1], dtype=torch.int32).repeat(11)[: len(weight)]
    weight_limits = torch.iinfo(weight_dtype)
    arguments = geometry | ACCUMULATORS | {"x": x, "x_scale": 1.0, "weight": weight, "weight_scale": ONE}
    for x_zero_point, weight_zero_point, options in [
        (torch.iinfo(x_dtype).min, None, {}),
        (torch.iinfo(x_dtype).max, None, {"bias": bias, "dtype": torch.float64}),
        (torch.iinfo(x_dtype).min, weight_limits.min, {"bias": bias, "dtype": torch.float32}),
        (torch.iinfo(x_dtype).min, weight_limits.max, {"bias": bias, "out_scale": 3.0, "compute": "int64"}),
    ]:
        weight_zero_point = None if weight_zero_point is None else torch.tensor(weight_zero_point)
        zero_points = {"x_zero_point": x_zero_point, "weight_zero_point": weight_zero_point}
        check_call(arguments | zero_points | {"bias": None} | options)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float32])
@pytest.mark.parametrize(
    "options",
    [
        {"x_scale": 0.0},
        {"x_scale": 1e30, "out_scale": 1e-30},
        {"x_scale": 1e6},
        {"x_scale": 1e-30, "out_scale": 1e12},
        {"weight_scale": torch.tensor([0.0, 1e-42, 3e38, 0.1])},
        {"weight_scale": torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float16)},
        {"x_scale": torch.tensor(0.3, dtype=torch.bfloat16)},
        {"bias": torch.tensor([float("nan"), float("inf"), -float("inf"), 1e30])},
    ],
    ids=str,
)
def test_extreme_scales_and_biases(options, dtype, isa):
    x = torch.randint(-128, 128, (5, 40), dtype=torch.int8)
    x[0] = 0
    arguments = {
        "x": x,
        "x_scale": 0.01,
        "x_zero_point": 0,
        "weight": x[1:],
        "weight_scale": ONE,
        "bias": None,
    }
    check_call(arguments | ACCUMULATORS | {"dtype": dtype} | options)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape"),
    [
        ((0, 8), (4, 8)),
        ((2, 0, 8), (4, 8)),
        ((3, 8), (0, 8)),
        ((3, 0), (4, 0)),
        ((0, 5, 5, 8), (4, 3, 3, 8)),
        ((1, 5, 5, 8), (0, 3, 3, 8)),
        ((1, 5, 5, 0), (4, 3, 3, 0)),
        ((1, 0, 5, 8), (4, 2, 2, 8)),
    ],
)
def test_empty_operands(x_shape, weight_shape, isa):
    geometry = NO_PADDING | {"pad": [1, 1, 1, 1]} if len(weight_shape) == 4 else {}
    for _ in range(5):
        check_call(make_arguments(x_shape, weight_shape) | geometry)


def test_expanded_operands(isa):
    arguments = make_convolution(16, 8, [3, 3])
    for name in ("x", "weight"):
        check_call(arguments | {name: arguments[name][:1, :, :, :1].expand_as(arguments[name])})


def test_a_weight_that_changes_in_place_is_read_again(isa):
    arguments = make_3x3(64, 14)
    check_call(arguments)
    arguments["weight"].data.bitwise_not_()
    check_call(arguments)


def make_int8(values):
    return torch.tensor(values, dtype=torch.int8)


@pytest.mark.parametrize("namespace", [torch_qops, reference], ids=["kernel", "reference"])
class TestKnownResults:
    def test_products_do_not_saturate_in_int16(self, namespace, isa):
        x = make_int8([[127] * 32, [-128] * 32])
        actual = namespace.quantized_linear(x, 1.0, 0, x, ONE, None, **ACCUMULATORS)
        assert actual.tolist() == [[516128, -520192], [-520192, 524288]]

    def test_padding_holds_the_zero_point(self, namespace, isa):
        x = torch.full((1, 2, 2, 1), -3, dtype=torch.int8)
        weight = torch.ones(1, 3, 3, 1, dtype=torch.int8)
        actual = namespace.quantized_conv2d(
            x, 1.0, -5, weight, ONE, None, [1] * 4, [1, 1], [1, 1], **ACCUMULATORS
        )
        assert actual.flatten().tolist() == [8] * 4

    def test_float_bias_beyond_int32_accumulator_units(self, namespace, isa):
        actual = namespace.quantized_linear(
            make_int8([[2]]), 0.5, 0, make_int8([[127]]), ONE * 2**-32, ONE * 3, 1 / 16, 0, torch.int8
        )
        assert actual.item() == 48

    def test_per_channel_scales_with_groups(self, namespace, isa):
        x = make_int8([[[[1, 2, 3, 4]]]])
        weight = torch.ones(4, 1, 1, 2, dtype=torch.int8)
        scales = torch.tensor([1.0, 2.0, 3.0, 4.0])
        actual = namespace.quantized_conv2d(
            x, 1.0, 0, weight, scales, None, **NO_PADDING, **ACCUMULATORS, groups=2
        )
        assert actual.flatten().tolist() == [3, 6, 21, 28]

    def test_per_row_zero_points(self, namespace, isa):
        x = make_int8([[7, 9], [50, 53]])
        weight = make_int8([[1, 2], [-1, 3]])
        actual = namespace.quantized_linear(
            x, 1.0, torch.tensor([[5], [50]]), weight, ONE, None, **ACCUMULATORS
        )
        assert actual.tolist() == [[10, 10], [6, 9]]

    def test_table_starts_at_the_minimum_of_the_dtype(self, namespace, isa):
        table = torch.arange(256).to(torch.uint8)
        assert namespace.lookup_table(make_int8([-128, -1, 0, 127]), table).tolist() == [0, 127, 128, 255]


@pytest.mark.parametrize(("x_dtype", "table_dtype"), DTYPE_PAIRS)
def test_lookup_table_matches_the_reference(x_dtype, table_dtype, isa, thread_count):
    shapes = [(size,) for size in (*range(70), 255, 1000, 300_001)] + [
        (2, 5, 7, 33),
        (3, 0, 2),
        (40, 65),
    ] * 10
    for shape in [(), *shapes]:
        x = torch.randint(256, shape).to(x_dtype)
        x = make_strided(x) if shape else x
        table = make_strided(torch.randperm(256).to(table_dtype))
        expected = reference.lookup_table(x, table)
        actual = torch_qops.lookup_table(x, table)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=x.numel() > 1)
