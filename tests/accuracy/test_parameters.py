"""Non-default parameters, and gradients with respect to them, compared with mpmath."""

import mpmath
import numpy as np
import pytest
from mpmath import mpf

import nonlin as nl
from proof.arithmetic import MPMATH_PRECISION
from proof.catalog import CATALOG

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}
ABSOLUTE_TOLERANCES = {"float32": 1e-35, "float64": 1e-300}

# These values are exact in float32, so both dtypes compute the same function.
PARAMETER_SETS = {
    "step": [{"threshold": 0.75}, {"threshold": -2.0}],
    "linear": [{"slope": -3.5}, {"slope": 0.0}],
    "hardtanh": [{"min_val": -0.25, "max_val": 2.5}, {"min_val": 1.5, "max_val": 1.5}],
    "leaky_relu": [
        {"negative_slope": 0.375},
        {"negative_slope": -2.0},
        {"negative_slope": 3.0},
        {"negative_slope": 0.0},
    ],
    "prelu": [{"weight": 0.25}, {"weight": -0.5}, {"weight": 1.5}, {"weight": 0.0}],
    "elu": [{"alpha": 1.0}, {"alpha": 0.375}, {"alpha": -2.0}, {"alpha": 0.0}],
    "celu": [{"alpha": 1.0}, {"alpha": 0.375}, {"alpha": 24.0}, {"alpha": -1.5}],
    "threshold": [{"threshold": 0.5, "value": -7.0}, {"threshold": -1.5, "value": 2.0}],
    "swish": [{"beta": 1.0}, {"beta": 0.375}, {"beta": 40.0}, {"beta": -1.5}, {"beta": 0.0}],
    "softplus": [{"beta": 1.0}, {"beta": 0.375}, {"beta": 40.0}, {"beta": 2.0**-12}],
    "squareplus": [{"b": 4.0}, {"b": 0.375}, {"b": 2.0**-30}, {"b": 3e4}],
    "star_relu": [{"scale": 1.5, "shift": -0.25}, {"scale": 0.0, "shift": 2.0}],
    "xielu": [{"alpha_p": 1.5, "alpha_n": 0.75, "beta": 0.25}, {"alpha_p": 0.0, "alpha_n": 0.5, "beta": 0.5}],
    "dyt": [{"alpha": 1.5, "scale": -2.0, "shift": 0.25}, {"alpha": 0.0, "scale": 1.0, "shift": 0.0}],
    "laplace": [{"mu": -0.5, "sigma": 2.0}, {"mu": 0.75, "sigma": 8.0}],
    "snake": [{"alpha": 1.0}, {"alpha": 0.375}, {"alpha": -2.0}, {"alpha": 0.0}],
    "hardshrink": [{"lambd": 1.25}, {"lambd": 0.0}],
    "softshrink": [{"lambd": 1.25}, {"lambd": 0.0}],
}
for_each_parameter_set = pytest.mark.parametrize(
    ("name", "parameters"),
    [(name, parameters) for name, cases in PARAMETER_SETS.items() for parameters in cases],
    ids=str,
)
for_each_dtype = pytest.mark.parametrize("dtype_name", TOLERANCES)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def make_rows(dtype_name):
    """Return rows of one scale and one sign each, because the tolerance is relative to a row's largest result."""
    scales = np.array([1e-6, 1e-3, 0.1, 1, 4, 30])[:, None]
    return (np.concatenate([-scales, scales]) * np.random.default_rng(0).uniform(0.1, 1, (12, 6))).astype(dtype_name)


def assert_rows_close(actual, exact, dtype_name):
    tolerance = TOLERANCES[dtype_name] * abs(exact).max(-1, keepdims=True) + ABSOLUTE_TOLERANCES[dtype_name]
    assert actual.dtype == dtype_name
    assert (abs(actual - exact) <= tolerance).all(), (abs(actual - exact) / tolerance).max(-1)


