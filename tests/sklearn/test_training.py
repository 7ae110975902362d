"""From equal initial weights, training matches scikit-learn and PyTorch at every step."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge

import nonlin as nl
import nonlin.sklearn
from nonlin import ops
from nonlin.sklearn import MLPClassifier, MLPRegressor
from nonlin.sklearn.backpropagation import Batch, TrainableNetwork
from nonlin.sklearn.data import TrainingData
from nonlin.sklearn.network import initialize_network

F = torch.nn.functional
# For each task: the class name, its settings, and a function that derives the targets from digit labels.
TASKS = {
    "multiclass": ("MLPClassifier", {}, lambda y: y),
    "binary": ("MLPClassifier", {}, lambda y: np.where(y < 4, "low", "high")),
    "multilabel": ("MLPClassifier", {}, lambda y: np.c_[y < 4, y % 2, y % 3 == 0]),
    "regression": ("MLPRegressor", {}, lambda y: y / 9),
    "multi_output": ("MLPRegressor", {}, lambda y: np.c_[y / 9, y % 2]),
    "poisson": ("MLPRegressor", {"loss": "poisson"}, lambda y: np.c_[y % 4, y % 2]),
}


def fit_with_reference(task, X, y, sample_weight=None, **settings):
    """Return nonlin's estimator and scikit-learn's, trained from the same initial weights."""
    class_name, task_settings, encode_targets = TASKS[task]
    defaults = {"hidden_layer_sizes": (21, 13), "alpha": 0.3, "max_iter": 6, "shuffle": False, "random_state": 0}
    settings = defaults | task_settings | settings
    targets = encode_targets(y)
    actual = getattr(nonlin.sklearn, class_name)(**settings)
    expected = getattr(neural_network, class_name)(**settings)
    for network in (actual, expected):
        network.set_params(max_iter=1).fit(X, targets)
        network.coefs_ = [coef.copy() for coef in actual.coefs_]
        network.intercepts_ = [intercept.copy() for intercept in actual.intercepts_]
        network.loss_curve_ = []
        network.best_loss_ = np.inf
        network.t_ = 0
    for network in (actual, expected):
        network.set_params(max_iter=settings["max_iter"], warm_start=True).fit(X, targets, sample_weight)
    return actual, expected


def assert_estimators_close(actual, expected, X, tolerance=1e-9):
    for name in ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "n_features_in_"):
        assert getattr(actual, name) == getattr(expected, name), name
    for array, expected_array in zip(
        actual.coefs_ + actual.intercepts_, expected.coefs_ + expected.intercepts_, strict=True
    ):
        np.testing.assert_allclose(array, expected_array, atol=tolerance, strict=True)
    np.testing.assert_allclose(
        [*actual.loss_curve_, actual.loss_], [*expected.loss_curve_, expected.loss_], rtol=tolerance
    )
    method = "predict_proba" if hasattr(actual, "classes_") else "predict"
    np.testing.assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=tolerance, strict=True)


# For multi-output regression, scikit-learn passes lbfgs the mean loss but the gradient of the sum, so that case is
# compared with Ridge below.
@pytest.mark.parametrize(
    ("task", "solver"), [case for case in product(TASKS, ["adam", "sgd", "lbfgs"]) if case != ("multi_output", "lbfgs")]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_every_task_and_solver_matches_sklearn(digits, task, solver, weighted):
    X, y = digits
    weights = np.random.default_rng(0).uniform(0.1, 3, len(y)) if weighted else None
    actual, expected = fit_with_reference(task, X, y, weights, solver=solver)
    assert_estimators_close(actual, expected, X)
    if hasattr(actual, "classes_"):
        np.testing.assert_array_equal(actual.predict(X), expected.predict(X), strict=True)
        np.testing.assert_allclose(actual.predict_log_proba(X), expected.predict_log_proba(X), atol=1e-8)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "tanh", "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3, "batch_size": 7, "max_iter": 2},
        {"activation": "logistic", "tol": 0.05, "n_iter_no_change": 3, "max_iter": 50},
        {"activation": "identity", "solver": "sgd", "nesterovs_momentum": False, "momentum": 0.5},
        {"solver": "sgd", "learning_rate": "invscaling", "learning_rate_init": 0.1, "power_t": 0.2},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.05, "n_iter_no_change": 1, "max_iter": 50},
        {"hidden_layer_sizes": ()},
    ],
    ids=str,
)
def test_hyperparameters_match_sklearn(digits, settings):
    assert_estimators_close(*fit_with_reference("multiclass", *digits, **settings), digits[0])


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_matrix, np.asfortranarray])
def test_mostly_zero_input_matches_sklearn(digits, container):
    X = container(np.where(digits[0] > 0.8, digits[0], 0))
    assert_estimators_close(*fit_with_reference("multiclass", X, digits[1]), X)


def test_float32_matches_sklearn(digits):
    X = digits[0].astype(np.float32)
    assert_estimators_close(*fit_with_reference("multiclass", X, digits[1], activation="tanh"), X, tolerance=1e-4)


@nl.activation
def serf(x, z=1.0):
    return x * ops.erf(z * ops.softplus(x))


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(
    ("activation", "torch_activation"),
    [
        (nl.gelu, F.gelu),
        (nl.elu.bind(alpha=0.5), lambda z: F.elu(z, 0.5)),
        (serf.bind(z=np.arange(1, 10)), lambda z: z * torch.erf(torch.arange(1, 10) * F.softplus(z))),
    ],
    ids=["gelu", "bound", "custom"],
)
def test_gradients_match_autograd(digits, activation, torch_activation, dropout):
    X, y = digits
    rng = np.random.default_rng(0)
    model = TrainableNetwork(initialize_network([64, 9, 5, 10], [activation, nl.prelu], np.float64, rng), "softmax")
    batch = Batch(model, TrainingData(X, y[:, None].astype(float), None), len(y), dropout)
    batch.load(np.arange(len(y)), rng)
    loss = batch.run()

    parameters = torch.tensor(model.parameters, requires_grad=True)
    w1, w2, w3, b1, b2, b3, slopes = parameters.split([64 * 9, 9 * 5, 5 * 10, 9, 5, 10, 5])
    masks = [1, 1]
    if dropout:
        masks = [torch.tensor((layer.dropout_noise >= dropout) / (1 - dropout)) for layer in batch.layers[:2]]
    hidden = torch_activation(torch.tensor(X) @ w1.view(64, 9) + b1) * masks[0]
    hidden = F.prelu(hidden @ w2.view(9, 5) + b2, slopes) * masks[1]
    expected_loss = F.cross_entropy(hidden @ w3.view(5, 10) + b3, torch.tensor(y))
    expected_loss.backward()
    assert loss == pytest.approx(expected_loss.item(), rel=1e-12)
    np.testing.assert_allclose(model.gradient, parameters.grad, atol=1e-12)
    if dropout:
        assert (masks[0] == 0).double().mean().item() == pytest.approx(dropout, abs=0.03)


def test_no_hidden_layer_is_softmax_regression(digits):
    actual = MLPClassifier((), solver="lbfgs", alpha=2, tol=1e-9, max_iter=999, random_state=0).fit(*digits)
    expected = LogisticRegression(alpha=2, tol=1e-9, max_iter=999).fit(*digits)
    np.testing.assert_allclose(actual.predict_proba(digits[0]), expected.predict_proba(digits[0]), atol=1e-3)


def test_no_hidden_layer_is_ridge_regression(digits):
    X, labels = digits
    Y = np.eye(10)[labels]
    actual = MLPRegressor(hidden_layer_sizes=(), solver="lbfgs", alpha=20, tol=1e-9, max_iter=999, random_state=0)
    np.testing.assert_allclose(actual.fit(X, Y).predict(X), Ridge(alpha=20).fit(X, Y).predict(X), atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_do_not_depend_on_threads(digits, set_threads, dtype):
    X, y = digits
    X = X.astype(dtype)
    network = MLPClassifier((130, 50), ["prelu", "gelu"], dropout=0.1, max_iter=3, random_state=0)
    results = []
    for thread_count in (1, 2, 7):
        set_threads(thread_count)
        fitted = clone(network).fit(X, y)
        results.append([*fitted.coefs_, fitted.loss_curve_, fitted.predict_proba(X)])
    np.testing.assert_equal(results[1], results[0])
    np.testing.assert_equal(results[2], results[0])


def test_output_layer_wide_enough_for_split_reduction():
    X = np.eye(2)
    Y = np.random.default_rng(0).normal(size=(2, 2**18 + 1))
    network = MLPRegressor(hidden_layer_sizes=(), solver="sgd", momentum=0, alpha=0, learning_rate_init=1, max_iter=1)
    error = network.fit(X, Y).predict(X) - Y
    expected = network.coefs_[0] - error / 2
    np.testing.assert_allclose(network.partial_fit(X, Y).coefs_[0], expected, atol=1e-12)


def test_dead_units_leave_no_subnormal_state():
    X = np.c_[np.linspace(-1, 1, 8), np.zeros(8)].astype(np.float32)
    y = np.arange(8) // 4
    network = MLPClassifier((8,), max_iter=3000, n_iter_no_change=np.inf, learning_rate_init=0.01, random_state=0)
    network.fit(X, y)
    for values in (*network.coefs_, network._training["descent"]["optimiser"]["moments"]):
        assert np.abs(values[values != 0]).min() >= np.finfo(np.float32).tiny


@pytest.mark.parametrize("activation", ["relu", "tanh", "selu", "leaky_relu(negative_slope=0.5)"])
def test_initialization_preserves_activation_variance(activation):
    X = np.random.default_rng(0).normal(size=(100, 400))
    network = MLPRegressor(
        hidden_layer_sizes=[400] * 8, activation=activation, learning_rate_init=1e-12, max_iter=1, random_state=0
    ).fit(X, X[:, 0])
    for coef, intercept, function in zip(network.coefs_, network.intercepts_, network.activations_, strict=False):
        z = X @ coef + intercept
        assert 0.7 < np.sqrt(np.mean(z**2)) < 1.4
        X = function(z)
