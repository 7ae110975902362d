"""Settings for the whole suite, most of which shorten its run time."""

import gc
import hashlib
import os
from pathlib import Path

# pytest-xdist gives each core a process, so a thread that spins while it waits takes time from another test. The
# libraries read these variables when they are loaded.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import joblib
import llvmlite
import pytest
from hypothesis import settings

from nonlin.backends.cpu.codegen import target

# Seeded, and with no deadline: an example may be the one that compiles a kernel.
settings.register_profile("nonlin", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("nonlin")


@pytest.fixture(scope="session", autouse=True)
def cache_object_code(pytestconfig):
    """Compile each LLVM module once for all workers and runs. `pytest --cache-clear` empties the cache."""
    if not hasattr(pytestconfig, "cache"):
        yield
        return
    compiler_version = hashlib.sha256(Path(target.__file__).read_bytes() + llvmlite.__version__.encode()).hexdigest()
    memory = joblib.Memory(pytestconfig.cache.mkdir(f"object_code_{compiler_version[:16]}"), verbose=0)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(target, "compile_object", memory.cache(target.compile_object))
        yield


def pytest_collection_finish():
    """Exclude the imported libraries' millions of objects from every later garbage collection."""
    gc.freeze()


def pytest_sessionfinish():
    """Triton reports a leak at exit if its objects are still frozen."""
    gc.unfreeze()