@for_each_dtype
@for_each_parameter_set
def test_values_and_derivatives_match_mpmath(name, parameters, dtype_name):
    activation = nl.get(name)
    x = make_rows(dtype_name)
    results = [
        activation(x, **parameters),
        activation.derivative(x, **parameters),
        activation.derivative(x, order=2, **parameters),
    ]
    for actual, exact in zip(results, CATALOG[name].evaluate_exact(x.ravel(), **parameters), strict=True):
        assert_rows_close(actual, exact.reshape(x.shape), dtype_name)


@for_each_dtype
@for_each_parameter_set
def test_parameter_gradients_match_mpmath(name, parameters, dtype_name):
    x = make_rows(dtype_name)
    arrays = {key: np.full_like(x, value) for key, value in parameters.items()}
    gradients = nl.get(name).vjp(x, np.ones_like(x), wrt=("x", *parameters), **arrays)[1:]
    for key, actual in zip(parameters, gradients, strict=True):
        if parameters.get("min_val") == parameters.get("max_val", np.nan):
            continue  # perturbing either bound alone violates min_val <= max_val

        def compute_exact_gradient(point, key=key):
            def compute_value(parameter):
                return mpf(CATALOG[name].formula(mpf(float(point)), **parameters | {key: parameter})[0])

            return float(mpmath.diff(compute_value, mpf(parameters[key])))

        # In a tail, the derivative can be 2**-1000 times the value that is differenced.
        with mpmath.workprec(MPMATH_PRECISION + (1000 if name in ("swish", "softplus", "dyt", "laplace") else 0)):
            assert_rows_close(actual, np.vectorize(compute_exact_gradient)(x), dtype_name)


@for_each_dtype
@pytest.mark.parametrize(
    ("name", "parameters", "values", "derivatives"),
    [
        ("linear", {"slope": 0.0}, [0, 0], [0, 0]),
        ("leaky_relu", {"negative_slope": 0.0}, [0, np.inf], [0, 1]),
        ("prelu", {"weight": -0.5}, [np.inf, np.inf], [-0.5, 1]),
        ("elu", {"alpha": 0.375}, [-0.375, np.inf], [0, 1]),
        ("celu", {"alpha": 24.0}, [-24, np.inf], [0, 1]),
        ("celu", {"alpha": -1.5}, [-np.inf, np.inf], [np.inf, 1]),
        ("swish", {"beta": 40.0}, [0, np.inf], [0, 1]),
        ("swish", {"beta": 2.0**-20}, [0, np.inf], [0, 1]),
        ("swish", {"beta": -1.5}, [-np.inf, 0], [1, 0]),
        ("swish", {"beta": 0.0}, [-np.inf, np.inf], [0.5, 0.5]),
        ("softplus", {"beta": 2.0**-12}, [0, np.inf], [0, 1]),
        ("squareplus", {"b": 3e4}, [0, np.inf], [0, 1]),
    ],
    ids=str,
)
def test_infinities_give_limits(name, parameters, values, derivatives, dtype_name):
    activation = nl.get(name)
    x = np.array([-np.inf, np.inf, np.nan], dtype_name)
    np.testing.assert_array_equal(activation(x, **parameters), [*values, np.nan])
    np.testing.assert_array_equal(activation.derivative(x, **parameters), [*derivatives, np.nan])


@pytest.mark.parametrize(
    ("name", "parameter"), [("linear", "slope"), ("prelu", "weight"), ("elu", "alpha"), ("squareplus", "b")]
)
def test_infinite_parameter_raises_if_it_would_give_nan(name, parameter):
    for value in (np.inf, np.array([1, np.inf])):
        with pytest.raises(ValueError, match=f"{parameter} is finite, but {parameter} is inf"):
            nl.get(name)(np.zeros(2), **{parameter: value})


@for_each_dtype
@pytest.mark.parametrize("name", sorted(set(CATALOG) - {"exponential", "logit"}))
def test_third_and_fourth_derivatives_vanish_at_infinity(name, dtype_name):
    for order in (3, 4):
        np.testing.assert_array_equal(nl.get(name).derivative(np.array([-np.inf, np.inf], dtype_name), order=order), 0)
