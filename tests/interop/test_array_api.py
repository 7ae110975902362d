"""Array API libraries, represented by array-api-strict."""

import array_api_strict as xp
import numpy as np
import pytest
from scipy import special

import nonlin as nl
from tests.interop.calls import CALLS, assert_matches_numpy, run_call
from tests.support import list_activations

NON_DEFAULT_DEVICE = xp.Device("device1")


def to_numpy(array):
    return np.from_dlpack(array.to_device(xp.Device("CPU_DEVICE")))


@pytest.mark.parametrize("name", CALLS)
def test_results_match_numpy_and_stay_on_the_input_device(name):
    results = run_call(name, lambda array, *_: xp.asarray(array, device=NON_DEFAULT_DEVICE))
    assert all(array.device == NON_DEFAULT_DEVICE for array in results)
    assert_matches_numpy(name, results, to_numpy)


@pytest.mark.parametrize("activation", list_activations("elementwise"), ids=str)
def test_special_values_match_numpy(activation):
    x = np.array([-np.inf, -1e300, -800, -30, -1, 0, 0.5, 3, 800, 1e300, np.inf, np.nan])
    for method in (activation, activation.derivative):
        np.testing.assert_allclose(to_numpy(method(xp.asarray(x))), method(x), rtol=1e-12, atol=1e-300)


def test_non_finite_and_empty_rows():
    x = xp.asarray([[-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [0, 0]])
    for activation in (nl.softmax, nl.sparsemax, nl.entmax15):
        np.testing.assert_allclose(to_numpy(activation(x)), [[0, 0], [1, 0], [np.nan, np.nan], [0.5, 0.5]])
    assert to_numpy(nl.logsumexp(xp.ones((2, 0)))).tolist() == [-np.inf] * 2


def test_dtype_promotion():
    x = xp.asarray([1, 2], dtype=xp.float32)
    assert nl.elu(x, alpha=xp.asarray(0.5)).dtype == xp.float32
    assert nl.elu(x, alpha=np.array([0.5, 1])).dtype == xp.float64
    assert nl.elu(xp.asarray([1, 2])).dtype == xp.float64
    assert nl.elu(xp.asarray([True])).dtype == xp.float64


def test_result_aliases_the_input_only_with_out():
    x = xp.asarray([-1.0, 2.0])
    nl.linear(x)[0] = 5.0
    assert nl.sigmoid(x, out=x) is x
    np.testing.assert_allclose(to_numpy(x), special.expit([-1, 2]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nl.relu(xp.asarray([1j])), TypeError, "x must hold real"),
        (lambda x: nl.relu(x, bias=["a", "b"]), TypeError, "bias must hold real"),
        (lambda x: nl.relu(x, out=np.ones(2)), TypeError, "out must be"),
        (lambda x: nl.relu(x, out=xp.ones(3)), ValueError, "out has shape"),
        (lambda x: nl.softplus(x, beta=-x), ValueError, "beta > 0"),
        (lambda x: nl.cross_entropy(x, xp.asarray(2)), ValueError, "class index 2"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call(xp.ones(2))
