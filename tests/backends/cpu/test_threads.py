"""The thread pool: determinism, concurrent callers, forks and signals, and the sources of the thread count."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from threadpoolctl import threadpool_limits

import nonlin as nl
from nonlin.backends.cpu import threads
from tests.support import run_python, sample_normal

PRINT_THREAD_COUNT = "import nonlin; print(nonlin.get_num_threads())"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or affinity")


@pytest.fixture(autouse=True)
def restore_thread_count():
    count = nl.get_num_threads()
    yield
    nl.set_num_threads(count)


def test_results_are_bitwise_independent_of_thread_count():
    x = sample_normal(700, 1001, dtype=np.float32)

    def compute_results(thread_count):
        nl.set_num_threads(thread_count)
        assert nl.get_num_threads() == thread_count
        return [
            *(activation(x, axis) for activation in (nl.softmax, nl.entmax15) for axis in (0, 1, None)),
            nl.gelu(x),
            nl.prelu.vjp(x, x, wrt="weight"),
            *nl.cross_entropy.value_and_grad(x, np.arange(700)),
        ]

    for with_one, with_two, with_five in zip(*map(compute_results, (1, 2, 5)), strict=True):
        assert with_one.tobytes() == with_two.tobytes() == with_five.tobytes()


def test_concurrent_callers_get_correct_results():
    nl.set_num_threads(3)

    def check_calls(seed):
        x = sample_normal(300 + seed, 1000, seed=seed)
        expected = special.softmax(x, -1)
        for _ in range(15):
            assert_array_equal(nl.relu(x), np.maximum(x, 0))
            assert_allclose(nl.softmax(x), expected, rtol=1e-13)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(check_calls, range(8)))


@linux_only
def test_child_forked_during_compilation_starts_new_workers():
    program = """
        import itertools, os, threading, numpy as np, nonlin as nl
        x = np.ones(10**6)
        nl.relu(x)
        stop = threading.Event()

        def compile_formulas():
            for scale in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(2)):
                nl.activation(lambda x: x * scale)(x)

        def count_threads():
            return len(os.listdir("/proc/self/task"))

        threading.Thread(target=compile_formulas).start()
        for offset in range(5):
            child_pid = os.fork()
            if child_pid == 0:
                initial_count = count_threads()  # more than 1 under an emulator
                is_correct = (nl.activation(lambda x: x + offset)(x) == 1 + offset).all()
                os._exit(0 if is_correct and count_threads() == initial_count + 2 else 1)
            print(os.waitpid(child_pid, 0)[1], end="")
        stop.set()
    """
    assert run_python(program, NONLIN_NUM_THREADS="3") == "00000"


@linux_only
def test_child_forked_during_first_call_does_not_deadlock():
    program = """
        import os, signal, sys, threading, numpy as np, nonlin as nl
        first_caller = threading.Thread(target=nl.relu, args=(np.ones(3),))
        first_caller.start()
        while "llvmlite" not in sys.modules:
            first_caller.join(0.001)
        child_pid = os.fork()
        if child_pid == 0:
            signal.alarm(200)
            os._exit(int(nl.relu(np.ones(3)).sum() != 3))
        print(os.waitpid(child_pid, 0)[1])
    """
    assert run_python(program) == "0"


@linux_only
def test_keyboard_interrupt_and_exit_during_call_are_safe():
    program = """
        import os, signal, threading, numpy as np, nonlin as nl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = np.zeros(10**6)

        def call_forever():
            while True:
                nl.sigmoid(x)

        nl.sigmoid(x)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            call_forever()
        except KeyboardInterrupt:
            print(nl.sigmoid(x).mean())
        threading.Thread(target=call_forever, daemon=True).start()
    """
    assert run_python(program, NONLIN_NUM_THREADS="3") == "0.5"


def test_workers_use_callers_flush_to_zero_mode():
    torch = pytest.importorskip("torch")
    nl.set_num_threads(3)
    x = np.full(2_000_000, 1e-38, np.float32)
    assert nl.linear(x, 0.01).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormal numbers")
    try:
        flushed = nl.linear(x, 0.01)
    finally:
        torch.set_flush_denormal(False)
    assert not flushed.any()
    assert nl.linear(x, 0.01).all()


@linux_only
def test_default_thread_count_follows_environment_then_affinity():
    assert run_python(PRINT_THREAD_COUNT, NONLIN_NUM_THREADS="3", OMP_NUM_THREADS="5") == "3"
    assert run_python(PRINT_THREAD_COUNT, NONLIN_NUM_THREADS="", OMP_NUM_THREADS="5,2") == "5"
    pinned_program = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); {PRINT_THREAD_COUNT}"
    assert run_python(pinned_program, NONLIN_NUM_THREADS="", OMP_NUM_THREADS="") == "1"


@pytest.mark.parametrize("count, error", [(0, ValueError), (-1, ValueError), (1.5, TypeError), ("2", TypeError)])
def test_invalid_thread_count_raises(count, error):
    with pytest.raises(error, match="thread count"):
        nl.set_num_threads(count)


def test_threadpoolctl_sets_and_restores_thread_count():
    nl.set_num_threads(3)
    for limits, expected in [
        ({"limits": 1}, 1),
        ({"limits": 2, "user_api": "nonlin"}, 2),
        ({"limits": 1, "user_api": "blas"}, 3),
    ]:
        with threadpool_limits(**limits):
            assert nl.get_num_threads() == expected
        assert nl.get_num_threads() == 3


@pytest.mark.skipif(sys.version_info < (3, 13), reason="PYTHON_CPU_COUNT needs Python 3.13")
def test_default_thread_count_follows_python_cpu_count():
    assert run_python(PRINT_THREAD_COUNT, NONLIN_NUM_THREADS="", OMP_NUM_THREADS="", PYTHON_CPU_COUNT="1") == "1"


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "150000 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/outside/the/container", {"cpu.max": "400000 100000"}, 4),
        ("0::/a", {"a/cpu.max": "max 100000", "b/cpu.max": "100000 100000"}, math.inf),
        ("4:cpu,cpuacct:/a\n3:cpuset:/b", {"cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "100"}, 5),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (None, {"cpu.max": "100000 100000"}, 1),
    ],
)
def test_cpu_quota_is_minimum_over_cgroup_and_ancestors(cgroups, files, expected, tmp_path, monkeypatch):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if cgroups:
        contents["proc/self/cgroup"] = cgroups
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(threads, "Path", lambda *parts: tmp_path / Path(*parts).relative_to("/"))
    assert threads._read_cpu_quota() == expected
