"""Calls from many threads, from forked processes, and many times over."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_qops

from .support.calls import FUNCTIONAL_KEYS, make_sample_calls
from .support.compare import as_tuple, assert_same_bits
from .support.state import use_thread_count

MEMORY_STATISTICS = Path("/proc/self/statm")


class Workloads(torch.utils.data.Dataset):
    """Each item is the results of all operators, on inputs of its own size."""

    def __init__(self, batches):
        self.calls = [make_sample_calls(batch) for batch in batches]

    def __len__(self):
        return len(self.calls)

    def __getitem__(self, index):
        return [result for key in FUNCTIONAL_KEYS for result in as_tuple(self.calls[index][key].run())]


def test_python_threads_get_the_same_bits(isa):
    workloads = Workloads([1, 7, 40, 150])
    expected = [workloads[index] for index in range(len(workloads))]
    order = list(range(len(workloads))) * 4
    with ThreadPoolExecutor(4) as pool:
        for index, results in zip(order, pool.map(workloads.__getitem__, order), strict=True):
            assert_same_bits(results, expected[index])


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_data_loader_workers_get_the_same_bits():
    workloads = Workloads([3, 600])
    with use_thread_count(2):  # The parent's thread pool is running when it forks.
        expected = [workloads[index] for index in range(len(workloads))]
        loader = torch.utils.data.DataLoader(
            workloads, batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120
        )
        for results, expected_item in zip(loader, expected, strict=True):
            assert_same_bits(results, expected_item)


def get_resident_bytes():
    return int(MEMORY_STATISTICS.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.skipif(not MEMORY_STATISTICS.exists(), reason="needs /proc")
def test_no_memory_leak_over_100_000_calls_with_changing_scales_and_shapes():
    values = torch.randn(97, 32)
    weight = torch_qops.cast_to_block_scaled(values[:3], "mxfp4")
    filters = [part[:, None, None] for part in weight]

    def run_eight_operators(step):
        x = values[: 1 + step % 97]
        scale = 0.01 + step * 1e-6
        codes = torch_qops.quantize(x, scale, step % 100, torch.int8)
        codes = torch_qops.quantized_add_per_tensor(codes, scale, 0, codes, 0.02, 1, 2 * scale, 2)
        codes = torch_qops.requantize(codes, scale, 2, 0.03, 0, torch.int8, compute="int64")
        operand = torch_qops.cast_to_block_scaled(torch_qops.dequantize(codes, scale, 0), "mxfp4")
        torch_qops.cast_from_block_scaled(*operand, "mxfp4")
        torch_qops.matmul_t_block_scaled(*operand, *weight, None, "mxfp4")
        images = [part[None, None] for part in operand]
        torch_qops.conv2d_block_scaled(*images, *filters, None, [0, 0, step % 5, 0], [1, 1], [1, 1], "mxfp4")

    for step in range(500):
        run_eight_operators(step)
    before = get_resident_bytes()
    for step in range(500, 13_000):
        run_eight_operators(step)
    assert get_resident_bytes() - before < 2 * 2**20
