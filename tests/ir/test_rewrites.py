"""A formula in textbook form is computed accurately, in any order of terms and with any argument."""

import time
from functools import partial

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special

import nonlin as nl
from nonlin import ops

# Each takes a namespace of functions, which is `ops` or `mpmath`.
TEXTBOOK_FORMULAS = {
    "softplus": lambda lib, x: lib.log(1 + lib.exp(x)),
    "softplus, terms swapped": lambda lib, x: lib.log(lib.exp(2 * x - 1) + 1) / 2,
    "log-add-exp": lambda lib, x: lib.log(lib.exp(x) + lib.exp(-x / 2)),
    "sigmoid": lambda lib, x: 1 / (1 + lib.exp(-x)),
    "sigmoid, with exp(x)": lambda lib, x: lib.exp(x) / (lib.exp(x) + 1),
    "silu": lambda lib, x: x / (lib.exp(-x) + 1),
    "tanh": lambda lib, x: (lib.exp(x) - lib.exp(-x)) / (lib.exp(x) + lib.exp(-x)),
    "tanh, doubled": lambda lib, x: (lib.exp(2 * x) - 1) / (lib.exp(2 * x) + 1),
    "tanh, as a quotient": lambda lib, x: lib.sinh(x) / lib.cosh(x),
    "elu's negative branch": lambda lib, x: -0.5 + 0.5 * lib.exp(-abs(x)),
    "log1p": lambda lib, x: lib.log(x * x + 1),
    "gelu": lambda lib, x: 0.5 * x * (1 + lib.erf(x / 2)),
    "tanh's tail": lambda lib, x: x * (lib.tanh(x) + 1),
    "mish": lambda lib, x: x * lib.tanh(lib.log(1 + lib.exp(x))),
    "log sigmoid": lambda lib, x: lib.log(1 / (1 + lib.exp(-x))),
    "log cosh": lambda lib, x: lib.log(lib.cosh(x)),
    "telu": lambda lib, x: x * lib.tanh(lib.exp(x)),
    "logistic density": lambda lib, x: lib.exp(2 - x) / (1 + lib.exp(2 - x)) ** 2,
    "sigmoid, as a power": lambda lib, x: (1 + lib.exp(-x)) ** -1,
    "sigmoid, among divisors": lambda lib, x: lib.exp(x) / (x * (1 + lib.exp(x))),
    "tanh, negated twice": lambda lib, x: (1 - lib.exp(-2 * x)) / (1 + lib.exp(-2 * x)),
    "tanh, from a sigmoid": lambda lib, x: 2 / (1 + lib.exp(-x)) - 1,
    "tanh's derivative": lambda lib, x: 3 - 3 * lib.tanh(x / 4) * lib.tanh(x / 4),
    "gelu, expanded": lambda lib, x: 0.5 * x + 0.5 * x * lib.erf(x / 2),
    "log of a complement": lambda lib, x: lib.log(1 - 1 / (1 + lib.exp(x / 8))),
    "log of tanh's tail": lambda lib, x: lib.log((1 + lib.tanh(x / 8)) / 2),
    "log1p, among terms": lambda lib, x: lib.log(1 + x * x + x**4),
    "two-class softmax": lambda lib, x: x * lib.exp(x) / (lib.exp(x) + lib.exp(x / 2)),
    "versine": lambda lib, x: 1 - lib.cos(x / 1024),
}
POINTS = [-1000, -100, -30, -9, -1e-3, -1e-9, 1e-9, 1e-3, 0.25, 9, 30, 89, 100, 1000]


@pytest.mark.parametrize("name", TEXTBOOK_FORMULAS)
def test_float32_values_and_derivatives_match_mpmath(name):
    formula = TEXTBOOK_FORMULAS[name]
    activation = nl.activation(lambda x: formula(ops, x))
    x = np.float32(POINTS)
    with mpmath.workprec(500):
        for order, actual in enumerate([activation(x), activation.derivative(x)]):
            expected = [float(mpmath.diff(partial(formula, mpmath), mpmath.mpf(float(point)), order)) for point in x]
            assert_allclose(actual, expected, rtol=1e-5, atol=1e-35)
    assert np.isfinite(activation.derivative(x, order=2)).all()


