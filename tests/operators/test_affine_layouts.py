"""Results of the affine operators depend on no size, stride, broadcast or thread count."""

import itertools

import pytest
import torch

import torch_qops
from torch_qops import reference

from .support.compare import assert_matches_reference, assert_same_bits, get_effective_strides
from .support.inputs import INTEGER_DTYPES, make_random_integers, make_random_scales, make_random_zero_points
from .support.layouts import LAYOUTS, make_stride_2_view, to_channels_last
from .support.state import run_at_each_thread_count

SMALL_SHAPES = [[2, 3, 9, 11], [3, 24, 7, 7], [2, 67, 1, 3], [1, 5, 3, 130]]
LARGE_SHAPES = [[2, 3, 151, 149], [5, 24, 31, 33], [3, 700, 7, 7]]
TAIL_SIZES = [
    *range(18),
    *(size + step for size in (32, 48, 64, 128, 256, 1024, 4096) for step in (-1, 0, 1)),
]


def make_unary_calls(shape, parameter_shape, apply_layout=torch.Tensor.contiguous):
    """Each operator that takes parameters per channel, as its name, arguments and keywords."""
    floats = apply_layout(8 * torch.randn(shape))
    codes = apply_layout(make_random_integers(shape, torch.uint8))
    accumulators = apply_layout(make_random_integers(shape, torch.int32))
    scale = make_random_scales(parameter_shape)
    other_scale = make_random_scales(parameter_shape)
    zero_point = make_random_zero_points(parameter_shape, torch.uint8)
    return [
        ("quantize", (floats, scale, zero_point, torch.uint8), {}),
        ("dequantize", (codes, scale, zero_point), {}),
        ("requantize", (codes, scale, zero_point, other_scale, zero_point, torch.uint8), {}),
        ("requantize", (accumulators, scale, 0, 3.0, -5, torch.int8), {}),
        ("requantize", (accumulators, scale, 0, 3.0, -5, torch.int8), {"compute": "int64"}),
        ("rescale", (accumulators, *reference.quantize_multiplier(scale), 1, -5, torch.int16), {}),
    ]


def check_unary(shape, parameter_shape, apply_layout=torch.Tensor.contiguous, **keywords):
    for name, args, options in make_unary_calls(shape, parameter_shape, apply_layout):
        assert_matches_reference(name, *args, **options, **keywords)


def append_add_parameters(a, b):
    return a, 0.1, 3, b, 0.3, 7, 0.4, 9


def check_add(a, b):
    assert_matches_reference("quantized_add_per_tensor", *append_add_parameters(a, b))


def test_sizes_around_vector_widths(isa):
    for size in TAIL_SIZES:
        check_unary([size], [])
        check_unary([size], [size], axis=0)
        for dtype in INTEGER_DTYPES:
            check_add(make_random_integers([size], dtype), make_random_integers([size], dtype))


@pytest.mark.parametrize("shape", [[], [0], [0, 4], [4, 0], [2, 0, 3]], ids=str)
def test_empty_and_zero_dimensional(isa, shape):
    check_unary(shape, [])
    for axis, size in enumerate(shape):
        check_unary(shape, [size], axis=axis)
    assert_matches_reference("quantize_multiplier", make_random_scales(shape))


@pytest.mark.parametrize("apply_layout", LAYOUTS.values(), ids=LAYOUTS)
def test_per_tensor_and_on_each_axis(isa, apply_layout):
    for shape in SMALL_SHAPES:
        check_unary(shape, [], apply_layout)
        for axis in (0, 1, 2, -1):
            check_unary(shape, [shape[axis]], apply_layout, axis=axis)
    assert_matches_reference("quantize_multiplier", apply_layout(make_random_scales(SMALL_SHAPES[0])))


@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
@pytest.mark.parametrize("name", ["contiguous", "channels_last", "channel_slice"])
def test_large_per_channel(isa, shape, name):
    check_unary(shape, [shape[1]], LAYOUTS[name], axis=1)


@pytest.mark.parametrize("name", ["contiguous", "channels_last_slice", "stride_2"])
def test_large_per_tensor(isa, name):
    check_unary(LARGE_SHAPES[1], [], LAYOUTS[name])


@pytest.mark.parametrize(
    "apply_layout", [torch.Tensor.contiguous, to_channels_last], ids=["contiguous", "channels_last"]
)
def test_parameters_broadcast_over_any_axes(isa, apply_layout):
    """This covers per token, which is every axis but the last."""
    shape = [2, 5, 3, 37]
    for parameter_shape in itertools.product(*[(1, size) for size in shape]):
        check_unary(shape, parameter_shape, apply_layout)
    check_unary(shape, [5, 1, 1], apply_layout)
    check_unary(shape, [37], apply_layout)


