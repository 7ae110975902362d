import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from tests.support import copy_to_random_layout, sample_normal, seeds

PYTORCH = {
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
}
TOLERANCES = {np.float64: 1e-12, np.float32: 1e-5, np.float16: 2**-10, ml_dtypes.bfloat16: 2**-7}
parametrize_norms = pytest.mark.parametrize("name", PYTORCH)


def assert_agrees(name, x, grad, row_ndim=1):
    f = nl.get(name)
    names = ["weight", "bias"] if name == "layer_norm" else ["weight"]
    parameters = {key: sample_normal(*x.shape[-row_ndim:], seed=i + 2, dtype=x.dtype) for i, key in enumerate(names)}
    axis = tuple(range(-row_ndim, 0))
    results = f(x, axis, **parameters), *f.vjp(x, grad, axis, wrt=("x", *parameters), **parameters)
    tensors = [torch.tensor(array.astype(float), requires_grad=True) for array in (x, *parameters.values())]
    y = PYTORCH[name](*tensors)
    expected = y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(grad.astype(float)))
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.dtype, ours.shape) == (x.dtype, theirs.shape)
        largest = theirs.abs().max().item() if theirs.numel() else 0
        assert_allclose(ours.astype(float), theirs, rtol=0, atol=TOLERANCES[x.dtype.type] * largest)


@settings(max_examples=60)
@given(st.sampled_from(list(PYTORCH)), st.sampled_from(list(TOLERANCES)), seeds, st.booleans())
def test_any_shape_dtype_and_layout(name, dtype, seed, has_random_layout):
    rng = np.random.default_rng(seed)
    shape = *rng.choice([0, 1, 2, 5, 33], rng.integers(3), p=[0.04, *[0.24] * 4]), rng.choice([5, 64, 77, 1000, 4100])
    x, grad = sample_normal(*shape, seed=seed, dtype=dtype), sample_normal(*shape, seed=1, dtype=dtype)
    assert_agrees(
        name, *((copy_to_random_layout(x, rng), copy_to_random_layout(grad, rng)) if has_random_layout else (x, grad))
    )


@parametrize_norms
@pytest.mark.parametrize(("shape", "row_ndim"), [((100_000, 64), 1), ((3, 300_000), 1), ((50, 9, 30), 2)], ids=str)
def test_many_rows_long_rows_and_several_axes(name, shape, row_ndim):
    assert_agrees(
        name, sample_normal(*shape, dtype=np.float32), 1 + sample_normal(*shape, seed=1, dtype=np.float32), row_ndim
    )


@pytest.mark.parametrize("length", [8, 768, 300_000])
def test_layer_norm_with_mean_far_above_standard_deviation(length):
    means = np.array([[0], [1.9], [2.1], [30], [2000], [-2e5]])
    x = (sample_normal(6, length) + means).astype(np.float32)
    assert_agrees("layer_norm", x, sample_normal(6, length, seed=1, dtype=np.float32))


@parametrize_norms
def test_squares_that_overflow_and_rows_of_zeros(name):
    f, x = nl.get(name), sample_normal(3, 100, dtype=np.float32)
    assert_allclose(f(x * np.float32(2.0**100)), f(x.astype(float), eps=0), atol=1e-6)
    assert_array_equal(f(np.zeros((2, 100))), 0)


@parametrize_norms
def test_masked_elements_are_excluded(name):
    x, mask = sample_normal(100) + 50, np.arange(100) % 3 > 0
    assert_allclose(nl.get(name)(x, where=mask)[mask], nl.get(name)(x[mask]), atol=1e-12)


def test_weight_gradient_is_independent_of_thread_count():
    x = sample_normal(999, 700, dtype=np.float32)
    weight = sample_normal(700, dtype=np.float32)
    thread_count = nl.get_num_threads()
    results = []
    for count in (1, 3, thread_count):
        nl.set_num_threads(count)
        results.append(nl.rms_norm.vjp(x, x[::-1].copy(), weight=weight, wrt="weight"))
    assert_array_equal(results[0], results[1])


@pytest.mark.parametrize("axis", [0, 1])
def test_weight_gradient_needs_no_full_size_temporary(axis):
    x = sample_normal(1000, 1000, dtype=np.float32)
    weight = np.ones((1000, 1) if axis == 0 else 1000, np.float32)
    nl.layer_norm.vjp(x, x, axis, weight=weight, wrt="weight")
    nl.release_memory()
    tracemalloc.start()
    nl.layer_norm.vjp(x, x, axis, weight=weight, wrt="weight")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_large_outputs_with_nontemporal_stores(dtype):
    x = np.resize(sample_normal(1_000_003, dtype=dtype), (8500, 1003))
    assert_agrees("layer_norm", x, x[::-1].copy())
    expected = torch.tensor(x.astype(np.float32)).softmax(-1)
    assert_allclose(nl.softmax(x).astype(np.float32), expected, rtol=TOLERANCES[dtype])
