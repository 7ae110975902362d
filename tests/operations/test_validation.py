"""Invalid arguments raise an error that names them, and leave `out` unchanged."""

import numpy as np
import pytest

import nonlin as nl
from nonlin.optional_imports import require_module

X = np.ones((2, 3))
INVALID_CALLS = [
    (lambda out: nl.relu(X + 1j, out=out), TypeError, "x must hold real numbers.*complex"),
    (lambda out: nl.relu(["a"], out=out), TypeError, "x must hold real numbers.*strings"),
    (lambda out: nl.relu(None, out=out), TypeError, "x must hold real numbers.*objects"),
    (lambda out: nl.relu([[1], [1, 2]], out=out), ValueError, "x is not usable"),
    (lambda out: nl.relu(X, bias=np.ones(2), out=out), ValueError, r"bias has shape \(2,\).*x \(2, 3\)"),
    (lambda out: nl.relu.vjp(X, X.T, out=out), ValueError, "grad has shape"),
    (lambda out: nl.relu(X[0], out=out), ValueError, "out has shape"),
    (lambda out: nl.relu(X.astype("f4"), out=out), TypeError, "out has type float64"),
    (lambda out: nl.relu(X, out=np.broadcast_to(out, X.shape)), ValueError, "read-only"),
    (lambda out: nl.relu(X, out=[0.0]), TypeError, "out must be a NumPy array"),
    (lambda out: nl.relu(X, out=1.0), TypeError, "out must be a NumPy array"),
    (lambda out: nl.relu(X, out), TypeError, "too many arguments"),
    (lambda out: nl.elu(X, alhpa=1, out=out), TypeError, "did you mean alpha"),
    (lambda out: nl.elu(X, alpha="1", out=out), TypeError, "alpha must hold real numbers"),
    (lambda out: nl.elu(X, alpha=np.nan, out=out), ValueError, "alpha must not be NaN"),
    (lambda out: nl.celu(X, alpha=[1, 0, 1], out=out), ValueError, "alpha != 0"),
    (lambda out: nl.softplus.bind(beta=0), ValueError, "beta > 0, but beta is 0"),
    (lambda out: nl.squareplus(X, b=-1, out=out), ValueError, "b > 0"),
    (lambda out: nl.softshrink(X, -1, out=out), ValueError, "lambd >= 0"),
    (lambda out: nl.hardtanh(X, min_val=2, out=out), ValueError, "min_val <= max_val"),
    (lambda out: nl.tanh.derivative(X, order=0, out=out), ValueError, "order"),
    (lambda out: nl.tanh.vjp(X, X, wrt="bias", out=out), ValueError, "wrt must name"),
    (lambda out: nl.prelu.bind(-1).vjp(X, X, from_output=True, out=out), ValueError, "only when weight >= 0"),
    (lambda out: nl.prelu.vjp(X, X, from_output=True, wrt="weight"), ValueError, "requires prelu's input"),
    (lambda out: nl.tanh.jacobian(1.0), ValueError, "call derivative"),
    (lambda out: nl.tanh.jacobian(np.ones(10**7)), MemoryError, r"GiB.*tanh\.vjp"),
    (lambda out: nl.softmax.jacobian(np.ones(10**7)), ValueError, r"GiB.*softmax\.vjp"),
    (lambda out: nl.softmax(3.0), ValueError, "ndim >= 1, got a scalar"),
    (lambda out: nl.softmax(np.array(3.0)), ValueError, "ndim >= 1, got a scalar"),
    (lambda out: nl.softmax.derivative(X), TypeError, "jacobian.*vjp"),
    (lambda out: nl.softmax(X, axis=2, out=out), ValueError, "axis 2 is out of range"),
    (lambda out: nl.softmax(X, axis=(1, -1), out=out), ValueError, "twice"),
    (lambda out: nl.softmax(X, axis=1.0, out=out), TypeError, "axis must be"),
    (lambda out: nl.softmax(X, where=X, out=out), TypeError, "where must be boolean"),
    (lambda out: nl.softmax(X, temperature=0, out=out), ValueError, "temperature > 0"),
    (lambda out: nl.entmax(X, alpha=0.5, out=out), ValueError, "alpha >= 1"),
    (lambda out: nl.entmax(X, alpha=[1, 2, 3], out=out), ValueError, "same along axis"),
    (lambda out: nl.logsumexp.vjp(X, X, out=out), ValueError, "grad has shape"),
    (
        lambda out: nl.logsumexp.vjp(X, X[:, 0], from_output=True, out=out),
        ValueError,
        "does not determine its derivative",
    ),
    (lambda out: nl.cross_entropy(X, [0.0, 1.0]), ValueError, "class indices are integers"),
    (lambda out: nl.cross_entropy(X, [0, 1], weight=[1, 2]), ValueError, "each of 3 classes"),
    (lambda out: nl.cross_entropy(X, [0, 1], label_smoothing=2), ValueError, "label_smoothing <= 1"),
    (lambda out: nl.cross_entropy(X, [0, 1], reduction="avg"), ValueError, "reduction"),
    (lambda out: nl.mse(X[:, :1], X[:, 0]), ValueError, "target has shape"),
    (lambda out: nl.mse(X), TypeError, "required argument 'target'"),
    (lambda out: nl.gated(nl.softmax), TypeError, "element-wise"),
    (lambda out: require_module("no_such_package"), ImportError, "pip install no_such_package"),
]


@pytest.mark.parametrize(
    ("call", "error_type", "message"), INVALID_CALLS, ids=[message for *_, message in INVALID_CALLS]
)
def test_invalid_argument_raises_without_writing_out(call, error_type, message):
    out = np.full((2, 3), 7.0)
    for _ in range(2):
        with pytest.raises(error_type, match=message):
            call(out)
    assert (out == 7).all()


def test_error_reports_shapes_of_the_current_call():
    for length in (3, 4):  # both calls have the same signature
        with pytest.raises(ValueError, match=rf"target has shape \({length},\).*shape \({length}, 1\)"):
            nl.mse(np.ones((length, 1)), np.ones(length))


def test_signature_distinguishes_arguments_that_compare_equal():
    x = np.ones((2, 3))
    divide = nl.activation(lambda x, divisor=1: x / divisor)
    assert [divide(x, divisor).max() for divisor in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]
    nl.softmax(x, (1,))
    for axis in ((1.0,), (True,)):
        with pytest.raises(TypeError, match="axis must be an int"):
            nl.softmax(x, axis)