@given(st.permutations(range(3)), st.sampled_from([-3, -0.5, 1, 2]))
def test_sum_pattern_matches_in_any_term_order(order, scale):
    @nl.activation
    def activation(x):
        terms = [scale * ops.exp(x), -scale, x]
        return sum(terms[index] for index in order)

    assert activation(np.float32(1e-9)) == pytest.approx((scale + 1) * 1e-9, rel=1e-6, abs=0)


def test_sum_pattern_matches_distant_terms():
    @nl.activation
    def activation(x):
        return sum((x * index for index in range(2, 200)), ops.exp(x)) - 1

    assert activation(1e-20) == pytest.approx(sum(range(200)) * 1e-20, rel=1e-13, abs=0)


def build_chain(step, step_count):
    def apply_steps(x):
        y = x
        for index in range(step_count):
            y = step(x, y, index + 1.5)
        return y

    return apply_steps


CHAINS = {  # each step, and its number of operations
    "sum": (lambda x, y, c: y + ops.exp(x * c), 3),
    "product": (lambda x, y, c: y * ops.exp(x * c), 3),
    "quotient": (lambda x, y, c: y / (1 + ops.exp(x * c)), 4),
    "matches": (lambda x, y, c: ops.exp(x * c) + y - 1, 4),
    "softplus": (lambda x, y, c: ops.log(1 + ops.exp(y)), 3),
    "log-add-exp": (lambda x, y, c: ops.log(ops.exp(y) + ops.exp(x * c)), 5),
    "doubling": (lambda x, y, c: y + y, 1),
    "squaring": (lambda x, y, c: 3 * y * y, 2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_operation_limit_applies_before_rewriting(name):
    step, operation_count = CHAINS[name]
    start_time = time.process_time()
    assert nl.activation(build_chain(step, 1000 // operation_count)).kind == "elementwise"
    with pytest.raises(ValueError, match="limit is 1000 operations"):
        nl.activation(build_chain(step, 1000 // operation_count + 1))
    with pytest.raises(ValueError, match="limit is 1000 operations"):
        nl.activation(lambda x: x, derivative=build_chain(step, 2000))
    assert time.process_time() - start_time < 3


def test_oversized_row_formula_is_rejected_quickly():
    start_time = time.process_time()
    with pytest.raises(ValueError, match="limit is 1000 operations"):
        nl.activation(build_chain(lambda x, y, c: y - ops.mean(y), 900))
    assert time.process_time() - start_time < 2


def test_call_counts_callee_operations_before_rewriting():
    inner = nl.activation(build_chain(CHAINS["softplus"][0], 50))
    assert nl.activation(lambda x: 2 * inner(x))(0.0) == pytest.approx(2 * np.log(51), rel=1e-14)


def test_softmax_and_logsumexp_patterns_do_not_overflow():
    x = np.float32([1000, 999, -1000])
    assert_allclose(nl.activation(lambda x: ops.exp(x) / ops.sum(ops.exp(x)))(x), special.softmax(x), rtol=1e-6)
    assert_allclose(nl.activation(lambda x: ops.log(ops.sum(ops.exp(x))))(x), special.logsumexp(x), rtol=1e-6)


def test_rewrite_preserves_formula_text_and_derivatives_at_kinks():
    activation = nl.activation(lambda x: ops.log(1 + ops.exp(abs(x))) + ops.exp(ops.maximum(x, 0)) - 1)
    assert activation.formula == "log(1 + exp(abs(x))) + exp(maximum(x, 0)) - 1"
    assert activation.derivative(0.0) == 0.5
