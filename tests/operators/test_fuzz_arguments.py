"""Randomly mutated arguments give the reference's result or a clear error, and never a crash."""

import collections
import math
import random

import pytest
import torch

from .support.calls import ALL_KEYS, PRODUCT_KEYS, make_sample_call
from .support.compare import as_tuple, assert_same_bits, describe_value
from .support.inputs import FLOAT_DTYPES, INTEGER_DTYPES, INTEGER_ROUNDINGS
from .support.state import reseed

DTYPES = [*INTEGER_DTYPES, *FLOAT_DTYPES, torch.int64, torch.bool, torch.complex64]
# Nothing between these and the small values: a pad of 2^31 asks for an output that might be allocated.
HUGE_INTEGERS = [2**61, 2**62, 2**62 + 1, 2**63 - 2, 2**63 - 1, -(2**63)]
INTEGERS = [*HUGE_INTEGERS, -129, -5, -1, 0, 1, 2, 3, 32, 128]
FLOATS = [math.nan, math.inf, -math.inf, -1.0, -0.0, 0.0, 5e-324, 1e-40, 2.0**-126, 1.0, 3e38, 1e300]
STRINGS = [
    "",
    "mxfp4",
    "mxint8",
    "mxfp6_e3m2",
    "nvfp4",
    "MXFP4",
    "floor",
    "float64",
    "int64",
    "x" * 999,
    *INTEGER_ROUNDINGS,
]
UNSET_OPTIONS = {"int": 0, "str": "", "bool": False, "ScalarType": torch.float32, "Tensor": torch.ones([])}


def mutate_tensor(tensor):
    changes = [
        lambda: tensor.to(random.choice(DTYPES)),
        lambda: tensor.to("meta"),
        lambda: tensor.unsqueeze(random.randint(0, tensor.dim())),
        lambda: tensor.flatten(),
        lambda: tensor.new_ones([]),
        lambda: tensor.new_ones([random.randint(0, 3) for _ in range(random.randint(1, 6))]),
    ]
    if tensor.dim() > 0:
        dim = random.randrange(tensor.dim())
        changes += [
            lambda: tensor.narrow(dim, 0, random.randint(0, tensor.shape[dim])),
            lambda: torch.cat([tensor, tensor], dim),
            lambda: tensor.transpose(0, dim),
            lambda: tensor.transpose(-1, dim).contiguous().transpose(-1, dim),
            lambda: tensor.narrow(dim, 0, 1).expand_as(tensor),
        ]
    return random.choice(changes)()


def mutate_value(value):
    """Another value of the same type, so that PyTorch's argument parser accepts it."""
    if isinstance(value, torch.Tensor):
        return mutate_tensor(value)
    if isinstance(value, list):
        length = random.choice([len(value)] * 5 + [len(value) - 1, len(value) + 1])
        return [
            random.choice([1, 2, random.choice(INTEGERS), random.choice(HUGE_INTEGERS)])
            for _ in range(length)
        ]
    choices = {bool: [True], int: INTEGERS, float: FLOATS, str: STRINGS, torch.dtype: DTYPES}
    return random.choice(choices[type(value)])


def mutate_call(call):
    options = {
        argument.name: UNSET_OPTIONS[str(argument.real_type).removeprefix("Optional[").removesuffix("]")]
        for argument in call.operator._schema.arguments
        if argument.name not in call.arguments
    }
    candidates = list((call.arguments | options).items())
    chosen = random.sample(candidates, min(len(candidates), random.choice([1, 1, 2, 3])))
    return call.replace(**{name: mutate_value(value) for name, value in chosen})


def assert_agrees_with_reference(call, result):
    if "out" in call.keywords:
        call = call.replace(out=torch.empty_like(call.keywords["out"]))
    for actual_item, expected_item in zip(as_tuple(result), as_tuple(call.run("reference")), strict=True):
        assert (actual_item.device, actual_item.dtype, actual_item.shape) == (
            expected_item.device,
            expected_item.dtype,
            expected_item.shape,
        )
        if actual_item.is_meta or actual_item.numel() == 0:
            continue
        if call.name in PRODUCT_KEYS:
            tolerance = 1e-4 * expected_item.nan_to_num(0, 0, 0).abs().max().item()
            torch.testing.assert_close(actual_item, expected_item, rtol=0, atol=tolerance, equal_nan=True)
        else:
            assert_same_bits(actual_item, expected_item)


def run_and_classify(call):
    out = call.keywords.get("out")
    before = None if out is None or out.is_meta else out.clone()
    try:
        result = call.run("operator")
    except RuntimeError as error:
        assert str(error).startswith(f"{call.name}: ")
        assert before is None or torch.equal(out, before)
        return "rejected"
    assert_agrees_with_reference(call, result)
    return "accepted"


@pytest.mark.parametrize("key", ALL_KEYS)
def test_mutated_arguments(key):
    reseed(key)
    valid = make_sample_call(key)
    outcomes = collections.Counter()
    for _ in range(600 if key in PRODUCT_KEYS else 200):
        call = mutate_call(valid)
        try:
            outcomes[run_and_classify(call)] += 1
        except Exception as error:
            raise AssertionError(f"{key}({describe_value(call.arguments)})") from error
    assert min(outcomes["accepted"], outcomes["rejected"]) >= 10, outcomes


@pytest.mark.parametrize("key", ALL_KEYS)
def test_sparse_tensors_are_rejected(key):
    call = make_sample_call(key)
    name, tensor = next(iter(call.tensors.items()))
    for interface in ("function", "reference"):
        with pytest.raises(RuntimeError):
            call.replace(**{name: tensor.to_sparse()}).run(interface)


@pytest.mark.parametrize("interface", ["function", "operator", "reference"])
def test_padding_that_overflows_the_output_size_is_rejected(interface):
    for pad in ([2**63 - 1] * 4, [2**62, 2**62, 0, 0], [2**32] * 4):
        with pytest.raises(RuntimeError, match=r"^conv2d_block_scaled: "):
            make_sample_call("conv2d_block_scaled").replace(pad=pad, stride=[1, 1]).run(interface)
