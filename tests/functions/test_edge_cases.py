"""Edge cases: extreme parameters, infinite rows, weights of 0 and rounded outputs."""

from math import exp, inf, log, nan, sqrt

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import ops

parametrize_float_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@parametrize_float_dtypes
@pytest.mark.parametrize("f", [nl.swish, nl.softplus], ids=str)
def test_infinite_beta_gives_relu(f, dtype):
    x = np.array([-inf, -2, 0, 3, inf, nan], dtype)
    assert_array_equal(f(x, beta=inf), [0, 0, 0, 3, inf, nan])
    assert_array_equal(f.derivative(x, beta=inf), [0, 0, 0.5, 1, 1, nan])
    assert_array_equal(f.derivative(x[[0, 1, 3, 4]], beta=inf, order=2), 0)
    assert f.vjp(x[:5], 1.0, beta=inf, wrt="beta") == 0


@pytest.mark.parametrize("alpha", [1e30, -1e30, inf])
def test_celu_approaches_identity_for_large_alpha(alpha):
    x = np.float32([-5, -1e-30, 0, 2])
    assert_array_equal(nl.celu(x, alpha), x)
    assert_array_equal(nl.celu.derivative(x, alpha), 1)


def test_parameter_gradients_have_no_intermediate_overflow():
    def compute_gradient(f, x, **parameter):
        return f.vjp(np.float32([x]), 1.0, wrt=next(iter(parameter)), **parameter)

    assert compute_gradient(nl.celu, -200, alpha=-1) == -inf
    assert_allclose(compute_gradient(nl.celu, -3, alpha=-1), -2 * exp(3) - 1, rtol=1e-6)
    assert compute_gradient(nl.softplus, inf, beta=1e-30) == 0
    assert_allclose(compute_gradient(nl.swish, 2.0**66, beta=2.0**-61), 2.0**132 * exp(-32), rtol=1e-6)


@pytest.mark.parametrize("b", [1e-30, 1e30])
def test_squareplus_second_derivative_at_extreme_b(b):
    assert_allclose(nl.squareplus.derivative(np.float32(0), b, order=2), 0.5 / sqrt(b), rtol=1e-6)


@pytest.mark.parametrize("f", [nl.relu_squared, nl.sparse_plus, nl.squareplus], ids=str)
def test_second_derivative_from_zero_output(f):
    assert_array_equal(f.derivative([0, nan], order=2, from_output=True), [0, nan])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("bound", [0.1, 0.3, 0.7])
def test_derivative_from_half_precision_output_is_zero_at_bounds(dtype, bound):
    x, ones = np.array([-5, 0, 5], dtype), np.ones(3, dtype)
    for f, derivatives in (nl.hardtanh.bind(-bound, bound), [0, 1, 0]), (nl.threshold.bind(bound, bound), [0, 0, 1]):
        assert_array_equal(f.derivative(f(x), from_output=True), derivatives)
        assert_array_equal(f.vjp(f(x), ones, from_output=True), derivatives)


def test_arbitrarily_large_python_integers_are_accepted():
    assert nl.relu(2**70) == 2.0**70
    assert_array_equal(nl.relu([-(2**70), 0.5, 2**70]), [0, 0.5, 2.0**70])
    with pytest.raises(TypeError, match="x must hold real numbers"):
        nl.relu([2**70, None])


def test_python_bool_can_be_left_operand_of_condition():
    f = nl.activation(lambda x: ops.where(True & (x > 0), x, 0) + ops.where(False | (x < 0), 1, 0))
    assert_array_equal(f([-2, 3]), [1, 3])


@parametrize_float_dtypes
def test_entmax_with_infinite_alpha_selects_maxima(dtype):
    x = np.array([[1, 1.001, -inf], [2, 0, 2], [-inf, -inf, -inf]], dtype)
    assert_allclose(nl.entmax(x, alpha=inf), [[0, 1, 0], [0.5, 0, 0.5], [0, 0, 0]])


