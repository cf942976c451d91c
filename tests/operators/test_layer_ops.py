"""The operators that MX layers call, against their references and under opcheck."""

import pytest
import torch

import torch_qops
from torch_qops import mx, reference

from .support.compare import assert_matches_reference

RECIPE = "mxfp4", "mxint8", "tosa"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def make_call(name, input_shape, weight_shape, *geometry, dtype=torch.float32):
    weight = torch.randn(weight_shape, dtype=dtype)
    cast = mx.quantize(weight, RECIPE[0], 1)
    tensors = (
        torch.randn(input_shape, dtype=dtype),
        cast.data,
        cast.scale,
        torch.randn(len(weight), dtype=dtype),
    )
    return name, [*tensors, weight, weight_shape[1], *RECIPE, *geometry]


CALLS = {
    "vector": ("mx_linear", (40,), (5, 40)),
    "batch": ("mx_linear", (2, 7, 64), (35, 64)),
    "empty": ("mx_linear", (0, 40), (5, 40)),
    "conv1d": ("mx_conv", (2, 40, 9), (6, 20, 3), [2, 0], [2], [1], 2, False),
    "unbatched conv1d": ("mx_conv", (40, 9), (6, 40, 1), [0, 0], [1], [1], 1, True),
    "conv2d": ("mx_conv", (2, 40, 19, 16), (20, 40, 3, 2), [1, 0, 2, 1], [1, 1], [1, 2], 1, False),
    "channels_last": ("mx_conv", (1, 40, 5, 6), (6, 40, 1, 1), [0] * 4, [2, 2], [1, 1], 1, True),
    "one pixel": ("mx_conv", (2, 32, 1, 1), (6, 32, 1, 1), [0] * 4, [1, 1], [1, 1], 1, False),
    "unbatched conv2d": ("mx_conv", (40, 5, 6), (6, 40, 2, 2), [0] * 4, [1, 1], [1, 1], 1, True),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("key", CALLS)
def test_values_and_strides_match_the_reference(isa, key, dtype):
    name, arguments = make_call(*CALLS[key], dtype=dtype)
    x = arguments[0]
    strided = torch.stack([x, x], -1)[..., 0]
    for input in (
        x,
        strided,
        x.movedim(min(1, x.dim() - 1), -1).contiguous().movedim(-1, min(1, x.dim() - 1)),
    ):
        actual, expected = (
            getattr(module, name)(input, *arguments[1:]) for module in (torch_qops, reference)
        )
        tolerance = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=1e-4, check_stride=True)


@pytest.mark.slow
@pytest.mark.parametrize("key", CALLS)
def test_opcheck(key):
    name, arguments = make_call(*CALLS[key])
    for index in (0, 3, 4):
        arguments[index].requires_grad_()
    assert set(torch.library.opcheck(getattr(torch.ops.torch_qops, name), arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((3, 64), -1), ((2, 40, 3), 1), ((0, 5), 1)])
def test_fake_quantize(isa, shape, axis):
    x = torch.randn(shape)
    for input in (x, x.bfloat16().permute([*reversed(range(x.dim()))])):
        assert_matches_reference("mx_fake_quantize", input, "mxfp4", axis, "floor")
    statuses = torch.library.opcheck(
        torch.ops.torch_qops.mx_fake_quantize, (x.requires_grad_(), "mxfp4", axis, "floor")
    )
    assert set(statuses.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.ones(2, 40, 9).double(), "input to have dtype"),
        (0, torch.ones(2, 39, 9), "input to have 40 channels"),
        (0, torch.ones(9), "input to have 2 or 3 dimensions"),
        (1, torch.ones(6, 16, dtype=torch.uint8), "weight_data to have 3 or 4 dimensions"),
        (3, torch.ones(5), "bias to have shape"),
        (4, torch.ones(6, 20, 2), "float_weight to have shape"),
        (5, 33, "channels to round up"),
        (7, "fp8", "activations to be"),
        (9, [1, 1, 1, 1], "pad to have 2 values"),
        (12, 4, "groups to divide"),
    ],
)
@pytest.mark.parametrize("module", [torch_qops, reference], ids=["function", "reference"])
def test_errors_name_the_invalid_argument(module, index, value, message):
    _, arguments = make_call(*CALLS["conv1d"])
    arguments[index] = value
    with pytest.raises(RuntimeError, match=f"mx_conv: expected {message}"):
        module.mx_conv(*arguments)
