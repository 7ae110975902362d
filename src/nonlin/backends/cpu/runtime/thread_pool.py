"""Native code that distributes a job's tiles among threads, and never waits for a worker thread to start.

Activations run between matrix products, while another library's threads may still occupy the cores. So the caller
publishes a range of chunks and claims them from the front, and the workers that get to run claim them from the back.
This also keeps each part of an array in one core's cache across calls. The caller waits only for claimed chunks.
"""

import ctypes
import sys

from nonlin.backends.cpu.codegen.llvm_ir import BOOL, I32, I64, PTR, VOID, Function, Module, Value, ValueLike, Variable
from nonlin.backends.cpu.codegen.structs import JobView
from nonlin.backends.cpu.codegen.target import Target
from nonlin.backends.cpu.threads import ThreadPoolState, WorkerState, pool

CHUNKS_PER_THREAD = 64
POLLS_PER_YIELD = 256
YIELDS_BEFORE_SLEEP = 40
_YIELD_FUNCTION = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_HIGH_UNIT = 2**32  # 1 in the high half of a word that holds two counters
_FENV_WORDS = 16  # enough for any platform's fenv_t
_WAIT_LOCK = 1  # the flag that makes PyThread_acquire_lock block


class _AtomicWord:
    """A word that several threads access, with sequential consistency."""

    def __init__(self, address: Value) -> None:
        self.fn = address.fn
        self.address = address

    def load(self) -> Value:
        return self.fn.emit(I64, f"load atomic i64, {self.address} seq_cst, align 8")

    def fetch_add(self, value: ValueLike) -> Value:
        """Add `value`, and return the previous value."""
        return self.fn.emit(I64, f"atomicrmw add {self.address}, {self.fn.to_value(value)} seq_cst")

    def store(self, value: ValueLike) -> None:
        self.fn.emit(I64, f"atomicrmw xchg {self.address}, {self.fn.to_value(value)} seq_cst")

    def compare_exchange(self, expected: ValueLike, desired: ValueLike) -> Value:
        """Store `desired` if the word equals `expected`, and return whether it did."""
        operands = f"{self.address}, {self.fn.to_value(expected)}, {self.fn.to_value(desired)}"
        pair = self.fn.emit(I64, f"cmpxchg {operands} seq_cst seq_cst")
        return self.fn.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")


def _get_pool_field(fn: Function, name: str) -> _AtomicWord:
    return _AtomicWord(fn.to_value(ctypes.addressof(pool) + getattr(ThreadPoolState, name).offset, PTR))


def _get_worker_fields(index: Value) -> tuple[_AtomicWord, Value]:
    """Return a worker's `is_asleep` flag, and the address of the field with the lock that it sleeps on."""
    worker = _get_pool_field(index.fn, "workers").address + index * ctypes.sizeof(WorkerState)
    return _AtomicWord(worker + WorkerState.is_asleep.offset), worker + WorkerState.lock.offset


def _get_high_half(word: Value) -> Value:
    return word >> 32


def _get_low_half(word: Value) -> Value:
    return word & (_HIGH_UNIT - 1)


def _has_chunks(chunk_range: Value) -> Value:
    return _get_high_half(chunk_range) < _get_low_half(chunk_range)


def _choose_claim_size(chunk_range: Value, thread_count: Value) -> Value:
    """Return how many chunks to claim: many at first, since a claim is slow between distant cores, and finally one."""
    remaining = _get_low_half(chunk_range) - _get_high_half(chunk_range)
    return (remaining + thread_count) // (thread_count + 1)


def _wait_between_polls(target: Target, poll_count: Variable) -> None:
    """Pause the processor briefly. Resuming after a yield to the scheduler is slow, so only some polls yield."""
    fn = poll_count.address.fn
    if target.triple.startswith("x86"):
        fn.call(VOID, "llvm.x86.sse2.pause")
    elif target.triple.startswith(("aarch64", "arm64")):
        fn.call(VOID, "llvm.aarch64.isb", fn.to_value(15, I32))
    poll_count.set(poll_count.get() + 1)
    with fn.emit_if(poll_count.get() % POLLS_PER_YIELD == 0):
        fn.call(I32, _YIELD_FUNCTION)


def _run_chunks(job: JobView, first_chunk: Value, chunk_count: Value, scratch: Value) -> None:
    stop_band = ((first_chunk + chunk_count) * job.chunk_size).min(job.band_count)
    first_chunk.fn.call(VOID, "run_bands", job.address, first_chunk * job.chunk_size, stop_band, scratch)


