"""The integer flow in Python's unbounded integers and fractions, sharing no code with the references."""

import math
from fractions import Fraction

HALF = Fraction(1, 2)


def round_fraction(value, rounding):
    if rounding == "half_even":
        return round(value)
    if rounding == "half_away" and value < 0:
        return -math.floor(HALF - value)
    return math.floor(value + HALF)


def rescale(x, multiplier, shift, in_zero_point, out_zero_point, bounds, rounding):
    product = (x - in_zero_point) * multiplier
    if rounding == "double" and shift > 31:
        product += -(2**30) if x < in_zero_point else 2**30
    result = round_fraction(Fraction(product, 2**shift), rounding) + out_zero_point
    return min(max(result, bounds[0]), bounds[1])


def quantize_multiplier(scale):
    fraction, exponent = math.frexp(scale)
    multiplier = round_fraction(Fraction(fraction) * 2**31, "half_away")
    if multiplier == 2**31:
        multiplier = 2**30
        exponent = exponent + 1
    shift = 31 - exponent
    if scale == 0 or shift > 62:
        return 0, 62
    return (2**31 - 1, 0) if shift < 0 else (multiplier, shift)