def test_large_per_token(isa):
    check_unary([3, 197, 192], [3, 197, 1])


@pytest.mark.parametrize("columns", [2, 3, 4, 7, 8, 15, 17])
def test_per_token_with_short_rows(isa, columns):
    check_unary([1501, columns], [1501, 1])


def test_each_parameter_has_its_own_shape_and_strides(isa):
    x = make_random_integers([4, 5, 37], torch.int16)
    in_scale = make_stride_2_view(make_random_scales([5, 37]))
    out_scale = make_random_scales([1]).expand(4, 1, 1)
    in_zero_point = make_random_zero_points([37, 4], torch.int8).T.unsqueeze(1)
    for compute in ("float32", "float64", "int64"):
        parameters = in_scale, in_zero_point, out_scale, torch.tensor([7])
        assert_matches_reference("requantize", x, *parameters, torch.int16, compute=compute)


def test_one_element_is_per_tensor_on_any_axis(isa):
    check_unary([4, 37], [1], axis=1)


def test_expanded_input(isa):
    check_unary([4, 5, 37], [5], lambda x: x[:, :1].expand_as(x), axis=1)
    check_unary([4, 5, 37], [37], lambda x: x[..., :1].expand_as(x), axis=2)


def test_many_dimensions(isa):
    shape = [2] * 10
    check_unary(shape, [2, 1] * 5, LAYOUTS["reversed_axes"])
    check_add(make_random_integers([2, 1] * 5, torch.int8), make_random_integers([1, 2] * 5, torch.int8))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32], ids=str)
def test_add_with_any_two_layouts(isa, dtype):
    a = make_random_integers([2, 24, 7, 7], dtype)
    b = make_random_integers([2, 24, 7, 7], dtype)
    for apply_a_layout, apply_b_layout in itertools.product(LAYOUTS.values(), repeat=2):
        check_add(apply_a_layout(a), apply_b_layout(b))


@pytest.mark.parametrize("shape", [*SMALL_SHAPES, *LARGE_SHAPES], ids=str)
@pytest.mark.parametrize("name", ["contiguous", "channels_last"])
def test_add_broadcasts_either_operand(isa, shape, name):
    batch, channels, height, width = shape
    full = LAYOUTS[name](make_random_integers(shape, torch.int8))
    for small_shape in ([], [channels, 1, 1], [width], [batch, 1, height, 1], [1, channels, height, width]):
        small = make_random_integers(small_shape, torch.int8)
        check_add(full, small)
        check_add(small, full)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_add_broadcasts_both_operands(isa, dtype):
    for a_shape, b_shape in [([37, 1], [1, 131]), ([3, 1, 70], [5, 1]), ([0, 1], [4]), ([1], [])]:
        check_add(make_random_integers(a_shape, dtype), make_random_integers(b_shape, dtype))


@pytest.mark.parametrize("module", [torch_qops, reference], ids=["kernel", "reference"])
def test_result_has_the_layout_of_the_first_full_shape_operand(module):
    contiguous = make_random_integers([2, 3, 4, 5], torch.int8)
    channels_last = to_channels_last(contiguous)
    for a, b, expected in [
        (channels_last, contiguous, channels_last),
        (contiguous, channels_last, contiguous),
        (contiguous[:1], channels_last, channels_last),
        (channels_last[:1], channels_last[:, :1], contiguous),
    ]:
        assert get_effective_strides(
            module.quantized_add_per_tensor(*append_add_parameters(a, b))
        ) == get_effective_strides(expected)
    assert get_effective_strides(
        module.dequantize(LAYOUTS["channels_last_slice"](contiguous), 1.0, 0)
    ) == get_effective_strides(channels_last)


@pytest.mark.parametrize("name", ["contiguous", "channels_last_slice"])
def test_same_bits_at_every_thread_count(isa, name):
    shape = [5, 24, 61, 53]
    apply_layout = LAYOUTS[name]
    a = apply_layout(make_random_integers(shape, torch.int8))
    b = apply_layout(make_random_integers(shape, torch.int8))
    calls = [
        *make_unary_calls(shape, [24, 1, 1], apply_layout),
        ("quantized_add_per_tensor", append_add_parameters(a, b), {}),
    ]

    def run_calls(module=torch_qops):
        return [getattr(module, operator)(*args, **keywords) for operator, args, keywords in calls]

    expected = run_calls(reference)
    for results in run_at_each_thread_count(run_calls):
        assert_same_bits(results, expected)
