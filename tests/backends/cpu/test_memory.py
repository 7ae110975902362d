"""Kernels stay within the bounds of their operands, and calls allocate little besides their outputs."""

import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin.backends.cpu import memory_pool
from tests.support import list_activations, run_python, sample_normal


@pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
def test_kernels_do_not_access_out_of_bounds():
    """Each operand adjoins a guard page, at its start and then at its end. An invalid access kills the process."""
    program = """
        import ctypes, itertools, mmap, numpy as np, nonlin as nl
        PAGE, BUFFER_BYTES = mmap.PAGESIZE, 2**22

        def allocate_guarded_buffer():
            memory = np.frombuffer(mmap.mmap(-1, BUFFER_BYTES + 2 * PAGE), np.uint8)
            for offset in (0, PAGE + BUFFER_BYTES):
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), PAGE, 0) == 0
            return memory[PAGE:-PAGE]

        def create_array(buffer, at_end, value, shape, dtype, order="C"):
            size = np.prod(shape) * np.dtype(dtype).itemsize
            memory = buffer[BUFFER_BYTES - size :] if at_end else buffer[:size]
            array = memory.view(dtype).reshape(shape, order=order)
            array[...] = value
            return array

        buffers = [allocate_guarded_buffer() for _ in range(5)]
        shapes = [(rows, n) for n in range(1, 70) for rows in (1, 3, 8, 33)]
        shapes += [(n, 5) for n in range(1, 70)] + [(2, n) for n in range(512, 545)] + [(1, 140_001), (4101, 9)]
        for shape, dtype, at_end, order in itertools.product(shapes, ("f2", "f4", "f8"), (False, True), "CF"):
            x = create_array(buffers[0], at_end, 1, shape, dtype)
            out = create_array(buffers[1], at_end, 0, shape, dtype, order)
            bias = create_array(buffers[2], at_end, 1, shape[1:], dtype)
            mask = create_array(buffers[3], at_end, True, shape, bool, order)
            target = create_array(buffers[4], at_end, shape[1] - 1, shape[:1], np.int64)
            assert (nl.relu(x, bias=bias, out=out) == 2).all()
            for axis in (0, 1):
                assert abs(nl.softmax(x, axis, where=mask, out=out)[-1, -1].item() * shape[axis] - 1) < 0.01
            assert abs(nl.cross_entropy(x, target) - np.log(shape[1])) < 0.01
            x[...] = np.arange(shape[1]) % 99
            for columns in (np.s_[:, ::2], np.s_[:, (shape[1] - 1) % 2 :: 2], np.s_[:, :3], np.s_[:, -7:]):
                out[...] = -1
                assert (nl.relu(x[columns], out=out[columns]) == x[columns]).all()
                assert (out >= 0).sum() == x[columns].size
        print("ok")
    """
    assert run_python(program) == "ok"


def measure_peak_bytes(call):
    """Return the peak allocation of `call`, after a first run that compiles its kernels."""
    call()
    nl.release_memory()
    tracemalloc.start()
    try:
        call()
        _, peak = tracemalloc.get_traced_memory()
        return peak
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape, axis", [((2000, 1000), 1), ((1000, 2000), 0), ((2_000_000,), 0)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_peak_memory_is_output_plus_bounded_scratch(shape, axis, dtype, request):
    request.addfinalizer(partial(nl.set_num_threads, nl.get_num_threads()))
    nl.set_num_threads(1)  # scratch memory is per thread
    x = sample_normal(*shape, dtype=dtype)
    mask = x > -3
    target = np.zeros(x.sum(axis).shape, int)
    calls = [
        *(partial(activation, x, axis, where=mask) for activation in list_activations("rowwise")),
        lambda: nl.softmax.vjp(x, x, axis),
        lambda: nl.swiglu(x, x),
        lambda: nl.gelu(x, bias=x[:1]),
        lambda: nl.cross_entropy.value_and_grad(x, target, axis=axis),
        lambda: nl.mse.value_and_grad(x, x),
        lambda: nl.binary_cross_entropy.value_and_grad(x, mask),
    ]
    for call in calls:
        assert measure_peak_bytes(call) < x.nbytes + 1_200_000


def test_pool_does_not_reuse_referenced_memory():
    x = np.ones(2**18)
    references = [nl.relu(x), nl.relu(x)[5:].reshape(-1, 1).T, memoryview(nl.relu(x)), np.from_dlpack(nl.relu(x))]
    for _ in range(6):
        nl.relu(-x)
    assert all(np.asarray(reference).all() for reference in references)


def test_pooled_memory_is_reused_bounded_and_released():
    nl.release_memory()
    x = np.ones(2**18)
    addresses = {nl.relu(x).ctypes.data for _ in range(5)}
    assert len(addresses) == len(memory_pool._blocks) == 1
    for multiple in range(1, 12):
        memory_pool.allocate((multiple * 2**23,), np.dtype(np.uint8), (1,))
        assert sum(block.size for block in memory_pool._blocks) <= memory_pool.MAX_POOL_BYTES
    nl.release_memory()
    assert not memory_pool._blocks


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_failed_allocation_releases_pool_and_retries(library):
    program = f"""
        import mmap, resource, nonlin as nl, {library} as xp
        nl.set_num_threads(1)
        small, large = (xp.broadcast_to(xp.ones(1, dtype=xp.float32), (mib * 2**18,)) for mib in (200, 300))
        nl.relu(small)
        nl.release_memory()
        mapped_bytes = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE
        limit = mapped_bytes + 400 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        nl.relu(small)
        print(float(nl.relu(large)[-1]))
    """
    assert run_python(program) == "1.0"


def test_repeated_calls_do_not_leak():
    x = sample_normal(9, 40)
    target = np.arange(9)

    def run_calls():
        for i in range(2000):
            nl.softmax(x)
            nl.relu(x, out=x)
            nl.cross_entropy.value_and_grad(x, target)
            nl.elu(x, alpha=0.5 + i % 2)

    refcount = sys.getrefcount(x)
    assert measure_peak_bytes(run_calls) < 50_000
    assert sys.getrefcount(x) == refcount


@pytest.mark.slow
def test_in_place_call_supports_more_than_2_to_the_31_elements():
    x = np.full(2**31 + 1001, -1, np.float32)
    x[-3:] = 2
    assert measure_peak_bytes(lambda: nl.leaky_relu(x, 0.5, out=x)) < 2**20
    assert_array_equal(x[-4:], [-0.25, 2, 2, 2])
    assert x[:-3].min() == x[:-3].max() == -0.25
    assert_allclose(nl.softmax(x, out=x)[-1], 1 / (3 + (x.size - 3) * np.exp(-2.25)), rtol=1e-6)
