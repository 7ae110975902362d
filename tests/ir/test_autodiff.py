"""Symbolic derivatives agree with the complex-step method, which has no cancellation, and with closed forms."""

from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_allclose, assert_array_equal

from nonlin.ir.autodiff import differentiate, multiply_chain_factors, pullback, pushforward
from nonlin.ir.formula import Formula
from nonlin.ir.graph import make_variable
from nonlin.ir.primitives import clamp_min, clip, maximum, row_sum, smooth_abs, sqrt, where
from tests.ir.expressions import X, evaluate, rowwise_expressions, smooth_expressions

POINTS = np.array([-1.3, -0.2, 0.4, 0.9])
VECTOR = np.array([0.7, -1.1, 0.3, 2.0])
GRAD = make_variable("g")
PARAMETER = make_variable("a", "parameter")
COMPLEX_STEP = 1e-30j


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-9 * (1 + np.abs(expected).max()))


def differentiate_by_complex_step(y, direction=1):
    return evaluate(y, POINTS + COMPLEX_STEP * direction).imag / COMPLEX_STEP.imag


@settings(max_examples=200)
@given(smooth_expressions)
def test_first_and_second_derivatives_match_complex_step(y):
    for _ in range(2):
        derivative = differentiate(y, X)
        assert_close(evaluate(derivative, POINTS), differentiate_by_complex_step(y))
        y = derivative


@settings(max_examples=200)
@given(rowwise_expressions)
def test_pushforward_and_pullback_through_row_sums_match_jacobian(y):
    jacobian = np.stack([differentiate_by_complex_step(y, direction) for direction in np.eye(4)], 1)
    assert_close(evaluate(pushforward([y], {X: GRAD})[0], POINTS, g=VECTOR), jacobian @ VECTOR)
    assert_close(evaluate(pullback([y], [GRAD], [X], [True])[0], POINTS, g=VECTOR), VECTOR @ jacobian)


def test_gradient_of_per_row_variable_is_summed_along_row():
    scale = make_variable("a", per_row=True)
    (gradient,) = pullback([scale * X + row_sum(scale * scale * X)], [GRAD], [scale], [True])
    assert_close(evaluate(gradient, POINTS, g=VECTOR, a=3.0), VECTOR @ POINTS + 6 * POINTS.sum() * VECTOR.sum())


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        (abs(X), [-1, 0, 1]),
        (smooth_abs(X), [-1, 1, 1]),
        (maximum(X, 0), [0, 0.5, 1]),
        (clamp_min(X, 0), [0, 1, 1]),
        (clip(X, -1, 0), [1, 1, 0]),
        (where(X > 0, sqrt(X), 0), [0, 0, 0.5]),
    ],
)
def test_derivatives_at_kinks(y, expected):
    assert_array_equal(evaluate(differentiate(y, X), np.array([-1.0, 0, 1])), expected)


@pytest.mark.parametrize("grad_value", [inf, nan])
def test_structural_zero_absorbs_non_finite_gradient(grad_value):
    product = multiply_chain_factors(clamp_min(X, 0) * X + clamp_min(X - 1, 0), GRAD)
    assert_array_equal(evaluate(product, np.array([-1.0, 2]), g=grad_value), [0, grad_value])
    assert np.isnan(evaluate(multiply_chain_factors(X * X, GRAD), np.zeros(1), g=grad_value))


def test_structural_zero_guard_preserves_higher_derivatives():
    (gradient,) = pullback([PARAMETER * X], [GRAD], [X], [True])
    assert evaluate(gradient, POINTS, a=0.0, g=inf)[0] == 0
    assert evaluate(differentiate(gradient, PARAMETER), POINTS, a=0.0, g=5.0)[0] == 5


def test_declared_derivative_is_used_at_every_order():
    step = Formula.trace(lambda x: where(x > 0, 1, 0))
    step.declare()(lambda x: x**3)
    first_derivative = differentiate(X * step(X), X)
    assert_array_equal(evaluate(first_derivative, np.array([-2.0, 2])), [16, 17])
    assert_array_equal(evaluate(differentiate(first_derivative, X), np.array([-2.0, 2])), [-40, 40])
