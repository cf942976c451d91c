"""Loads the C++ extension, which registers the operators, and selects the instruction set."""

import importlib
import os
from pathlib import Path

import torch


def _check_torch_version() -> None:
    version_file = Path(__file__).with_name("built_against.txt")
    if not version_file.exists():
        raise ImportError(
            f"torch_qops in {version_file.parent} is not built. "
            "In its source directory, run: pip install -e ."
        )
    build_version = version_file.read_text()
    if build_version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError(
            f"torch_qops was built against torch {build_version}, "
            f"but torch {torch.__version__} is installed. "
            "Rebuild it from its source directory or URL: "
            "pip install --force-reinstall --no-deps --no-cache-dir SOURCE"
        )


_check_torch_version()
_C = importlib.import_module("._C", __package__)
if _name := os.environ.get("TORCH_QOPS_ISA"):
    _C.set_isa(_name)


def isa() -> str:
    """The instruction set in use: the fastest, unless `TORCH_QOPS_ISA` named another at import."""
    return _C.isa()


def available_isas() -> list[str]:
    """The instruction sets that this CPU can run, slowest first."""
    return _C.available_isas()
