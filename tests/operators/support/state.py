"""Process-wide settings, changed for the duration of a `with` block."""

import random
from contextlib import contextmanager

import pytest
import torch

THREAD_COUNTS = [1, 2, 3, 7]


def reseed(*key):
    """Gives each case of a parametrized test inputs of its own, the same on every run."""
    random.seed(repr(key))
    torch.manual_seed(random.getrandbits(32))


@contextmanager
def use_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def run_at_each_thread_count(function):
    for count in THREAD_COUNTS:
        with use_thread_count(count):
            result = function()
        yield result


@contextmanager
def flush_denormals():
    # Start the thread pool first: a thread that starts later inherits the setting and keeps it permanently.
    torch.ones(2**20).sum()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
