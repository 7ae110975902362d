"""NumPy masked arrays: a masked element acts as `where=False`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from scipy import special

import nonlin as nl
from nonlin import ops
from tests.interop.calls import CALLS, assert_matches_numpy, get_operand, run_call

X = get_operand("x")
GRAD = get_operand("grad")
MASKS = arrays(bool, X.shape)


def mask_with_nan(array, mask):
    """Return a masked array with NaN under the mask, so that any use of a masked element shows."""
    return np.ma.masked_array(np.where(mask, np.nan, array), mask)


@pytest.mark.parametrize("name", CALLS)
def test_empty_masks_match_numpy(name):
    results = run_call(name, lambda array, *_: np.ma.masked_array(array))
    assert_matches_numpy(name, results, lambda result: np.ma.filled(result, np.nan))


@given(MASKS, MASKS)
def test_masks_are_combined_and_excluded_from_parameter_gradients(mask, grad_mask):
    combined_mask = mask | grad_mask
    weight = np.full(6, 0.5)
    x_grad, weight_grad = nl.prelu.vjp(
        mask_with_nan(X, mask), mask_with_nan(GRAD, grad_mask), weight=weight, wrt=("x", "weight")
    )
    assert (x_grad.mask == combined_mask).all()
    np.testing.assert_allclose(x_grad.data, ~combined_mask * GRAD * np.where(X > 0, 1, 0.5))
    np.testing.assert_allclose(weight_grad, (~combined_mask * GRAD * np.minimum(X, 0)).sum(0), atol=1e-14)


@given(MASKS)
def test_rowwise_functions_use_only_unmasked_elements(mask):
    x = mask_with_nan(X, mask)
    probabilities = nl.softmax(x)
    normalizer = nl.logsumexp(x)
    jacobian = nl.softmax.jacobian(x)
    assert (probabilities.mask == mask).all()
    assert (normalizer.mask == mask.all(1)).all()
    assert (jacobian.mask == mask[:, None] | mask[..., None]).all()
    for i in np.flatnonzero(~mask.all(1)):
        expected = special.softmax(x[i].compressed())
        np.testing.assert_allclose(probabilities[i].compressed(), expected)
        np.testing.assert_allclose(normalizer[i], special.logsumexp(x[i].compressed()))
        matrix = np.diag(expected) - np.outer(expected, expected)
        np.testing.assert_allclose(jacobian[i].compressed(), matrix.ravel(), atol=1e-14)


@given(MASKS)
def test_mean_loss_counts_only_unmasked_elements(mask):
    count = max((~mask).sum(), 1)
    weight = np.arange(1.0, 7)
    loss, gradient = nl.mse.value_and_grad(X, mask_with_nan(GRAD, mask))
    assert loss == pytest.approx(((X - GRAD)[~mask] ** 2).sum() / count)
    np.testing.assert_allclose(gradient.data, ~mask * 2 * (X - GRAD) / count)
    weighted = (~mask * weight * (X - GRAD) ** 2).sum() / max((~mask * weight).sum(), 1)
    assert nl.mse(mask_with_nan(X, mask), GRAD, weight=weight) == pytest.approx(weighted)
    expected = (weight * np.logaddexp(0, X))[~mask].sum() / count
    assert nl.binary_cross_entropy(mask_with_nan(X, mask), 0 * X, weight=weight) == pytest.approx(expected)


def test_cross_entropy_drops_masked_classes_and_ignores_masked_targets():
    logits = mask_with_nan(np.zeros((2, 3)), [[False, False, True], [False] * 3])
    target = np.ma.masked_array([0, 200], [False, True], np.uint8)
    loss, gradient = nl.cross_entropy.value_and_grad(logits, target)
    assert loss == pytest.approx(np.log(2))
    assert gradient.tolist() == [[-0.5, 0.5, None], [None] * 3]
    assert nl.cross_entropy(logits, target, reduction="none").tolist() == [pytest.approx(np.log(2)), None]


def test_only_unmasked_parameter_elements_are_validated():
    parameter = np.ma.masked_array([-9, np.nan], [False, True])
    assert nl.hardtanh(np.zeros(2), min_val=parameter, max_val=-5).tolist() == [-5, None]
    with pytest.raises(ValueError, match="beta > 0"):
        nl.softplus(np.zeros(2), beta=parameter)


def test_masked_element_outside_the_domain_is_excluded_from_parameter_gradient():
    scaled_log = nl.activation(lambda x, a=1.0: a * ops.log(x))
    assert scaled_log.vjp(np.ma.masked_less([-1.0, 2.0], 0), np.ones(2), wrt="a") == pytest.approx(np.log(2))


def test_result_copies_the_mask_and_preserves_dtype_and_fill_value():
    x = np.ma.masked_array([-1, 2, 3], [False, True, False], np.float32, fill_value=-9)
    y = nl.relu(x)
    assert y.dtype == np.float32
    assert y.filled().tolist() == [0, -9, 3]
    y[0] = np.ma.masked
    assert x.count() == 2
    assert nl.mse(x, x).dtype == np.float32
    assert np.ma.is_masked(nl.relu(np.ma.masked))


def test_out_receives_the_mask():
    x = np.ma.masked_equal([-1.0, 2, 3], 2)
    out = np.ma.zeros(3)
    assert nl.relu(x, out=out) is out
    assert nl.relu(x, out=x) is x
    assert out.tolist() == x.tolist() == [0, None, 3]
    with pytest.raises(TypeError, match="out must be a masked array"):
        nl.relu(x, out=np.zeros(3))
