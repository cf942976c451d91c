"""Random and exhaustive inputs for the affine operators."""

import random

import torch

BYTE_DTYPES = [torch.int8, torch.uint8]
INTEGER_DTYPES = [*BYTE_DTYPES, torch.int16, torch.int32]
FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FLOAT_ROUNDINGS = ["half_even", "half_up", "half_away"]
INTEGER_ROUNDINGS = [*FLOAT_ROUNDINGS, "double"]

# At this element count, the kernels use multiple threads and lookup tables.
LARGE_SIZE = 150_001


def get_limits(dtype):
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def make_random_integers(shape, dtype):
    """Wide dtypes get values of every magnitude, so that not all results saturate."""
    low, high = get_limits(dtype)
    values = torch.randint(low, high + 1, shape)
    if dtype not in BYTE_DTYPES:
        values >>= torch.randint(torch.iinfo(dtype).bits - 4, shape)
    return values.to(dtype)


def make_all_values(dtype):
    low, high = get_limits(dtype)
    return torch.arange(low, high + 1).to(dtype)


def make_edge_case_integers(dtype):
    """The dtype's limits, small values, the neighbors of each power of two, and random values."""
    low, high = get_limits(dtype)
    powers = [sign * 2**power + step for sign in (1, -1) for power in range(32) for step in (-1, 0, 1)]
    in_range = [value for value in [*powers, *range(-128, 256)] if low <= value <= high]
    return torch.cat([torch.tensor(in_range, dtype=dtype), make_random_integers([301], dtype)])


def make_all_16_bit_floats(dtype):
    return make_all_values(torch.int16).view(dtype)


def make_edge_case_floats(dtype):
    """Ties and their neighbors, the limits of each integer range, non-finite and random values."""
    if dtype.itemsize == 2:
        return make_all_16_bit_floats(dtype)
    info = torch.finfo(dtype)
    range_limits = [
        2.0**power + step for power in (7, 8, 15, 22, 23, 24, 31, 32) for step in (-1, -0.5, 0, 0.5)
    ]
    special = [*range_limits, 3e9, 1e30, info.max, info.tiny, info.tiny / 8, torch.inf, torch.nan]
    points = torch.cat([torch.arange(600, dtype=dtype) / 2, torch.tensor(special, dtype=dtype)])
    neighbors = [points.nextafter(torch.tensor(end, dtype=dtype)) for end in (0, torch.inf)]
    random_values = torch.randn(1001, dtype=dtype) * 2 ** (40 * torch.rand(1001, dtype=dtype) - 8)
    magnitudes = torch.cat([points, *neighbors])
    return torch.cat([magnitudes, -magnitudes, random_values])


def make_all_pairs(dtype):
    """Two contiguous vectors that hold the 65,536 pairs of 8-bit values."""
    values = make_all_values(dtype)
    return values.repeat_interleave(256), values.repeat(256)


def make_random_scale(low_exponent=-8, high_exponent=2):
    return 2 ** random.uniform(low_exponent, high_exponent)


def make_random_scales(shape, dtype=torch.float32):
    return 2 ** (3 * torch.rand(shape, dtype=dtype) - 4)


def make_random_zero_point(dtype):
    return make_random_integers([], dtype).item()


def make_random_zero_points(shape, dtype):
    return make_random_integers(shape, dtype).long()


def make_random_bounds(dtype):
    low, high = sorted(make_random_integers([2], dtype).tolist())
    return {"quant_min": low, "quant_max": high}


def repeat_values(values, dtype, repeat_count=131):
    """Repeats values beyond any vector width, so that both a loop's body and its tail process each."""
    return torch.tensor(values, dtype=dtype).repeat(repeat_count)
