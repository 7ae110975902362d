"""A native parallel-for that distributes a kernel's tiles over PyTorch's OpenMP threads.

Inside a model those threads spin between operators, so nonlin's worker threads would find no idle core. Each thread
gets an equal, contiguous range of tiles, as in PyTorch's operators, so its input is in the cache of its own core.
"""

import ctypes
from functools import cache
from typing import NamedTuple

from nonlin.backends.cpu.codegen.llvm_ir import BOOL, I32, I64, PTR, VOID, Module
from nonlin.backends.cpu.codegen.structs import JobView
from nonlin.backends.cpu.runtime.cpython_abi import make_immortal
from nonlin.backends.cpu.runtime.loader import compile_extension
from nonlin.backends.cpu.threads import ThreadPoolState, pool
from nonlin.fork_safety import was_forked
from nonlin.interop.torch import private_api


class _RuntimeAddresses(NamedTuple):
    start_team: int
    get_thread_index: int
    get_team_size: int
    get_torch_thread_count: int


_RUNTIME_SYMBOLS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "_ZN2at15get_num_threadsEv")
_JOB, _MAX_PARTS, _IS_OUT_OF_MEMORY = range(3)  # the words of the state that an OpenMP team shares
_FENV_WORDS = 16  # enough for a fenv_t

make_immortal(was_forked)  # Native code reads it: a forked child would deadlock on its parent's OpenMP threads.


def _define_thread_body(module: Module, runtime: _RuntimeAddresses) -> None:
    """Define `run_openmp_thread(state)`, which runs one thread's tiles in the caller's floating-point environment."""
    function = module.add_function("run_openmp_thread", VOID, PTR)
    state = function.args[0]
    job = JobView(state.load_pointer(_JOB))
    thread_index = function.call(I32, function.to_value(runtime.get_thread_index, PTR)).resize(I64)
    team_size = function.call(I32, function.to_value(runtime.get_team_size, PTR)).resize(I64)
    part_count = team_size.min(state[_MAX_PARTS])
    with function.emit_if(thread_index < part_count):
        scratch = function.call(PTR, "allocate_scratch", job.load_plan().scratch_bytes)
        with function.emit_if(scratch == 0):
            state[_IS_OUT_OF_MEMORY] = 1
            function.emit_return()
        thread_environment = function.allocate_stack(I64, _FENV_WORDS)
        function.call(I32, "fegetenv", thread_environment)
        function.call(I32, "fesetenv", job.load_pointer("environment"))
        start = job.band_count * thread_index // part_count
        stop = job.band_count * (thread_index + 1) // part_count
        function.call(VOID, "run_bands", job.address, start, stop, scratch)
        function.call(I32, "fesetenv", thread_environment)
        function.call(VOID, "free_scratch", scratch)


def _define_parallel_for(module: Module, runtime: _RuntimeAddresses) -> None:
    """Define `openmp_parallel_for(job, scratch)`, which returns false if a thread could not allocate scratch memory."""
    _define_thread_body(module, runtime)
    function = module.add_function("openmp_parallel_for", BOOL, PTR, PTR)
    job = JobView(function.args[0])
    scratch = function.args[1]
    max_threads = function.to_value(ctypes.addressof(pool) + ThreadPoolState.threads.offset, PTR).load(I64)
    # In a new thread, this call also passes PyTorch's thread count to OpenMP.
    torch_thread_count = function.call(I32, function.to_value(runtime.get_torch_thread_count, PTR)).resize(I64)
    chunk_count = (job.band_count + job.chunk_size - 1) // job.chunk_size
    max_parts = max_threads.min(torch_thread_count).min(chunk_count)
    is_forked_child = function.to_value(ctypes.addressof(was_forked), PTR).load(I64) != 0
    with function.emit_if((max_parts < 2) | is_forked_child):
        function.call(VOID, "run_bands", job.address, 0, job.band_count, scratch)
        function.emit_return(1)

    state = function.allocate_stack(I64, 3)
    state[_JOB] = job.address
    state[_MAX_PARTS] = max_parts
    state[_IS_OUT_OF_MEMORY] = 0
    environment = function.allocate_stack(I64, _FENV_WORDS)
    function.call(I32, "fegetenv", environment)
    job.set(environment=environment)
    default_team_size = function.to_value(0, I32)  # Any other size would make OpenMP stop and start threads.
    flags = function.to_value(0, I32)
    thread_body = function.get_function_address("run_openmp_thread")
    function.call(VOID, function.to_value(runtime.start_team, PTR), thread_body, state, default_team_size, flags)
    function.emit_return(state[_IS_OUT_OF_MEMORY] == 0)


@cache
def compile_parallel_for() -> int:
    """Return the address of the parallel-for, or 0 if PyTorch has no OpenMP runtime with the GNU interface."""
    library = ctypes.CDLL(private_api.get_extension_path())
    if not all(hasattr(library, symbol) for symbol in _RUNTIME_SYMBOLS):
        return 0
    addresses = (ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value or 0 for symbol in _RUNTIME_SYMBOLS)
    runtime = _RuntimeAddresses(*addresses)
    return compile_extension(lambda module: _define_parallel_for(module, runtime), "openmp_parallel_for")