def _define_run_worker(module: Module, target: Target) -> None:
    """Define run_worker(index), the main loop of a worker thread."""
    fn = module.add_function("run_worker", VOID, PTR)
    index = fn.args[0].as_word()
    unclaimed = _get_pool_field(fn, "unclaimed_chunks")
    is_asleep, lock_field = _get_worker_fields(index)
    poll_count = fn.create_variable(0)
    last_sequence_number = fn.create_variable(-1)
    scratch_capacity = fn.create_variable(-1)
    scratch = fn.create_variable(0, PTR)

    def free_scratch() -> None:
        fn.call(VOID, "free_scratch", scratch.get())
        scratch.set(0)
        scratch_capacity.set(-1)

    with fn.emit_while(lambda: fn.to_value(1, BOOL)):
        chunk_range = unclaimed.load()
        thread_count = _get_pool_field(fn, "threads").load()
        is_enabled = index + 1 < thread_count
        claim_size = _choose_claim_size(chunk_range, thread_count)
        can_claim = _has_chunks(chunk_range) & is_enabled
        with fn.emit_if(can_claim), fn.emit_if(unclaimed.compare_exchange(chunk_range, chunk_range - claim_size)):
            # The caller cannot return before the claimed chunks are finished, so the job on its stack stays valid.
            job = JobView(_get_pool_field(fn, "job").address.load(PTR))
            plan = job.load_plan()
            with fn.emit_if(job.sequence_number != last_sequence_number.get()):
                last_sequence_number.set(job.sequence_number)
                fn.call(I32, "fesetenv", job.load_pointer("environment"))
            with fn.emit_if(plan.scratch_bytes > scratch_capacity.get()):
                free_scratch()
                scratch.set(fn.call(PTR, "allocate_scratch", plan.scratch_bytes))
                scratch_capacity.set((scratch.get() == 0).select(-1, plan.scratch_bytes))
            with fn.emit_if(scratch.get() != 0):
                _run_chunks(job, _get_low_half(chunk_range) - claim_size, claim_size, scratch.get())
            has_failed = scratch.get() == 0
            _get_pool_field(fn, "finished_chunks").fetch_add(has_failed.select(claim_size + _HIGH_UNIT, claim_size))
            poll_count.set(0)
        with fn.emit_if(~can_claim):
            _wait_between_polls(target, poll_count)
            with fn.emit_if((poll_count.get() > YIELDS_BEFORE_SLEEP * POLLS_PER_YIELD) | ~is_enabled):
                free_scratch()
                is_asleep.store(1)
                fn.call(I32, "PyThread_acquire_lock", lock_field.load(PTR), fn.to_value(_WAIT_LOCK, I32))
                poll_count.set(0)


def _define_wake_workers(module: Module) -> None:
    """Define wake_workers(count), which starts or wakes that many. The job runs without any that fails to start."""
    fn = module.add_function("wake_workers", VOID, I64)
    worker_count = _get_pool_field(fn, "worker_count")
    for index in fn.emit_for(0, fn.args[0]):
        is_asleep, lock_field = _get_worker_fields(index)
        with fn.emit_if(index == worker_count.load()):
            lock = fn.call(PTR, "PyThread_allocate_lock")
            with fn.emit_if(lock == 0):
                fn.emit_return()
            lock_field.store(lock)
            fn.call(I32, "PyThread_acquire_lock", lock, fn.to_value(_WAIT_LOCK, I32))
            fn.call(
                I64, "PyThread_start_new_thread", fn.get_function_address("run_worker"), index.cast("inttoptr", PTR)
            )
            worker_count.fetch_add(1)
        with fn.emit_if(is_asleep.load() != 0), fn.emit_if(is_asleep.compare_exchange(1, 0)):
            fn.call(VOID, "PyThread_release_lock", lock_field.load(PTR))


def define_parallel_for(module: Module, target: Target) -> None:
    """Define parallel_for(job, scratch), which runs a job. It returns false if a worker could not allocate memory.

    If another caller is using the pool, the job runs on the calling thread alone.
    """
    _define_run_worker(module, target)
    _define_wake_workers(module)
    fn = module.add_function("parallel_for", BOOL, PTR, PTR)
    job = JobView(fn.args[0])
    scratch = fn.args[1]
    thread_count = _get_pool_field(fn, "threads").load()
    is_busy = _get_pool_field(fn, "is_busy")
    unclaimed = _get_pool_field(fn, "unclaimed_chunks")
    finished = _get_pool_field(fn, "finished_chunks")
    with fn.emit_if(thread_count > 1), fn.emit_if(is_busy.compare_exchange(0, 1)):
        # Publish the job, with the caller's first claim already removed from the range.
        chunk_size = (job.band_count // (thread_count * CHUNKS_PER_THREAD)).max(job.chunk_size)
        chunk_count = (job.band_count + chunk_size - 1) // chunk_size
        environment = fn.allocate_stack(I64, _FENV_WORDS)
        fn.call(I32, "fegetenv", environment)
        sequence_number = _get_pool_field(fn, "job_count").fetch_add(1)
        job.set(chunk_size=chunk_size, sequence_number=sequence_number, environment=environment)
        _get_pool_field(fn, "job").address.store(job.address)
        finished.store(0)
        first_claim_size = _choose_claim_size(chunk_count, thread_count)
        unclaimed.store(chunk_count + first_claim_size * _HIGH_UNIT)
        fn.call(VOID, "wake_workers", thread_count.min(chunk_count) - 1)

        # Run chunks from the front until none is left, and then wait for those that the workers have claimed.
        _run_chunks(job, fn.to_value(0), first_claim_size, scratch)
        claimed_count = fn.create_variable(first_claim_size)
        poll_count = fn.create_variable(0)
        chunk_range = fn.create_variable(unclaimed.load())
        with fn.emit_while(lambda: _has_chunks(chunk_range.get())):
            claim_size = _choose_claim_size(chunk_range.get(), thread_count)
            with fn.emit_if(unclaimed.compare_exchange(chunk_range.get(), chunk_range.get() + claim_size * _HIGH_UNIT)):
                _run_chunks(job, claimed_count.get(), claim_size, scratch)
                claimed_count.set(claimed_count.get() + claim_size)
            chunk_range.set(unclaimed.load())
        with fn.emit_while(lambda: _get_low_half(finished.load()) + claimed_count.get() < chunk_count):
            _wait_between_polls(target, poll_count)
        succeeded = finished.load() < _HIGH_UNIT
        is_busy.store(0)
        fn.emit_return(succeeded)
    fn.call(VOID, "run_bands", job.address, 0, job.band_count, scratch)
    fn.emit_return(1)
