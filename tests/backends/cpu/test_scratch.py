"""Scratch memory is bounded and never overrun, with this processor's vector width and with 512 bits."""

import sys

import pytest

from tests.support import run_python, with_512_bit_vectors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses mprotect")
for_each_vector_width = pytest.mark.parametrize("set_width", [str, with_512_bit_vectors], ids=["native", "512 bits"])

# Replaces the allocator of scratch memory with one that records the sizes, and returns memory next to a guard page.
GUARDED_ALLOCATOR = """
import ctypes, itertools, mmap, llvmlite.binding, ml_dtypes, numpy as np, nonlin as nl
PAGE, BUFFER_BYTES = mmap.PAGESIZE, 2**23
sizes = []
at_end = True
memory = mmap.mmap(-1, BUFFER_BYTES + 2 * PAGE)
start = np.frombuffer(memory, np.uint8).ctypes.data + PAGE
for guard_page in (start - PAGE, start + BUFFER_BYTES):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard_page), PAGE, 0) == 0

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
def allocate(size):
    sizes.append(size)
    return start + BUFFER_BYTES - size if at_end else start

free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: None)
for name, function in (("PyMem_RawMalloc", allocate), ("PyMem_RawFree", free)):
    llvmlite.binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
nl.set_num_threads(1)
"""


@for_each_vector_width
def test_empty_and_unit_dimensions_do_not_overrun_scratch(set_width):
    calls = """
dtypes = [ml_dtypes.bfloat16, *"f2 f4 f8 >f4 ? i1 u2 i4 i8".split()]
shapes = [shape for n in (0, 1, 2, 9, 33, 130, 1025, 4096, 65536) for m in (0, 1) for shape in ((m, n), (n, m))]
shapes += [(0, 3, 70), (3, 0, 70), (70, 3, 0), (1, 70, 1), (70, 1, 70), (3, 17), (17, 3), (65, 129), (300, 2050)]
for dtype, shape, at_end, order in itertools.product(dtypes, shapes, (False, True), "CF"):
    x = np.ones(shape, dtype, order)
    row_count = np.prod(shape[:-1])
    grad_x, grad_bias = nl.relu.vjp(x, x, bias=np.zeros(shape[-1], dtype), wrt=("x", "bias"))
    assert (grad_x == 1).all(), (dtype, shape)
    assert row_count > 256 or (grad_bias == row_count).all(), (dtype, shape)
    for axis in (0, -1):
        probabilities = nl.softmax(x, axis, where=x > 0)
        assert np.allclose(probabilities.astype(float) * shape[axis], 1, rtol=0.01), (dtype, shape, axis)
        assert nl.logsumexp(x, axis).shape == np.sum(x, axis).shape
print(len(sizes) > 1000)
"""
    assert run_python(set_width(GUARDED_ALLOCATOR + calls)) == "True"


@for_each_vector_width
def test_scratch_is_at_most_one_mebibyte(set_width):
    calls = """
shapes = [(2000, 1000), (1000, 2000), (2048, 256), (3, 262_144), (262_144, 3), (1_000_000,)]
for dtype, shape, axis in itertools.product(("f2", "f4", "f8"), shapes, (0, -1)):
    x = np.ones(shape, dtype)
    nl.softmax.vjp(x, x, axis, where=x > 0)
    nl.sparsemax(x, axis)
    nl.swiglu(x, x.T.copy().T)
    nl.cross_entropy.value_and_grad(x, np.zeros(x.max(axis).shape, int), axis=axis)
print(max(sizes))
"""
    assert 2**16 < int(run_python(set_width(GUARDED_ALLOCATOR + calls))) <= 2**20 + 64
