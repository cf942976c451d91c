import random
from collections import Counter

import pytest
import torch

import torch_qops

ISAS = ["scalar", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_vnni_bf16", "neon", "neon_bf16"]


def pytest_sessionstart():
    assert set(torch_qops.available_isas()) <= set(ISAS), "ISAS must list every instruction set"


def pytest_terminal_summary(terminalreporter):
    """Counts skipped tests by reason. `-rs` would print a line for each test and instruction set."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in sorted(reasons.items()):
        terminalreporter.write_line(f"{reason} ({count})")


@pytest.fixture(autouse=True)
def set_random_seeds():
    """Gives each test the same random inputs, whichever tests ran before it."""
    random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=ISAS)
def isa(request):
    """Runs a test once on each instruction set, and skips those that this CPU lacks."""
    if request.param not in torch_qops.available_isas():
        pytest.skip(f"this CPU does not support {request.param}")
    previous_isa = torch_qops.isa()
    torch_qops._C.set_isa(request.param)
    yield request.param
    torch_qops._C.set_isa(previous_isa)
