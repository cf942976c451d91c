"""The add's values. Layouts are in test_affine_layouts.py."""

import itertools
import random

import pytest
import torch

from .support.compare import assert_matches_reference
from .support.inputs import (
    BYTE_DTYPES,
    INTEGER_DTYPES,
    LARGE_SIZE,
    get_limits,
    make_all_pairs,
    make_all_values,
    make_edge_case_integers,
    make_random_bounds,
    make_random_integers,
    make_random_scale,
    make_random_zero_point,
)
from .support.layouts import LAYOUTS
from .support.runtime_inputs import ADD_MODES, TIE_HEAVY_SCALES, make_add_arguments, make_add_scales
from .support.state import use_thread_count

FLOAT_TIE_SCALES = [
    *TIE_HEAVY_SCALES,
    (0.25, 0.75, 1.0),
    (1 / 3, 1 / 3, 2 / 3),
    (0.007, 0.021, 0.014),
    (1.0, 1.0, 1.0),
    (1.0, 2.0**-24, 2.0),
]
EXTREME_SCALES = [
    (2.0**-20, 1.0, 1.0),
    (512.0, 1.0, 1.0),
    (512.0, 512.0, 1.0),
    (1.0, 1.0, 2.0**-30),
    (1.0, 1.0, 2.0**30),
    (0.0, 1.0, 1.0),
    (0.0, 0.0, 1.0),
    (1e-42, 1e-39, 2.0**-126),
    (1e36, 1e36, 3e38),  # The reciprocal is subnormal.
    (3e38, 3e38, 1e38),  # Both terms overflow, and opposite infinities give NaN.
    (1e30, 1e30, 1e-30),
]


def check_add(a, b, scales, zero_points, **options):
    assert_matches_reference(
        "quantized_add_per_tensor", *make_add_arguments(a, b, scales, zero_points), **options
    )


def make_zero_points(dtype):
    return [make_random_zero_point(dtype) for _ in range(3)]


def make_typical_scales():
    a_scale = make_random_scale()
    b_scale = make_random_scale()
    return a_scale, b_scale, (a_scale + b_scale) * make_random_scale(-2, 1)


@pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)
@pytest.mark.parametrize("copies", [1, 3], ids=["once", "large"])
class TestAllPairs:
    @pytest.fixture
    def pairs(self, dtype, copies):
        return [operand.repeat(copies) for operand in make_all_pairs(dtype)]

    def test_ties_and_extremes(self, isa, pairs, dtype):
        for scales in FLOAT_TIE_SCALES + EXTREME_SCALES:
            check_add(*pairs, scales, make_zero_points(dtype))

    def test_zero_points_at_dtype_limits(self, isa, pairs, dtype):
        low, high = get_limits(dtype)
        for zero_points in [(0, 0, 1), (low, low, low), (high, high, high), (low, high, low), (high, low, 0)]:
            check_add(*pairs, (0.1, 0.1, 0.2), zero_points)

    def test_random_scales(self, isa, pairs, dtype, copies):
        for _ in range(60 // copies):
            check_add(*pairs, make_typical_scales(), make_zero_points(dtype))

    def test_bounds_and_fused_relu(self, isa, pairs, dtype):
        for _ in range(3):
            scales = make_typical_scales()
            zero_points = make_zero_points(dtype)
            check_add(*pairs, scales, zero_points, **make_random_bounds(dtype))
            check_add(*pairs, scales, zero_points, quant_min=zero_points[2])


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_edge_case_values_of_each_dtype(isa, dtype):
    a = make_edge_case_integers(dtype).repeat(5)
    b = a[torch.randperm(len(a))]
    for scales in [*FLOAT_TIE_SCALES, *EXTREME_SCALES, *(make_typical_scales() for _ in range(10))]:
        check_add(a, b, scales, [0, 0, 0])
        check_add(a, b, scales, make_zero_points(dtype), **random.choice([{}, make_random_bounds(dtype)]))
        check_add(a, b, scales, random.choices(get_limits(dtype), k=3))


@pytest.mark.parametrize("dtype", BYTE_DTYPES, ids=str)
@pytest.mark.parametrize("compute", ADD_MODES)
class TestIntegerAdds:
    def test_all_pairs(self, isa, dtype, compute):
        subnormal_scales = 1e-39, 3e-40, 2.0**-126
        for scales in [*make_add_scales(compute, 4), subnormal_scales]:
            bounds = random.choice([{}, {}, make_random_bounds(dtype)])
            check_add(*make_all_pairs(dtype), scales, make_zero_points(dtype), compute=compute, **bounds)

    def test_zero_points_at_dtype_limits(self, isa, dtype, compute):
        """These give the largest accumulators."""
        values = make_all_values(dtype)[::5]
        a, b = (operand.flatten() for operand in torch.meshgrid(values, values, indexing="ij"))
        for scales in make_add_scales(compute, 0):
            for zero_points in itertools.product(get_limits(dtype), repeat=3):
                check_add(a, b, scales, zero_points, compute=compute)

    def test_sizes_around_vector_widths_and_large(self, isa, dtype, compute):
        for size in [0, 1, 7, 15, 16, 17, 31, 33, 63, 65, 127, 129, 1000, LARGE_SIZE]:
            a, b = make_random_integers([2, size], dtype)
            with use_thread_count(3):
                check_add(a, b, (0.3, 0.1, 0.2), make_zero_points(dtype), compute=compute)

    def test_layouts_and_broadcasting(self, isa, dtype, compute):
        for apply_layout in LAYOUTS.values():
            full = apply_layout(make_random_integers([3, 24, 7, 9], dtype))
            for shape in [[], [9], [24, 1, 1], [3, 1, 7, 1], full.shape]:
                other = make_random_integers(shape, dtype)
                for a, b in [(full, other), (other, full)]:
                    check_add(a, b, (0.3, 0.1, 0.2), make_zero_points(dtype), compute=compute)
