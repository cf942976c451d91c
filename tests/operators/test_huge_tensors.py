"""Offsets past 2^31. These need 5 GB of memory, so they run only with TORCH_QOPS_HUGE_TESTS=1."""

import os

import pytest
import torch

import torch_qops
from torch_qops import reference

from .support.blocks import Operand, make_random_operand
from .support.compare import assert_same_bits
from .support.inputs import make_random_integers
from .support.products import Matmul

pytestmark = pytest.mark.skipif(
    not os.environ.get("TORCH_QOPS_HUGE_TESTS"), reason="set TORCH_QOPS_HUGE_TESTS=1"
)


def test_add():
    a = torch.zeros(2**31 + 1000, dtype=torch.int8)
    a[-2000:] = make_random_integers([2000], torch.int8)

    def add(module, x):
        return module.quantized_add_per_tensor(x, 0.1, 3, x, 0.2, 4, 0.4, 5)

    assert_same_bits(add(torch_qops, a)[-4000:], add(reference, a[-4000:]))


def test_matmul():
    format = "mxfp8_e4m3"
    channels = 2048
    rows = 2**31 // channels + 50
    a = Operand(
        torch.zeros(rows, channels, dtype=torch.uint8), torch.zeros(rows, channels // 32, dtype=torch.uint8)
    )
    last_rows = make_random_operand([100, channels], format)
    b = make_random_operand([3, channels], format)
    a.data[-100:], a.scale[-100:] = last_rows
    result = Matmul(a, b, None, format, format).run()
    Matmul(last_rows, b, None, format, format).assert_within_error_bound(result[-100:])
