"""The row-wise functions and the losses, compared with long double at the bounds of docs/accuracy.md."""

from functools import partial

import mpmath
import numpy as np
import pytest

import nonlin as nl
from proof import rowwise
from proof.catalog import CATALOG
from proof.ulps import FloatFormat, compute_ulp_error

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="long double is no wider than float64 here"),
]

ROW_GENERATORS = {
    "short": lambda rng: 3 * rng.normal(size=(300, 10)),
    "pairs": lambda rng: 8 * rng.normal(size=(300, 2)),
    "ordinary": lambda rng: 3 * rng.normal(size=(20, 333)),
    "wide range": lambda rng: 25 * rng.normal(size=(40, 70)),
    "peaked": lambda rng: rng.normal(size=(50, 50)) + np.diag(np.linspace(5, 75, 50)),
    "ties": lambda rng: rng.integers(-2, 2, size=(40, 37)) * 0.7,
    "nearly flat": lambda rng: 1e-4 * rng.normal(size=(6, 1000)),
    "offset": lambda rng: 3 * rng.normal(size=(40, 65)) + rng.choice([-1e6, -1e3, 1e3, 1e6], size=(40, 1)),
    "long": lambda rng: 2 * rng.normal(size=(2, 150_001)),
    # In a constant row, all rounding errors of the sum have the same sign.
    "long and constant": lambda rng: np.where(np.arange(100_003) == 77, 0, [[-0.1], [-12.3]]),
}
SHORT_DISTRIBUTIONS = [distribution for distribution in ROW_GENERATORS if not distribution.startswith("long")]


@pytest.fixture(params=TOLERANCES)
def dtype_name(request):
    return request.param


@pytest.fixture(params=[-1, 0], ids=["last axis", "first axis"])
def call_along_axis(request):
    """Return a function that calls an activation with the rows on the given axis of contiguous arrays.

    Its arguments and results have their rows on the last axis.
    """
    axis = request.param

    def call_with_moved_axis(function, *arrays, **options):
        moved_arrays = [np.ascontiguousarray(np.moveaxis(array, -1, axis)) for array in arrays]
        results = function(*moved_arrays, axis=axis, **options)
        if isinstance(results, tuple):
            return [np.moveaxis(result, axis, -1) for result in results]
        return np.moveaxis(results, axis, -1)

    return call_with_moved_axis


def make_rows(distribution, dtype_name):
    """Return rows from the named distribution, and a cotangent for them."""
    rng = np.random.default_rng(0)
    x = ROW_GENERATORS[distribution](rng).astype(dtype_name)
    return x, rng.normal(size=x.shape).astype(dtype_name)


def assert_within_ulps(actual, exact, max_ulps):
    with np.errstate(all="ignore"):
        errors = compute_ulp_error(actual.astype(np.longdouble), exact, FloatFormat.from_dtype(actual.dtype), np.False_)
        assert float((errors / max_ulps).max()) <= 1


def assert_rows_close(actual, exact):
    tolerance = (
        TOLERANCES[actual.dtype.name] * abs(exact).max(-1, keepdims=True)
        + FloatFormat.from_dtype(actual.dtype).negligible
    )
    assert float((abs(actual - exact) / tolerance).max()) <= 1


def compute_log_softmax_bound(x):
    max_margin = -np.sort(rowwise.subtract_row_max(x))[:, -2:-1]
    return 8 + np.where(rowwise.subtract_row_max(x) == 0, max_margin, 0)


def test_references_match_mpmath_and_closed_forms():
    x = np.array([[0.5, -1.25, 40.0]])
    grad = np.array([[0.25, -2.0, 1.5]])

    def compute_weighted_sum(function, *x):
        total = sum(map(mpmath.exp, x))
        return sum(weight * function(mpmath.exp(logit) / total) for weight, logit in zip(grad[0], x, strict=True))

    with mpmath.workprec(200):
        for vjp, function in ((rowwise.softmax_vjp, mpmath.mpf), (rowwise.log_softmax_vjp, mpmath.log)):
            objective = partial(compute_weighted_sum, function)
            exact = [float(mpmath.diff(objective, x[0], orders)) for orders in np.eye(3, dtype=int).tolist()]
            np.testing.assert_allclose(vjp(x, grad)[0], exact, rtol=1e-15)
    np.testing.assert_allclose(rowwise.log_softmax(x)[0, 2], -np.exp(-39.5) - np.exp(-41.25), rtol=1e-15)
    np.testing.assert_allclose(rowwise.entmax(np.array([1.0, 0.5, -1.0]), 2), [0.75, 0.25, 0], atol=1e-18)
    np.testing.assert_allclose(rowwise.entmax(np.array([1.6, 1.2, -1.0]), 1.5), [0.64, 0.36, 0], atol=1e-15)


@pytest.mark.parametrize("distribution", ROW_GENERATORS)
def test_softmax_is_within_bound(distribution, dtype_name, call_along_axis):
    x, _ = make_rows(distribution, dtype_name)
    tolerance = 8 - rowwise.subtract_row_max(x) + np.log(x.shape[-1])
    assert_within_ulps(call_along_axis(nl.softmax, x), rowwise.softmax(x), tolerance)
    assert_within_ulps(call_along_axis(nl.softmin, -x), rowwise.softmax(x), tolerance)


@pytest.mark.parametrize("distribution", ROW_GENERATORS)
def test_softmax_gradient_is_within_bound(distribution, dtype_name, call_along_axis):
    x, grad = make_rows(distribution, dtype_name)
    assert_rows_close(call_along_axis(nl.softmax.vjp, x, grad), rowwise.softmax_vjp(x, grad))


