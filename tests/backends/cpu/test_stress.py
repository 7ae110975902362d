"""Mixed calls from several threads, concurrent with forks, changes of the thread count, new shapes and new formulas."""

import ctypes
import faulthandler
import gc
import itertools
import multiprocessing
import os
import platform
import signal
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import nonlin as nl
from nonlin.caching import MAX_CACHE_ENTRIES
from tests.support import copy_to_random_layout, sample_normal

CALLER_COUNT = 4
CALLS_PER_ROUND = 40
M_ARENA_MAX = -8  # an option of glibc's mallopt
TIMEOUT_SECONDS = 300  # for a forked child; a round has twice as long


# Each case yields pairs of a result and its expected value. `x64` is a float64 copy of `x`.


def run_elementwise(x, x64, rng):
    yield nl.sigmoid(x), special.expit(x64)
    yield nl.tanh.derivative(x), np.cosh(x64) ** -2


def run_with_bias(x, x64, rng):
    bias = sample_normal(x.shape[-1], seed=rng, dtype=x.dtype)
    yield nl.gelu(x, bias=bias), (x64 + bias) * special.ndtr(x64 + bias)


def run_in_place(x, x64, rng):
    slope = rng.random()
    view = x[::-1] if rng.random() < 0.3 else x
    nl.leaky_relu(view, slope, out=x)
    yield view, np.where(x64 > 0, x64, slope * x64)


def run_summed_gradient(x, x64, rng):
    grad_x, grad_weight = nl.prelu.vjp(x, x, weight=np.full(x.shape[-1], 0.5, x.dtype), wrt=("x", "weight"))
    yield grad_x, np.where(x64 > 0, x64, x64 / 2)
    yield grad_weight, (np.minimum(x64, 0) ** 2).reshape(-1, x.shape[-1]).sum(0)


def run_gated(x, x64, rng):
    yield nl.swiglu(x, x[::-1]), x64 * special.expit(x64) * x64[::-1]


def run_rowwise(x, x64, rng):
    axis = [None, *range(x.ndim)][rng.integers(x.ndim + 1)]
    yield nl.log_softmax(x, axis), special.log_softmax(x64, axis)
    yield nl.softmax(x, axis, temperature=2), special.softmax(x64 / 2, axis)


def run_loss(x, x64, rng):
    target = rng.integers(x.shape[-1], size=x.shape[:-1])
    one_hot = target[..., None] == np.arange(x.shape[-1])
    loss, gradient = nl.cross_entropy.value_and_grad(x, target, reduction="sum")
    yield loss, -special.log_softmax(x64, -1)[one_hot].sum()
    yield gradient, special.softmax(x64, -1) - one_hot


def run_invalid_call(x, x64, rng):
    with pytest.raises(ValueError, match="out has shape"):
        nl.relu(x, out=x[1:])
    yield x, x64


def run_new_formula(x, x64, rng):
    a, b = rng.random(2)
    activation = nl.activation(lambda x: a * x + nl.ops.tanh(b * x))
    yield activation(x), a * x64 + np.tanh(b * x64)
    yield activation.derivative(x), a + b / np.cosh(b * x64) ** 2


CATALOG_CASES = [
    run_elementwise,
    run_with_bias,
    run_in_place,
    run_summed_gradient,
    run_gated,
    run_rowwise,
    run_loss,
    run_invalid_call,
]


def check_case(case, seed):
    """Check `case` on an array of up to half a million elements, whose shape, dtype and layout depend on `seed`."""
    rng = np.random.default_rng(seed)
    ndim = rng.integers(1, 4)
    shape = np.exp(rng.dirichlet(np.ones(ndim)) * 13 * rng.random() ** 0.5).astype(int)
    x = sample_normal(*shape, seed=rng, dtype=[np.float32, np.float64][rng.integers(2)])
    if rng.random() < 0.5:
        x = copy_to_random_layout(x, rng)
    tolerance = 100 * np.finfo(x.dtype).eps
    # Compute all results before comparing any, to detect outputs that share memory.
    pairs = list(case(x, x.astype(np.float64, order="C"), rng))
    for result, expected in pairs:
        assert result.dtype == x.dtype
        assert_allclose(result, expected, rtol=10 * tolerance, atol=tolerance, err_msg=f"{case.__name__}, seed {seed}")


