"""The timing loop. Calls are timed in interleaved rounds, each while the process is otherwise idle.

times = time_interleaved({"nonlin": lambda: nl.gelu(x), "PyTorch": lambda: F.gelu(t)})
print(format_time(times["nonlin"]))
"""

import statistics
import time
import timeit
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

Call = Callable[[], object]

# With these, glibc keeps the pages that are freed, so that no library is timed on page faults.
KEEPING_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000", "MALLOC_ARENA_MAX": "1"}

_MIN_SAMPLE_SECONDS = 2e-4  # seconds: shorter calls are batched, so that reading the clock costs nothing
_LONG_CALL_SECONDS = 0.05  # seconds: above this, cold caches and thread migration are negligible
_MAX_SLOWDOWN = 3  # times the fastest peer's time


class Effort(NamedTuple):
    """The number of rounds, and the seconds for which each call is sampled in a round."""

    rounds: int
    sample_seconds: float


THOROUGH = Effort(rounds=3, sample_seconds=0.012)
QUICK = Effort(rounds=1, sample_seconds=0.006)


def time_interleaved(
    calls: Mapping[str, Call], effort: Effort = THOROUGH, peer_names: Collection[str] = ()
) -> dict[str, float]:
    """Return the seconds per call, by name: the minimum over the rounds of each round's median.

    The median ignores an interruption, and interleaving spreads a period of load over all the calls. A call must return
    only when its work is done. Of `peer_names` only the fastest matters, so a much slower one is dropped early.
    """
    best = dict.fromkeys(calls, float("inf"))
    running = list(calls)
    for round_number in range(effort.rounds):
        for name in running:
            wait_until_idle()
            is_long = round_number > 0 and best[name] > _LONG_CALL_SECONDS
            seconds = (
                timeit.timeit(calls[name], number=1) if is_long else _time_round(calls[name], effort.sample_seconds)
            )
            best[name] = min(best[name], seconds)
        cutoff = max(_LONG_CALL_SECONDS, _MAX_SLOWDOWN * min((best[name] for name in peer_names), default=0))
        rotated = running[1:] + running[:1]
        running = [name for name in rotated if name not in peer_names or best[name] <= cutoff]
    return best


def wait_until_idle(timeout: float = 1.0) -> None:
    """Sleep until the process stops using the CPU: a library's workers spin for a while after its last call."""
    window = 0.005  # longer than a scheduler tick, which is when other threads' time is accounted
    for _ in range(round(timeout / window)):
        before = time.process_time()
        time.sleep(window)
        if time.process_time() - before < window / 5:
            return


def format_time(seconds: float) -> str:
    """Three significant digits and a unit, such as '12.3 us'."""
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _time_round(call: Call, seconds: float) -> float:
    timer = timeit.Timer(call)
    timer.timeit(1)  # wakes the library's workers and fills the caches
    end = time.perf_counter() + seconds
    batch_size = 1
    while (elapsed := timer.timeit(batch_size)) < _MIN_SAMPLE_SECONDS:
        batch_size *= 2
    samples = [elapsed]
    while time.perf_counter() < end:
        samples.append(timer.timeit(batch_size))
    return statistics.median(samples) / batch_size