@pytest.mark.parametrize("distribution", ROW_GENERATORS)
def test_log_softmax_and_gradient_are_within_bounds(distribution, dtype_name, call_along_axis):
    x, grad = make_rows(distribution, dtype_name)
    assert_within_ulps(call_along_axis(nl.log_softmax, x), rowwise.log_softmax(x), compute_log_softmax_bound(x))
    assert_rows_close(call_along_axis(nl.log_softmax.vjp, x, grad), rowwise.log_softmax_vjp(x, grad))


@pytest.mark.parametrize("distribution", ROW_GENERATORS)
def test_logsumexp_and_gradient_are_within_bounds(distribution, dtype_name, call_along_axis):
    x, grad = make_rows(distribution, dtype_name)
    assert_rows_close(call_along_axis(nl.logsumexp, x, keepdims=True), rowwise.logsumexp(x)[:, None])
    assert_rows_close(
        call_along_axis(nl.logsumexp.vjp, x, grad[:, :1], keepdims=True), rowwise.softmax(x) * grad[:, :1]
    )


@pytest.mark.parametrize("temperature", [0.375, 7.0])
@pytest.mark.parametrize("distribution", ["short", "ordinary", "offset"])
def test_results_with_temperature_are_within_bounds(distribution, temperature, dtype_name, call_along_axis):
    x, grad = make_rows(distribution, dtype_name)
    scaled = rowwise.subtract_row_max(x) / temperature
    assert_rows_close(call_along_axis(nl.softmax, x, temperature=temperature), rowwise.softmax(scaled))
    assert_rows_close(call_along_axis(nl.log_softmax, x, temperature=temperature), rowwise.log_softmax(scaled))
    exact = rowwise.softmax_vjp(scaled, grad) / temperature
    assert_rows_close(call_along_axis(nl.softmax.vjp, x, grad, temperature=temperature), exact)


@pytest.mark.parametrize(
    ("name", "alpha"), [("sparsemax", 2), ("entmax15", 1.5), ("entmax", 1.25), ("entmax", 1.0625), ("entmax", 1.75)]
)
@pytest.mark.parametrize("distribution", SHORT_DISTRIBUTIONS)
def test_sparse_functions_and_gradients_are_within_bounds(distribution, name, alpha, dtype_name, call_along_axis):
    x, grad = (array[: 1 + 600 // array.shape[1]] for array in make_rows(distribution, dtype_name))
    activation = nl.entmax.bind(alpha=alpha) if name == "entmax" else nl.get(name)
    assert_rows_close(call_along_axis(activation, x), rowwise.entmax(x, alpha))
    assert_rows_close(call_along_axis(activation.vjp, x, grad), rowwise.entmax_vjp(x, grad, alpha))


@pytest.mark.parametrize("target", ["argmax", "random"])
@pytest.mark.parametrize("distribution", ROW_GENERATORS)
def test_cross_entropy_and_gradient_are_within_bounds(distribution, target, dtype_name, call_along_axis):
    x, grad = make_rows(distribution, dtype_name)
    classes = (x if target == "argmax" else grad).argmax(-1)
    is_target = np.arange(x.shape[-1]) == classes[:, None]
    loss, gradient = call_along_axis(nl.cross_entropy.value_and_grad, x, classes, reduction="none")
    assert_within_ulps(loss, -rowwise.log_softmax(x)[is_target], compute_log_softmax_bound(x)[is_target])
    assert_rows_close(gradient, rowwise.log_softmax_vjp(x, -is_target.astype(float)))


@pytest.mark.parametrize("distribution", ["short", "ordinary", "peaked", "offset", "long"])
def test_cross_entropy_with_probability_targets_is_within_bounds(distribution, dtype_name, call_along_axis):
    x, grad = make_rows(distribution, dtype_name)
    target = rowwise.softmax(grad).astype(dtype_name)
    loss, gradient = call_along_axis(nl.cross_entropy.value_and_grad, x, target, reduction="none")
    assert_within_ulps(loss, -(target * rowwise.log_softmax(x)).sum(-1), 8)
    assert_rows_close(gradient, rowwise.log_softmax_vjp(x, -target))


def test_mean_over_many_rows_does_not_accumulate_error(dtype_name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100_000, 3)).astype(dtype_name)
    classes = rng.integers(3, size=100_000)
    losses = -rowwise.log_softmax(x)[np.arange(len(x)), classes]
    assert_within_ulps(np.atleast_1d(nl.cross_entropy(x, classes)), losses.mean(keepdims=True), 8)
    squares = (x.astype(np.longdouble) - x[::-1]) ** 2
    assert_rows_close(np.atleast_1d(nl.mse(x, x[::-1])), np.atleast_1d(squares.mean()))


@pytest.mark.parametrize("target", [0, 0.25, 1])
def test_binary_cross_entropy_is_accurate_in_both_tails(target, dtype_name):
    x = np.linspace(-75, 75, 300, dtype=dtype_name)
    loss, gradient = nl.binary_cross_entropy.value_and_grad(x, np.full_like(x, target), reduction="none")
    loss_if_false, sigmoid, _ = CATALOG["softplus"].evaluate_exact(x)
    loss_if_true, sigmoid_complement, _ = CATALOG["softplus"].evaluate_exact(-x)
    assert_rows_close(loss[:, None], (target * loss_if_true + (1 - target) * loss_if_false)[:, None])
    assert_rows_close(gradient[:, None], ((1 - target) * sigmoid - target * sigmoid_complement)[:, None])
