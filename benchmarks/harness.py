"""The types that describe a benchmark row, and the functions that check and time one."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_qops._timing import measure_min_times

Call = Callable[[], Any]

_COMPARED_ELEMENTS = 200_000


def _return_unchanged(result: Any) -> Any:
    return result


@dataclass(frozen=True)
class Peer:
    name: str
    call: Call
    #: Converts the output of `call` to a tensor comparable with the case's, untimed. None skips that check.
    convert_output: Callable[[Any], Tensor] | None = _return_unchanged
    #: The RMS error allowed against the torch_qops result, relative to its standard deviation.
    tolerance: float = 0.05
    #: The target speed-up; None if the peer is reported but not scored.
    goal: float | None = None
    #: Set to time the call on another number of torch threads than the rest of the row.
    threads: int | None = None
    has_own_threads: bool = False


def select_fastest_call(*calls: Call) -> Call:
    """Times equivalent `calls` and returns the fastest."""
    seconds = measure_min_times({str(index): call for index, call in enumerate(calls)}, rounds=2)
    return calls[int(min(seconds, key=seconds.__getitem__))]


def assign_goal(goal: float | None, peers: Iterable[Peer]) -> list[Peer]:
    return [replace(peer, goal=goal) for peer in peers]


@dataclass(frozen=True)
class BenchmarkCase:
    call: Call
    peers: list[Peer]
    #: The hardware limit: a call to time with the others, or seconds. A whole model has none.
    limit: Call | float | None = None
    #: If set, taking at most this many times the limit also meets the goal.
    max_limit_ratio: float | None = None
    #: Converts the output of `call` to a tensor, untimed.
    convert_output: Callable[[Any], Tensor] = _return_unchanged


class Row(NamedTuple):
    group: str
    name: str
    build: Callable[[], BenchmarkCase]
    #: Set for a row that runs on this many threads regardless of `--threads`.
    threads: int | None = None


class PeerResult(NamedTuple):
    name: str
    seconds: float
    speedup: float
    goal: float | None


@dataclass(frozen=True)
class Result:
    group: str
    name: str
    threads: int
    seconds: float
    limit_seconds: float | None
    peers: list[PeerResult]
    #: The peer with the lowest ratio of speed-up to goal.
    worst_peer: PeerResult
    #: The fraction of the goal reached: 1 or more meets it.
    score: float


def _sample_elements(x: Tensor) -> Tensor:
    # An odd step visits every lane of a vector.
    return x.flatten()[:: x.numel() // _COMPARED_ELEMENTS | 1].double()


def _check_agreement(benchmark_case: BenchmarkCase) -> None:
    """Raises if a peer's result differs. Also warms up each call, which may compile or pack weights."""
    output = benchmark_case.convert_output(benchmark_case.call())
    expected = _sample_elements(output)
    for peer in benchmark_case.peers:
        peer_output = peer.call()
        if peer.convert_output is None:
            continue
        actual = peer.convert_output(peer_output)
        if actual.shape != output.shape:
            raise ValueError(f"{peer.name} returns shape {list(actual.shape)}, expected {list(output.shape)}")
        error = (_sample_elements(actual) - expected).square().mean().sqrt()
        if not error <= peer.tolerance * expected.std():
            raise ValueError(
                f"{peer.name} differs from torch_qops by {error / expected.std():.3g} standard deviations"
            )


def _wait_for_idle_threads() -> None:
    """A thread pool spins for a while after its work, which would take cores from another pool."""
    # The kernel accounts other threads' CPU time once per tick, every 4 ms on most systems.
    interval_seconds = 0.005
    for _ in range(100):
        start = time.process_time()
        time.sleep(interval_seconds)
        if time.process_time() - start < interval_seconds / 4:
            return


def _set_thread_count(threads: int) -> None:
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def _measure_case(benchmark_case: BenchmarkCase, threads: int) -> dict[str, float]:
    calls = {"torch_qops": benchmark_case.call} | {peer.name: peer.call for peer in benchmark_case.peers}
    if callable(benchmark_case.limit):
        calls["limit"] = benchmark_case.limit
    thread_counts = {peer.name: peer.threads for peer in benchmark_case.peers if peer.threads}
    threaded_peers = {peer.name for peer in benchmark_case.peers if peer.has_own_threads and threads > 1}
    previous = ""

    def setup_call(name: str) -> None:
        nonlocal previous
        _set_thread_count(thread_counts.get(name, threads))
        if threaded_peers & {name, previous}:
            _wait_for_idle_threads()
        previous = name

    return measure_min_times(calls, setup_call=setup_call)


@torch.no_grad()
def measure_row(row: Row, threads: int, seed: int) -> Result:
    _set_thread_count(threads)
    torch.manual_seed(seed)
    torch.compiler.reset()  # Rows share functions, which would soon reach the limit on recompiles.
    benchmark_case = row.build()
    _check_agreement(benchmark_case)
    seconds = _measure_case(benchmark_case, threads)

    case_seconds = seconds["torch_qops"]
    limit = seconds["limit"] if callable(benchmark_case.limit) else benchmark_case.limit
    peers = [
        PeerResult(p.name, seconds[p.name], seconds[p.name] / case_seconds, p.goal)
        for p in benchmark_case.peers
    ]
    score, worst_peer = min((peer.speedup / peer.goal, peer) for peer in peers if peer.goal)
    if limit and benchmark_case.max_limit_ratio:
        score = max(score, benchmark_case.max_limit_ratio * limit / case_seconds)
    return Result(row.group, row.name, threads, case_seconds, limit, peers, worst_peer, score)
