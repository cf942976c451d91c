"""Wall-clock comparison of calls, shared by `mx.compare`, the demo, the examples and the benchmarks."""

import math
import timeit
from collections.abc import Callable, Mapping

# A sample is long enough to amortize the timer overhead and short enough to fit between interrupts.
_SAMPLE_SECONDS = 2e-4
_ROUND_SECONDS = 4e-3
_MIN_ROUNDS = 2
# A call that has used this much time gets no more than the minimum number of rounds.
_BUDGET_SECONDS = 0.15


def _measure_call(call: Callable[[], object]) -> tuple[float, float]:
    """Repeats `call` for `_ROUND_SECONDS`. Returns its minimum time and the elapsed time."""
    timer = timeit.Timer(call)
    # The first call reloads the cache lines that the previously measured call evicted.
    min_seconds = elapsed = timer.timeit(1)
    deadline = elapsed + _ROUND_SECONDS
    while elapsed < min(deadline, _BUDGET_SECONDS):
        repeat_count = math.ceil(_SAMPLE_SECONDS / max(min_seconds, 1e-7))
        sample = timer.timeit(repeat_count)
        min_seconds = min(min_seconds, sample / repeat_count)
        elapsed += sample
    return min_seconds, elapsed


def measure_min_times(
    calls: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    setup_call: Callable[[str], None] = lambda name: None,
) -> dict[str, float]:
    """The minimum time of each call, in seconds.

    The calls are interleaved, so that a change in the machine's load or clock speed affects all of them.
    Work done only by a first call, such as compiling, should be done beforehand.
    """
    min_seconds = dict.fromkeys(calls, math.inf)
    elapsed = dict.fromkeys(calls, 0.0)
    for round_index in range(rounds):
        for name, call in calls.items():
            if round_index < _MIN_ROUNDS or elapsed[name] < _BUDGET_SECONDS:
                setup_call(name)
                seconds, round_seconds = _measure_call(call)
                min_seconds[name] = min(min_seconds[name], seconds)
                elapsed[name] += round_seconds
    return min_seconds
