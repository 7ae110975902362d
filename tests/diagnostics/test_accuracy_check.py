"""`check` on the catalog, and on activations with known defects."""

import numpy as np
import pytest

import nonlin as nl
from nonlin import ops
from tests.support import list_activations


@pytest.mark.parametrize("activation", list_activations("elementwise"), ids=str)
def test_catalog_activation_passes(activation):
    report = nl.check(activation)
    assert {problem.kind for problem in report.problems} == ({"nan"} if activation is nl.logit else set())
    assert report.value_ulp <= 4.5  # relative to float64
    assert report.slope_ulp <= 8.5


DEFECTIVE_ACTIVATIONS = {
    "nan": nl.activation(lambda x: ops.sqrt(x)),
    "inf": nl.activation(lambda x: ops.sqrt(x * x + 1)),
    "accuracy": nl.activation(lambda x: x - ops.sin(x)),
    "slope": nl.activation(lambda x: ops.tanh(x), derivative=lambda x: 1.01 * nl.tanh.derivative(x)),
}


@pytest.mark.parametrize("kind", DEFECTIVE_ACTIVATIONS)
def test_defect_is_reported_with_reproducing_input(kind):
    activation = DEFECTIVE_ACTIVATIONS[kind]
    report = nl.check(activation)
    problem = next(problem for problem in report.problems if problem.kind == kind)
    assert not report.ok
    assert problem.message in str(report)
    x = np.float32(problem.x)
    match kind:
        case "nan":
            assert x < 0
        case "inf":
            assert np.isinf(activation(x))
            assert np.isfinite(np.hypot(x, 1))
        case "accuracy":
            assert abs(activation(x) / (problem.x - np.sin(problem.x)) - 1) > 1e-5
        case "slope":
            assert abs(x) < 5


def test_surrogate_is_problem_and_non_differentiable_parameter_is_note():
    straight_through = nl.activation(lambda x: x + ops.stop_gradient(ops.round(x) - x))
    assert "slope" in {problem.kind for problem in nl.check(straight_through).problems}
    report = nl.check(nl.step)
    assert report.ok
    assert "threshold" in report.notes[0]


def test_non_elementwise_activation_raises():
    with pytest.raises(TypeError, match="element-wise"):
        nl.check(nl.softmax)
