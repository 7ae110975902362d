"""The strings in `derivative_formula` evaluate to the actual derivatives."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import nonlin as nl
from nonlin import ops
from tests.support import list_activations, map_into_domain, sample_normal

NAMESPACE = vars(np) | {
    "max": max,
    "sigmoid": special.expit,
    "softplus": lambda x, beta=1: np.logaddexp(0, x),
    "erf": math.erf,
    "Phi": stats.norm.cdf,
    "phi": stats.norm.pdf,
    "softmax": special.softmax,
    "mish": nl.mish,
}


def evaluate_text(text, **variables):
    """Evaluate "expression, where a = ... and b = ...". A vector v is a column as v_i, and a row as v_j."""
    expression, _, definitions = text.partition(", where ")
    namespace = NAMESPACE | variables
    for definition in filter(None, definitions.split(" and ")):
        name, source = definition.split(" = ")
        namespace[name] = eval(source, namespace)
    vectors = {name: value for name, value in namespace.items() if len(name) == 1 and np.ndim(value) == 1}
    for name, vector in vectors.items():
        namespace[f"{name}_i"] = vector[:, None]
        namespace[f"{name}_j"] = vector
    return eval(expression.replace(")_j", ")"), namespace)


CUSTOM_ACTIVATIONS = [
    nl.activation(lambda x, a=0.7: x * ops.erf(a * ops.softplus(-x)) - 1 / nl.sigmoid(x)),
    nl.activation(lambda x: ops.atan(x**2) / nl.mish(x + 9) + nl.leaky_relu(2 * x, 0.5)),
]


@pytest.mark.parametrize("activation", [*list_activations("elementwise"), *CUSTOM_ACTIVATIONS], ids=str)
def test_derivative_formula_matches_finite_differences(activation):
    for x in map_into_domain(activation, 2 * sample_normal(12)):
        expected = (activation(x + 1e-6) - activation(x - 1e-6)) / 2e-6
        actual = evaluate_text(activation.derivative_formula, x=x, **activation.parameters)
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("activation", list_activations("rowwise"), ids=str)
def test_jacobian_formula_matches_finite_differences(activation):
    x = sample_normal(5) / 4
    expected = np.stack([(activation(x + step) - activation(x - step)) / 2e-6 for step in 1e-6 * np.eye(5)], -1)
    actual = evaluate_text(
        activation.derivative_formula, x=x, y=activation(x), n=5, delta_ij=np.eye(5), **activation.parameters
    )
    assert_allclose(actual, expected, atol=1e-7)


def test_derivative_formula_is_simplified():
    assert nl.sigmoid.derivative_formula == "sigmoid(x) * (1 - sigmoid(x))"
    assert nl.activation(lambda x: x**2 - ops.cos(x)).derivative_formula == "2 * x + sin(x)"