def test_infinite_temperatures():
    assert_allclose(nl.logsumexp([[inf, 0], [3, 5], [-inf, -inf]], temperature=inf), [inf, log(2), -inf])
    assert_allclose(nl.softmax([1, 2, -inf], temperature=[inf, inf, inf]), [0.5, 0.5, 0])
    assert_allclose(nl.softmax([-inf, 0, log(3)], temperature=[inf, 1, 1]), [0, 0.25, 0.75])


def test_masked_temperature_has_no_effect():
    p = nl.softmax(np.float32([0, 9, log(3)]), where=[True, False, True], temperature=np.float32([1, 1e-44, 1]))
    assert_allclose(p, [0.25, 0, 0.75], rtol=1e-6)


@pytest.mark.parametrize("target", [[0, 0, 0], np.float32([[1, 0]] * 3)], ids=["indices", "probabilities"])
def test_z_loss_on_infinite_and_huge_rows(target):
    logits = np.float32([[-inf, -inf], [inf, 0], [3e38, 0]])
    losses, gradient = nl.cross_entropy.value_and_grad(logits, target, z_loss=0.125, reduction="none")
    assert_array_equal(losses, inf)
    assert_allclose(gradient, [[0, 0], [inf, 0], [7.5e37, 0]], rtol=1e-6)
    losses, gradient = nl.cross_entropy.value_and_grad(logits, target, z_loss=np.float32(0), reduction="none")
    assert_array_equal(losses, [inf, 0, 0])
    assert_array_equal(gradient, 0)


def test_nan_propagates_through_zero_weight():
    assert np.isnan(nl.cross_entropy([[nan, 0]], [0], weight=[0, 1], reduction="sum"))
    assert np.isnan(nl.binary_cross_entropy([nan], [1], pos_weight=0))
    assert np.isnan(nl.mse([1], [nan], weight=0, reduction="sum"))


def test_zero_weight_cancels_infinite_error():
    loss, gradient = nl.mse.value_and_grad([inf, 0, 3], [0, inf, 1], weight=[0, 0, 1])
    assert loss == 4
    assert_array_equal(gradient, [0, 0, 4])


def test_empty_list_of_class_indices_gives_zero_loss():
    loss, gradient = nl.cross_entropy.value_and_grad(np.zeros((0, 3), np.float32), [])
    assert (loss, gradient.shape, gradient.dtype) == (0, (0, 3), np.float32)


@pytest.mark.parametrize("index", [2**63 + 5, 2**64 - 100])
def test_out_of_range_unsigned_index_appears_in_error(index):
    with pytest.raises(ValueError, match=f"class index {index},"):
        nl.cross_entropy(np.zeros((1, 3)), np.uint64([index]))


@pytest.mark.parametrize(("alpha", "small"), [(3, 1e-8), (4, 1e-6), (10, 0.01), (30, 0.125)])
def test_entmax_with_alpha_above_two_preserves_smallest_probability(alpha, small):
    p = np.array([1 - small, small, 0])
    x = p ** (alpha - 1) / (alpha - 1) - [0, 0, 1]
    assert_allclose(nl.entmax(x, alpha=alpha), p, rtol=0, atol=1e-13)
    derivative = 1 / (p[0] ** (alpha - 2) + p[1] ** (alpha - 2))
    assert_allclose(nl.entmax.vjp(x, [0.3, 0.7, 5], alpha=alpha), [-0.4 * derivative, 0.4 * derivative, 0], rtol=1e-12)
    assert_allclose(
        nl.entmax.jacobian(x, alpha=alpha)[:2, :2], [[derivative, -derivative], [-derivative, derivative]], rtol=1e-12
    )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_masked_arrays(dtype):
    x = np.ma.array(np.array([-1, nan, 2], dtype), mask=[False, True, False])
    with np.errstate(all="raise"):
        results = nl.relu(x), nl.sparsemax(x), nl.hardtanh(np.zeros(3, dtype), x, np.full(3, 3, dtype))
    for y, expected in zip(results, ([0, 2], [0, 1], [0, 2]), strict=True):
        assert y.dtype == dtype
        assert_array_equal(y.compressed(), expected)
