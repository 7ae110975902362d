"""The thread count, and the state that the thread pool's native code shares."""

import ctypes
import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import threadpoolctl

from nonlin.fork_safety import call_in_forked_child

MAX_THREADS = 256
_V1_QUOTA_FILES = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
# (directory under /sys/fs/cgroup, controller, quota files), for cgroups v2 and the two usual mounts of v1.
_CGROUP_MOUNTS = (("", "", ("cpu.max",)), ("cpu", "cpu", _V1_QUOTA_FILES), ("cpu,cpuacct", "cpu", _V1_QUOTA_FILES))
_Padding = ctypes.c_int64 * 15  # keeps the words that different threads write on different cache lines


class WorkerState(ctypes.Structure):
    _fields_ = (("is_asleep", ctypes.c_int64), ("lock", ctypes.c_void_p))


class ThreadPoolState(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int64),  # the thread count, including the caller
        ("_padding_0", _Padding),
        ("is_busy", ctypes.c_int64),  # a caller owns the pool
        ("worker_count", ctypes.c_int64),  # the number of workers that have been started
        ("job_count", ctypes.c_int64),
        ("_padding_1", _Padding),
        ("unclaimed_chunks", ctypes.c_int64),  # a range: its start in the high half, and its stop in the low half
        ("job", ctypes.c_void_p),
        ("_padding_2", _Padding),
        ("finished_chunks", ctypes.c_int64),  # by workers; the high half counts their failed allocations
        ("_padding_3", _Padding),
        ("workers", WorkerState * MAX_THREADS),
    )


def _read_cpu_quota() -> float:
    """Return the lowest CPU quota, in cores, of the process's cgroup and its ancestors, under cgroups v2 or v1."""
    quotas = [math.inf]
    for directory, file_names in _list_quota_files():
        with suppress(OSError, ValueError, ZeroDivisionError):  # the file is absent, or holds "max"
            quota, period = (int(word) for name in file_names for word in Path(directory, name).read_text().split())
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas)


def _list_quota_files() -> Iterator[tuple[PurePosixPath, tuple[str, ...]]]:
    """Yield (directory, file names). The root is always included, since a container may mount its cgroup there."""
    paths_by_controller = {"": "/", "cpu": "/"}  # v2 has the empty name
    with suppress(OSError, ValueError):
        for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            paths_by_controller.update(dict.fromkeys(controllers.split(","), path))
    for mount, controller, file_names in _CGROUP_MOUNTS:
        cgroup = PurePosixPath(paths_by_controller[controller].lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            yield PurePosixPath("/sys/fs/cgroup", mount, ancestor), file_names


def _count_cpus() -> int:
    # `process_cpu_count` respects affinity, `-X cpu_count` and PYTHON_CPU_COUNT, but Python 3.12 lacks it.
    if hasattr(os, "process_cpu_count"):
        return os.process_cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _is_positive_integer(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def _get_default_thread_count() -> int:
    if setting := os.environ.get("NONLIN_NUM_THREADS", "").strip():
        if not _is_positive_integer(setting):
            raise ValueError(f"NONLIN_NUM_THREADS must be an integer >= 1, got {setting!r}")
        return int(setting)
    outermost_level = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if _is_positive_integer(outermost_level):
        return int(outermost_level)
    return int(min(_count_cpus(), _read_cpu_quota()))


pool = ThreadPoolState()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))  # workers read it during interpreter shutdown


def set_num_threads(count: int) -> None:
    """Use `count` threads on the CPU, including the caller, up to 256. Results do not depend on the thread count."""
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"the thread count must be an integer, got {count!r}")
    if count < 1:
        raise ValueError(f"the thread count must be >= 1, got {count}")
    pool.threads = min(operator.index(count), MAX_THREADS)


def get_num_threads() -> int:
    """Return the number of threads that a large call uses on the CPU."""
    return int(pool.threads)


class _ThreadpoolctlController(threadpoolctl.LibController):
    """Makes `threadpool_limits` apply to nonlin. threadpoolctl detects shared libraries, so this matches NumPy's."""

    user_api = "nonlin"
    internal_api = "nonlin"
    filename_prefixes = ("_multiarray_umath",)
    get_num_threads = staticmethod(get_num_threads)
    set_num_threads = staticmethod(set_num_threads)

    def get_version(self) -> None:
        return None


def _reset_pool() -> None:
    """Clear all state except the thread count, since a forked child has none of its parent's workers."""
    offset = ThreadPoolState.is_busy.offset
    ctypes.memset(ctypes.addressof(pool) + offset, 0, ctypes.sizeof(pool) - offset)


set_num_threads(_get_default_thread_count())
call_in_forked_child(_reset_pool)
threadpoolctl.register(_ThreadpoolctlController)
