"""Importing the package, and choosing an instruction set."""

import os
import re
import subprocess
import sys

import pytest

import torch_qops


def import_with_isa(name):
    command = [sys.executable, "-c", "import torch_qops; print(torch_qops.isa())"]
    environment = {**os.environ, "TORCH_QOPS_ISA": name}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def test_the_fixture_selects_each_instruction_set(isa):
    assert torch_qops.isa() == isa


def test_available_isas_are_ordered_from_scalar_to_the_default():
    choices = torch_qops.available_isas()
    assert choices[0] == "scalar"
    assert torch_qops.isa() == (os.environ.get("TORCH_QOPS_ISA") or choices[-1])


@pytest.mark.slow
def test_environment_variable_selects_the_isa():
    assert import_with_isa("scalar").stdout.strip() == "scalar"


@pytest.mark.slow
def test_an_unknown_name_is_an_error_that_lists_the_choices():
    process = import_with_isa("mmx")
    assert process.returncode != 0
    assert all(name in process.stderr for name in ["mmx", *torch_qops.available_isas()])


@pytest.mark.slow
def test_torch_version_mismatch_reports_both_versions_and_the_rebuild_command():
    code = "import torch; torch.__version__ = '9.8.7'; import torch_qops"
    message = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert re.search(r"ImportError: .* built against torch 2\.\d+.* torch 9\.8\.7 .* pip install", message)