def check_in_forked_child(tasks):
    if child_pid := os.fork():
        _, status = os.waitpid(child_pid, 0)
        assert status == 0, f"a forked child failed or timed out in {tasks}"
        return
    signal.alarm(TIMEOUT_SECONDS)
    try:
        for case, seed in tasks:
            check_case(case, seed)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def run_round(tasks, rng):
    """Check each (case, seed) on new threads, while this thread forks and changes the thread count."""
    faulthandler.dump_traceback_later(2 * TIMEOUT_SECONDS, exit=True)
    with ThreadPoolExecutor(CALLER_COUNT) as executor:
        futures = [executor.submit(check_case, case, seed) for case, seed in tasks]
        check_in_forked_child(tasks[-2:])
        while wait(futures, 0.005).not_done:
            nl.set_num_threads(rng.integers(1, 7))
    for future in futures:
        future.result()


def measure_resident_bytes():
    gc.collect()
    nl.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def iterate_round_indices(seconds):
    """Count from 0 until `seconds` have passed, and yield at least once."""
    deadline = time.monotonic() + seconds
    return itertools.takewhile(lambda index: index == 0 or time.monotonic() < deadline, itertools.count())


def list_catalog_tasks(round_index):
    first_seed = round_index * CALLS_PER_ROUND
    return [
        (CATALOG_CASES[seed % len(CATALOG_CASES)], seed) for seed in range(first_seed, first_seed + CALLS_PER_ROUND)
    ]


def measure_growth_under_stress(seconds):
    """Run new shapes and formulas for half the time, then repeat the catalog's cases and return the growth."""
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # malloc_trim cannot release the free top of a per-thread arena
    rng = np.random.default_rng(0)
    for index in iterate_round_indices(seconds / 2):
        run_round([(run_new_formula, 2 * index), *list_catalog_tasks(index), (run_new_formula, 2 * index + 1)], rng)
    round_count = index + 1
    baseline = measure_resident_bytes()
    for index in iterate_round_indices(seconds / 2):
        run_round(list_catalog_tasks(index % round_count), rng)
    growth = measure_resident_bytes() - baseline
    print(f"{round_count} rounds with new formulas, then {index + 1} without: {baseline:,} bytes resident, {growth:+,}")
    return growth


def measure_growth_from_new_formulas(count):
    """Return the growth in resident bytes and memory maps over `count` formulas, after as many to fill the caches."""
    x = np.ones(5)
    usage = []
    for first_offset in (2, 2 + count):
        for offset in range(first_offset, first_offset + count):
            assert_allclose(nl.activation(lambda x: x * x + offset)(x), 1 + offset)  # noqa: B023
        usage.append((measure_resident_bytes(), len(Path("/proc/self/maps").read_text().splitlines())))
    return np.subtract(usage[1], usage[0])


def run_in_new_process(function, *args):
    """Isolate `function`, so that a crash fails only one test and other tests do not affect the resident memory."""
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("uses fork, /proc and malloc_trim")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args).result()


@pytest.mark.parametrize("seconds", [3, pytest.param(600, marks=pytest.mark.slow)])
def test_concurrent_calls_are_correct_and_memory_is_bounded(seconds):
    assert run_in_new_process(measure_growth_under_stress, seconds) < 2**23  # the bounded plan caches vary in size


@pytest.mark.parametrize("count", [150, pytest.param(2500, marks=pytest.mark.slow)])
def test_unreferenced_formulas_free_their_memory_and_code(count):
    resident_growth, map_growth = run_in_new_process(measure_growth_from_new_formulas, count)
    assert resident_growth < 2**21 + 4096 * count
    assert map_growth < 50


def test_caches_stay_bounded_for_new_shapes():
    activation = nl.activation(lambda x, a=1: a * x)
    x = np.ones(10_000)
    block_counts = []
    for first_size in range(100, 100 + 3 * MAX_CACHE_ENTRIES, MAX_CACHE_ENTRIES):
        for size in range(first_size, first_size + MAX_CACHE_ENTRIES):
            assert activation(x[:size], size)[-1] == size
        gc.collect()
        block_counts.append(sys.getallocatedblocks())
    assert block_counts[2] - block_counts[1] < MAX_CACHE_ENTRIES // 2
