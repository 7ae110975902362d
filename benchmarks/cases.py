"""Benchmark cases, their inputs, and how a case is checked and measured."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import nonlin as nl
from benchmarks.timing import Call, Effort, time_interleaved

Shape = tuple[int, ...]

TINY, SMALL, MEDIUM, LARGE = SIZES = (10, 10), (240, 256), (1024, 1024), (4000, 3072)
CLASSIC_FUNCTIONS = ("relu", "sigmoid", "tanh", "elu", "swish", "softmax")
CORE_FUNCTIONS = (*CLASSIC_FUNCTIONS, "gelu", "softplus", "mish")


@dataclass(frozen=True)
class Comparison:
    """Calls that compute the same arrays. `references` are timed for context, and neither checked nor ranked."""

    ours: Call
    peers: Mapping[str, Call]
    references: Mapping[str, Call] = field(default_factory=dict)
    note: str = ""
    call_count: int = 1  # how many calls of the function each callable makes
    effort: Effort | None = None  # overrides the run's
    tolerance: float = 0  # relative to the largest result, for a peer that is less accurate than usual


@dataclass(frozen=True)
class Case:
    """One row of a table. Its comparison is built when it runs. `--quick` skips it if it is `slow`."""

    function: str
    detail: str
    build: Callable[[], Comparison]
    slow: bool = False

    def matches(self, words: Iterable[str] | None) -> bool:
        case_words = re.findall(r"[\w+]+", f"{self.function} {self.detail}")
        return words is None or any(word.rstrip("=") in case_words for word in words)


@dataclass(frozen=True)
class Suite:
    """A table of cases. Each predicate in `summaries` selects cases that get a geometric mean and a worst case."""

    title: str
    cases: Sequence[Case]
    summaries: Mapping[str, Callable[[Case], bool]] = field(default_factory=lambda: {"All": lambda case: True})
    worst_first: bool = False
    max_ratio: float = math.inf  # each ratio is clamped to this in a mean
    threads: int | None = None  # for nonlin and PyTorch; overrides the run's thread count


@dataclass(frozen=True)
class Result:
    """Seconds per call."""

    case: Case
    ours: float
    peers: Mapping[str, float]
    references: Mapping[str, float]
    note: str

    @property
    def fastest(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        """How many times faster nonlin is than the fastest peer."""
        return self.peers[self.fastest] / self.ours

    @property
    def lag(self) -> float:
        return self.ours - self.peers[self.fastest]


@dataclass(frozen=True)
class Failure:
    """A case that raised an error, or whose results disagree."""

    case: Case
    reason: str


def measure(case: Case, effort: Effort) -> Result | Failure:
    try:
        comparison = case.build()
        _check_agreement(comparison)
        calls = {"nonlin": comparison.ours, **comparison.peers, **comparison.references}
        batch_times = time_interleaved(calls, comparison.effort or effort, comparison.peers)
        times = {name: seconds / comparison.call_count for name, seconds in batch_times.items()}
    except Exception as error:  # report the failure and continue with the other cases
        return Failure(case, f"{type(error).__name__}: {error}")
    peers = {name: times[name] for name in comparison.peers}
    references = {name: times[name] for name in comparison.references}
    return Result(case, times["nonlin"], peers, references, comparison.note)


def set_thread_count(count: int) -> None:
    nl.set_num_threads(count)
    torch.set_num_threads(count)


def sample_normal(shape: Shape, dtype: Any = np.float32, seed: int = 0) -> np.ndarray:
    """Return a new array of normal values, with the scale of a layer's pre-activations."""
    return np.resize(_get_normal_pool(seed)[: math.prod(shape)].astype(dtype), shape)


def allocate_aligned(array: np.ndarray) -> np.ndarray:
    """Return an output aligned to a cache line. The other libraries align theirs, and NumPy does not."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    offset = -memory.ctypes.data % 64
    return memory[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def warm_up_allocator() -> None:
    """Put glibc's malloc in the state of a long-running process, whatever the order of the cases.

    Until it has freed a block this large, it may return smaller ones to the system after every call,
    and the libraries that allocate their results would be timed on page faults.
    """
    np.empty(31 << 20, np.uint8)


@functools.cache
def _get_normal_pool(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).normal(scale=2, size=2_000_003)  # a prime, so that no two rows are equal


def _check_agreement(comparison: Comparison) -> None:
    """Raise if a peer computes another function. The tolerance is loose, since some peers are inaccurate."""
    expected = _sample_elements(comparison.ours())
    for name, call in comparison.peers.items():
        for ours, theirs in zip(expected, _sample_elements(call()), strict=True):
            tolerance = comparison.tolerance or (1e-3 if ours.itemsize > 2 else 5e-2)
            ours = ours.astype(np.float64)
            theirs = theirs.astype(np.float64)
            scale = np.abs(ours[np.isfinite(ours)]).max()
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=0, atol=tolerance * scale):
                raise ValueError(f"nonlin and {name} disagree")


def _sample_elements(result: Any) -> list[np.ndarray]:
    """Return copies of evenly spaced elements from each array of a result."""
    if isinstance(result, tuple | list):
        return [sample for part in result for sample in _sample_elements(part)]
    if isinstance(result, torch.Tensor):
        result = result.detach().to(torch.promote_types(result.dtype, torch.float32))
    array = np.asarray(result)
    return [array.flat[:: array.size // 5000 * 2 + 1]]
