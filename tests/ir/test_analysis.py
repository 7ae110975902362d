"""The results of the static analyses agree with a NumPy evaluation of the expression."""

from math import inf

import numpy as np
import pytest
from hypothesis import given, settings

import nonlin as nl
from nonlin.ir.analysis import compute_bounds, compute_zero_condition, is_nan_propagated
from nonlin.ir.graph import as_expr, make_variable
from nonlin.ir.primitives import assume_range, clamp_max, clamp_min, clip, exp, fma, maximum, propagate_nan, sin, where
from tests.ir.expressions import POINTS, X, evaluate, piecewise_expressions

PARAMETER = make_variable("a", "parameter")


@pytest.mark.parametrize(
    ("expr", "expected"),
    [
        (X, (-inf, inf)),
        (-abs(X), (-inf, 0)),
        (X * X + 1, (1, inf)),
        (clip(X, -1, 2) * clip(X, -3, 1), (-6, 3)),
        (fma(clip(X, 0, 1), -2, 5), (3, 5)),
        (3 - clamp_max(X, 1), (2, inf)),
        (where(X > 0, 4, clip(X, -1, 0)), (-1, 4)),
        (assume_range(sin(X), -1, 1) * 0, (0, 0)),
        (clamp_min(X, 0) * clamp_max(X, 0), (-inf, 0)),  # 0 times inf must not make a bound NaN
    ],
)
def test_bounds_of_known_expressions(expr, expected):
    assert compute_bounds(expr) == expected


@settings(max_examples=300)
@given(piecewise_expressions)
def test_values_lie_within_bounds(expr):
    values = evaluate(expr, POINTS)
    low, high = compute_bounds(expr)
    assert not ((values < low) | (values > high)).any()


@settings(max_examples=300)
@given(piecewise_expressions)
def test_value_is_zero_where_zero_condition_is_true(expr):
    x = np.linspace(-4, 4, 33)
    is_structural_zero = evaluate(compute_zero_condition(expr), x) != 0
    assert not evaluate(expr, x)[is_structural_zero].any()


@pytest.mark.parametrize(
    ("expr", "zero_points"),
    [
        (X * X, []),  # 0 at a single point only
        (exp(X), []),  # 0 only by underflow
        (X * nl.hardsigmoid(X), [-1000, -3]),
        (nl.relu(X) + nl.relu(X + 1), [-1000, -3, -1]),
        (nl.tanh(nl.relu(X)) ** 2 / 3, [-1000, -3, -1, 0]),
        (maximum(0, 1 - abs(X)), [-1000, -3, -1, 1, 3]),
    ],
)
def test_zero_conditions_of_known_expressions(expr, zero_points):
    x = np.array([-1000, -3, -1, 0, 1, 3, np.nan])
    assert x[evaluate(compute_zero_condition(expr), x) != 0].tolist() == zero_points


def test_zero_parameter_is_structural_zero_but_zero_data_is_not():
    assert compute_zero_condition(PARAMETER * exp(X)) is (PARAMETER == 0)
    assert compute_zero_condition(make_variable("a") * exp(X)) is as_expr(False)


def test_zero_condition_of_deep_expression_does_not_recurse():
    expr = clamp_min(X, 0)
    for _ in range(5000):
        expr = sin(expr)
    assert compute_zero_condition(expr) is (X <= 0)


@settings(max_examples=300)
@given(piecewise_expressions)
def test_value_is_nan_when_analysis_reports_propagation(expr):
    assert not is_nan_propagated(expr, X) or np.isnan(evaluate(expr, np.array([np.nan]))).all()


def test_nan_propagation_through_where_and_clamp():
    assert is_nan_propagated(where(X > 0, 1, X), X)
    assert is_nan_propagated(clamp_min(X, 0) + 1, X)
    assert not is_nan_propagated(where(X > 0, X, 0), X)
    assert not is_nan_propagated(clamp_min(0, X), X)
    assert np.isnan(evaluate(propagate_nan(where(X > 0, X, 0), X), np.array([np.nan])))
