"""Runs the result of torchao's `convert_pt2e` on this package's operators."""

from ._input_checks import InputChecker as InputChecker
from ._lower import lower
from ._report import FloatOperation, format_float_operations, get_float_operations
from ._rewrite import rewrite

__all__ = ["FloatOperation", "format_float_operations", "get_float_operations", "lower", "rewrite"]
