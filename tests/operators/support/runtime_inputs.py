"""Inputs on which the runtimes' formulas differ, and scales at the limits that the integer adds accept."""

import torch

from .inputs import make_random_scale

_BELOW_ONE = 1 - 2.0**-24  # The largest float32 below 1.
TIE_HEAVY_SCALES = [(0.5, 0.5, 1.0), (0.1, 0.1, 0.2), (0.3, 0.1, 0.2), (1.0, 1.0, 6.0)]
_EXTREME_SCALES = {
    "xnnpack": [
        (2.0**-10, 2.0**-10, 1.0),
        (2.0**8 * _BELOW_ONE, 2.0**8 * _BELOW_ONE, 1.0),
        (2.0**8 * _BELOW_ONE, 2.0**-10, 1.0),
        (2.0**-10, 2.0**8 * _BELOW_ONE, 1.0),
        (_BELOW_ONE, 0.3, 1.0),  # The multiplier rounds up to 2^21.
        (0.5 + 2.0**-22, 0.5, 1.0),  # The multiplier is a tie, which rounds to even.
        (0.5 - 2.0**-22, 0.5, 1.0),
        (2.0**-126, 2.0**-125, 2.0**-124),
        (3e38, 1e38, 3e38),
    ],
    "litert": [
        (2.0**19 * _BELOW_ONE, 2.0**19 * _BELOW_ONE, 1.0),
        (2.0**19 * _BELOW_ONE, 1.0, 1.0),
        (2.0**18, 2.0**18 - 1, 1.0),  # The last shift is 31, which rounds once.
        (1000.0, 1001.0, 1.0),
        (2.0**-31, 1.0, 2.0),  # The smallest ratio that has a multiplier.
        (1.0, 1e-30, 2.0),
        (1.0, 1.0, 300.0),
        (1.0, 1.0, 1e30),
        (2.0**-130, 2.0**-128, 2.0**-126),
        (3e38, 1e38, 3e38),  # Twice the larger scale overflows float32.
    ],
}
ADD_MODES = list(_EXTREME_SCALES)


def make_near_ties(scale):
    """The float32 values nearest to each multiple of `scale / 2` in the 8-bit range, and their neighbors."""
    x = torch.arange(-520, 520) / 2 * scale
    return torch.cat([x, x.nextafter(2 * x), x.nextafter(0 * x)])


def make_add_arguments(a, b, scales, zero_points=(0, 0, 0)):
    """`scales` and `zero_points` are those of `a`, `b` and the result."""
    a_parameters, b_parameters, out_parameters = zip(scales, zero_points, strict=True)
    return a, *a_parameters, b, *b_parameters, *out_parameters


def make_add_scales(compute, random_count):
    """Scales with many ties, scales at the limits that `compute` accepts, and random ones."""
    random_scales = [[make_random_scale(-7, 0) for _ in range(3)] for _ in range(random_count)]
    return [*TIE_HEAVY_SCALES, *_EXTREME_SCALES[compute], *random_scales]


def round_to_float32(number):
    return torch.tensor(number, dtype=torch.float32).item()
