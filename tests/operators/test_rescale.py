"""The integer flow, kernels and references alike, against Python's unbounded integers."""

import functools
import random

import pytest
import torch

import torch_qops
from torch_qops import reference

from .support import exact
from .support.compare import assert_matches_reference, assert_same_bits
from .support.inputs import (
    INTEGER_DTYPES,
    INTEGER_ROUNDINGS,
    LARGE_SIZE,
    get_limits,
    make_edge_case_integers,
    make_random_bounds,
    make_random_integers,
    make_random_zero_point,
)
from .support.state import reseed

SHIFTS = torch.arange(63, dtype=torch.int8)
MULTIPLIERS = [0, 1, 3, 2**30, 2**30 + 1, 2**31 - 1]


def make_random_multipliers(count):
    values = [random.choice([*MULTIPLIERS, *random.sample(range(2**31), 3)]) for _ in range(count)]
    return torch.tensor(values, dtype=torch.int32)


@functools.cache
def make_cases_with_expected_results(source, target, rounding):
    """Each case has a row for every shift. Cached, since fractions are slow and all kernels share them."""
    reseed(source, target, rounding)
    values = make_edge_case_integers(source)
    cases = []
    for in_zero_point in [0, make_random_zero_point(source), *get_limits(source)]:
        x = values[torch.randint(len(values), [len(SHIFTS), 19])]
        x[:, :2] = torch.tensor(get_limits(source))
        multipliers = make_random_multipliers(len(SHIFTS))
        zero_points = in_zero_point, random.choice([0, make_random_zero_point(target), *get_limits(target)])
        expected = [
            [
                exact.rescale(value, multiplier, shift, *zero_points, get_limits(target), rounding)
                for value in row
            ]
            for row, multiplier, shift in zip(x.tolist(), multipliers.tolist(), SHIFTS.tolist(), strict=True)
        ]
        cases.append((x, multipliers, zero_points, torch.tensor(expected, dtype=target)))
    return cases


@pytest.mark.parametrize("rounding", INTEGER_ROUNDINGS)
@pytest.mark.parametrize("source", INTEGER_DTYPES, ids=str)
class TestAgainstUnboundedIntegers:
    def check(self, module, source, rounding):
        for target in INTEGER_DTYPES:
            for x, multipliers, zero_points, expected in make_cases_with_expected_results(
                source, target, rounding
            ):
                arguments = multipliers, SHIFTS, *zero_points, target
                assert_same_bits(module.rescale(x, *arguments, axis=0, rounding=rounding), expected)
                along_rows = module.rescale(x.T.contiguous(), *arguments, axis=-1, rounding=rounding)
                assert_same_bits(along_rows, expected.T)

    def test_kernel(self, isa, source, rounding):
        self.check(torch_qops, source, rounding)

    def test_reference(self, source, rounding):
        self.check(reference, source, rounding)


@pytest.mark.parametrize("rounding", INTEGER_ROUNDINGS)
@pytest.mark.parametrize("source", INTEGER_DTYPES, ids=str)
def test_per_tensor_at_every_shift(isa, source, rounding):
    x = make_edge_case_integers(source)
    for shift, multiplier in zip(SHIFTS, make_random_multipliers(len(SHIFTS)), strict=True):
        target = random.choice(INTEGER_DTYPES)
        zero_points = (
            random.choice([0, make_random_zero_point(source), *get_limits(source)]),
            make_random_zero_point(target),
        )
        bounds = random.choice([{}, make_random_bounds(target)])
        assert_matches_reference(
            "rescale", x, multiplier, shift, *zero_points, target, rounding=rounding, **bounds
        )


@pytest.mark.parametrize("source", INTEGER_DTYPES, ids=str)
def test_large_inputs(isa, source):
    x = make_random_integers([LARGE_SIZE], source)
    parameters = reference.quantize_multiplier(torch.tensor(0.125))
    for rounding in INTEGER_ROUNDINGS:
        assert_matches_reference("rescale", x, *parameters, 3, -4, torch.int8, rounding=rounding)


@pytest.mark.parametrize("module", [torch_qops, reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_quantize_multiplier(isa, module, dtype):
    # Exact, a tie, just under a tie, the tie that carries into the exponent, and just under that.
    fractions = [0.5, 0.5 + 2**-32, 0.5 + 2**-32 - 2**-53, 1 - 2**-32, 1 - 2**-32 - 2**-53, 1 - 2**-24]
    edges = [fraction * 2.0**exponent for fraction in fractions for exponent in range(-35, 36)]
    info = torch.finfo(dtype)
    values = [
        0.0,
        info.tiny / 4,
        info.tiny,
        info.max,
        *edges,
        *(2 ** random.uniform(-40, 40) for _ in range(500)),
    ]
    scales = torch.tensor(values, dtype=dtype)

    multipliers, shifts = zip(*map(exact.quantize_multiplier, scales.tolist()), strict=True)
    expected = torch.tensor(multipliers, dtype=torch.int32), torch.tensor(shifts, dtype=torch.int8)
    assert_same_bits(module.quantize_multiplier(scales), expected)
