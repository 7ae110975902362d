"""Every schedule and pack function matches NumPy or SciPy, for any layout and dtype of the operands."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import nonlin as nl
from tests.support import copy_to_random_layout, sample_normal, seeds

LENGTHS = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 100, 257, 513, 2049, 4100, 9000]
shapes = st.lists(st.sampled_from(LENGTHS), min_size=1, max_size=4).filter(lambda shape: np.prod(shape) < 300_000)
float_dtypes = st.sampled_from([np.float32, np.float64])


def sample_broadcastable_shape(shape, rng):
    """Return `shape` with some lengths set to 1, and some leading dimensions removed."""
    lengths = [length if rng.random() < 0.6 else 1 for length in shape]
    return lengths[rng.integers(len(shape)) :]


def sample_in_random_layout(shape, dtype, rng):
    return copy_to_random_layout(sample_normal(*shape, seed=rng, dtype=dtype), rng)


@settings(max_examples=300)
@given(shapes, float_dtypes, seeds)
@example([2, 2, 2, 257], np.float32, 532)  # the combine step of a split reduction is itself split
def test_elementwise_kernels_accept_any_layout(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    bias_shape = sample_broadcastable_shape(shape, rng)
    x = sample_in_random_layout(shape, dtype, rng)
    grad = sample_in_random_layout(shape, dtype, rng)
    bias = sample_in_random_layout(bias_shape, dtype, rng)
    out = copy_to_random_layout(np.zeros(shape, dtype), rng) if seed % 2 else None
    assert_array_equal(nl.relu(x, bias=bias, out=out), np.maximum(x + bias, 0), strict=True)

    grad_x, grad_bias = nl.relu.vjp(x, grad, bias=bias, wrt=("x", "bias"))
    assert_array_equal(grad_x, grad * (x + bias > 0), strict=True)
    padded_shape = (1,) * (x.ndim - bias.ndim) + bias.shape
    summed_axes = tuple(axis for axis, length in enumerate(padded_shape) if length == 1)
    expected = grad_x.sum(summed_axes, np.float64).reshape(bias.shape)
    assert_allclose(grad_bias, expected, atol=20 * np.finfo(dtype).eps * (x.size / bias.size) ** 0.5, rtol=1e-6)


@settings(max_examples=300)
@given(shapes, float_dtypes, seeds)
@example([4, 17, 4100], np.float32, 1868)  # a split reduction that is vectorized across rows
def test_rowwise_kernels_accept_any_layout(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    x = sample_in_random_layout(shape, dtype, rng)
    axes = tuple(int(axis) for axis in rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)])
    mask = None
    if seed % 3 == 0:
        mask = copy_to_random_layout(rng.random(sample_broadcastable_shape(shape, rng)) < 0.8, rng)
    out = copy_to_random_layout(np.zeros(shape, dtype), rng) if seed % 2 else None

    masked_x = np.where(True if mask is None else mask, x.astype(np.float64), -np.inf)
    expected_logsumexp = special.logsumexp(masked_x, axes, keepdims=True)
    exponentials = np.exp(masked_x.astype(np.longdouble))
    expected_softmax = (exponentials / np.maximum(exponentials.sum(axes, keepdims=True), 1e-300)).astype(np.float64)
    eps = np.finfo(dtype).eps
    assert_allclose(nl.softmax(x, axes, where=mask, out=out), expected_softmax, rtol=40 * eps)
    assert_allclose(nl.logsumexp(x, axes, where=mask, keepdims=True), expected_logsumexp, atol=60 * eps)
    assert_allclose(nl.softmax(x, axes, where=mask, out=x), expected_softmax, rtol=40 * eps)


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", ">i2", "u4", "i8", "u8", "f2", ">f2", ">f4", ">f8"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, ::2], np.s_[:, :3], "transposed"])
def test_every_input_dtype_is_converted(dtype, view):
    x = (np.arange(20 * 70).reshape(20, 70) % 97).astype(dtype)
    x = x.T if view == "transposed" else x[view]
    expected = x.astype(x.dtype.type if x.dtype.kind == "f" else np.float64)
    assert_array_equal(nl.linear.vjp(np.zeros(x.shape, expected.dtype), x), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_dtypes_round_once_to_nearest(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    for slope in (1.0, 0.3, 1.5, 3000.0):
        with np.errstate(all="ignore"):
            expected = (x.astype(np.float32) * np.float32(slope)).astype(dtype)
        result = nl.linear(x, slope=slope)
        assert result.dtype == dtype
        assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_rowwise_jacobian_supports_half_dtypes(dtype):
    x = sample_normal(7, dtype=dtype)
    probabilities = special.softmax(x.astype(float))
    expected = np.diag(probabilities) - np.outer(probabilities, probabilities)
    jacobian = nl.softmax.jacobian(x)
    assert jacobian.dtype == dtype
    assert_allclose(jacobian.astype(float), expected, rtol=2**-7, atol=1e-7)


def test_unaligned_byte_swapped_and_memory_mapped_arrays_are_accepted(tmp_path):
    x = sample_normal(1001, dtype=np.float32)
    unaligned = np.zeros(4 * 1001 + 1, np.uint8)[1:].view(np.float32)
    unaligned[:] = x
    x.tofile(tmp_path / "x")
    for source in (unaligned, x.astype(">f4"), np.memmap(tmp_path / "x", np.float32, "r")):
        assert_array_equal(nl.relu(source), np.maximum(x, 0), strict=True)
    for out in (unaligned, x.astype(">f4")):
        assert nl.relu(x, out=out) is out
        assert_array_equal(out, np.maximum(x, 0))


def test_output_has_memory_order_of_input():
    x = np.asfortranarray(sample_normal(5, 1, 7))
    assert nl.tanh(x).flags.f_contiguous
    assert nl.softmax(x).flags.f_contiguous
    assert nl.tanh(np.broadcast_to(sample_normal(7), (5, 7))).flags.c_contiguous


@pytest.mark.parametrize("activation", [nl.tanh, nl.softmax, nl.sparsemax], ids=str)
def test_out_may_overlap_input(activation):
    for input_slice, out_slice in [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[:], np.s_[::-1]),
        (np.s_[:], np.s_[:]),
    ]:
        for _ in range(2):  # the second call uses the cached plan
            x = sample_normal(3000)
            expected = activation(x[input_slice].copy(), out=np.empty_like(x[input_slice]))
            assert_array_equal(activation(x[input_slice], out=x[out_slice]), expected)


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (2, 0, 3), (0, 0)])
def test_empty_arrays_are_accepted(shape):
    x = np.zeros(shape, np.float32)
    for axis in (*range(len(shape)), None):
        assert nl.softmax(x, axis).shape == nl.sparsemax(x, axis).shape == shape
        assert_array_equal(nl.logsumexp(x, axis), np.full(x.sum(axis).shape, -np.inf, np.float32), strict=True)
    assert nl.gelu(x).shape == shape
    assert nl.prelu.vjp(x, x, wrt="weight") == 0
    assert nl.mse(x, x) == 0


def test_oversized_broadcast_shape_raises():
    with pytest.raises(ValueError, match="too large for an array"):
        nl.relu(np.broadcast_to(1.0, (2**40, 1)), bias=np.broadcast_to(1.0, 2**40))


def test_output_large_enough_for_nontemporal_stores_may_have_any_alignment():
    x = sample_normal(2**22 + 77, dtype=np.float32)
    offset_by_one_element = np.empty(x.size + 1, np.float32)[1:]
    offset_by_one_byte = np.empty(4 * x.size + 1, np.uint8)[1:].view(np.float32)
    for out in (None, offset_by_one_element, offset_by_one_byte):
        assert_array_equal(nl.relu(x, out=out), np.maximum(x, 0))


@pytest.mark.parametrize("shape, axis", [((300_001,), 0), ((2, 300_001), 1), ((9001, 37), 0), ((40, 3, 50), (0, 2))])
def test_split_reductions_match_scipy(shape, axis):
    x = sample_normal(*shape)
    grad = sample_normal(*shape, seed=1)
    probabilities = special.softmax(x, axis)
    expected_vjp = probabilities * (grad - (probabilities * grad).sum(axis, keepdims=True))
    assert_allclose(nl.softmax.vjp(x, grad, axis), expected_vjp, atol=1e-14)

    sparse = nl.sparsemax(x / 50, axis)
    threshold = np.max(x / 50 - sparse, axis, keepdims=True)
    assert_allclose(sparse.sum(axis), 1, rtol=1e-12)
    assert_allclose(sparse, np.maximum(x / 50 - threshold, 0), atol=1e-15)

    half = x.astype(ml_dtypes.bfloat16)
    assert_allclose(nl.log_softmax(half, axis).astype(float), special.log_softmax(half.astype(float), axis), rtol=2**-7)

    if isinstance(axis, int):
        target = np.full(x.sum(axis).shape, shape[axis] - 2)
        loss, grad_x = nl.cross_entropy.value_and_grad(x, target, axis=axis, reduction="sum")
        assert_allclose(loss, -np.log(probabilities.take(-2, axis)).sum(), rtol=1e-13)
        expected_sum = probabilities.take([0, -2], axis).sum() - target.size
        assert_allclose(grad_x.take([0, -2], axis).sum(), expected_sum, rtol=1e-13)
