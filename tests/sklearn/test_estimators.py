"""The estimators' scikit-learn interface."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import nonlin as nl
import nonlin.sklearn
from benchmarks.networks import compute_mean_score
from nonlin import ops
from nonlin.sklearn import MLPClassifier, MLPRegressor
from nonlin.sklearn.divergence import DivergenceError
from nonlin.sklearn.solvers import MiniBatchTrainer

ELEMENTWISE_NAMES = [name for name, activation in nl.catalog().items() if activation.kind == "elementwise"]


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@parametrize_with_checks([MLPClassifier(), MLPRegressor(), MLPClassifier((20, 20), ["gelu", nl.prelu])])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_parameters_and_attributes_include_those_of_sklearn(digits, name):
    estimator_class = getattr(nonlin.sklearn, name)
    reference_class = getattr(neural_network, name)
    for method in ("__init__", "fit", "partial_fit"):
        actual = list_parameters(getattr(estimator_class, method))
        expected = list_parameters(getattr(reference_class, method))
        assert actual[: len(expected)] == expected
    for settings in ({}, {"early_stopping": True}, {"solver": "lbfgs"}):
        actual = vars(estimator_class(max_iter=2, **settings).fit(*digits))
        expected = vars(reference_class(max_iter=2, **settings).fit(*digits))
        for attribute in expected:
            if attribute.endswith("_"):
                assert (actual[attribute] is None) == (expected[attribute] is None), attribute


@pytest.mark.parametrize("data", ["digits", "breast_cancer", "diabetes", pytest.param("mnist", marks=pytest.mark.slow)])
def test_scores_match_sklearn(data):
    assert compute_mean_score(nonlin.sklearn, data, seeds=3) >= compute_mean_score(neural_network, data, seeds=3) - 0.01


# logit is excluded because its domain is [0, 1].
@pytest.mark.parametrize("activation", [name for name in ELEMENTWISE_NAMES if name != "logit"])
def test_every_activation_learns(digits, activation):
    network = MLPClassifier((64,), activation, alpha=0, learning_rate_init=0.02, max_iter=30, random_state=0)
    assert network.fit(*digits).score(*digits) > 0.7


def test_grid_search_over_activations_in_pipeline():
    @nl.activation
    def bent_identity(x):
        return (ops.sqrt(x * x + 1) - 1) / 2 + x

    X, y = load_breast_cancer(return_X_y=True)
    pipeline = make_pipeline(
        StandardScaler(), MLPClassifier((16,), learning_rate_init=0.01, max_iter=20, random_state=0)
    )
    grid = {"mlpclassifier__activation": ["relu", nl.elu.bind(alpha=0.5), bent_identity, ["prelu"]]}
    search = GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(X, y)
    assert search.cv_results_["mean_test_score"].min() > 0.95


def test_concurrent_fits_are_deterministic(digits):
    network = MLPClassifier(max_iter=10, random_state=0)
    with ThreadPoolExecutor(3) as pool:
        curves = list(pool.map(lambda _: clone(network).fit(*digits).loss_curve_, range(3)))
    assert curves == [network.fit(*digits).loss_curve_] * 3


def test_prelu_learns_slope_without_mutating_argument():
    x = np.linspace(-2, 2, 50)[:, None]
    initial_prelu = nl.prelu.bind(weight=np.array([0.25]))
    network = MLPRegressor(
        hidden_layer_sizes=1, activation=initial_prelu, solver="lbfgs", alpha=0, tol=1e-9, random_state=0
    )
    network.fit(x, np.abs(x[:, 0]))
    assert network.activations_[0].parameters["weight"] == pytest.approx([-1], abs=1e-3)
    assert initial_prelu.parameters["weight"] == 0.25


def test_class_weight_multiplies_sample_weight(digits):
    X, labels = digits
    y = labels == 0
    sample_weight = np.linspace(1, 2, len(y))
    half_total = sample_weight.sum() / 2
    balanced_factors = np.where(y, half_total / sample_weight[y].sum(), half_total / sample_weight[~y].sum())
    for class_weight, factors in [({True: 5}, np.where(y, 5, 1)), ("balanced", balanced_factors)]:
        actual = MLPClassifier(max_iter=3, random_state=0, class_weight=class_weight).fit(X, y, sample_weight)
        expected = MLPClassifier(max_iter=3, random_state=0).fit(X, y, sample_weight * factors)
        np.testing.assert_allclose(actual.coefs_[0], expected.coefs_[0], atol=1e-12)


def test_zero_weight_rows_are_ignored(digits):
    X, y = digits
    network = MLPRegressor(max_iter=2, batch_size=10, shuffle=False, random_state=0)
    weighted = clone(network).fit(X, y, np.arange(len(y)) >= 100)
    np.testing.assert_allclose(weighted.predict(X), network.fit(X[100:], y[100:]).predict(X))


def test_sparse_multilabel_targets_match_dense(digits):
    X, y = digits
    labels = np.c_[y < 4, y % 2]
    network = MLPClassifier(max_iter=3, random_state=0)
    assert clone(network).fit(X, sparse.csr_array(labels)).loss_ == network.fit(X, labels).loss_


def test_log_probabilities_stay_finite(digits):
    for y in digits[1], digits[1] < 5:
        assert np.isfinite(MLPClassifier(max_iter=2).fit(digits[0], y).predict_log_proba(digits[0] * 1e6)).all()


@pytest.mark.parametrize("estimator", [MLPClassifier, MLPRegressor])
def test_early_stopping_restores_best_epoch(digits, estimator):
    network = estimator(early_stopping=True, n_iter_no_change=4, learning_rate_init=0.03, random_state=0).fit(*digits)
    best_epoch = int(np.argmax(network.validation_scores_)) + 1
    assert best_epoch < network.n_iter_ == len(network.validation_scores_) < 200
    assert network.best_validation_score_ == max(network.validation_scores_)
    assert network.t_ == network.n_iter_ * 405
    np.testing.assert_equal(network.coefs_, clone(network).set_params(max_iter=best_epoch).fit(*digits).coefs_)


def test_early_stopping_supports_singleton_class(digits):
    X, labels = digits
    y = np.r_[10, labels[1:]]
    assert len(MLPClassifier(early_stopping=True, max_iter=2).fit(X, y).validation_scores_) == 2


def test_manually_assigned_weights_are_used():
    X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
    y = [0, 1, 1, 0]
    network = MLPRegressor(hidden_layer_sizes=2, max_iter=1, alpha=0).fit(X, y)
    network.coefs_ = [np.array([[1, 1], [1, 1]]), np.array([[1], [-2]])]
    network.intercepts_ = [np.array([0, -1]), np.array([0])]
    assert network.predict(X / 2).tolist() == [0, 0.5, 0.5, 1]
    assert network.partial_fit(X, y).loss_ == 0


def test_warm_start_resumes_without_mutating_previous_arrays(digits):
    network = MLPClassifier(max_iter=5, warm_start=True, random_state=0).fit(*digits)
    previous_coef = network.coefs_[0]
    snapshot = previous_coef.copy()
    network.fit(*digits)
    assert (network.n_iter_, len(network.loss_curve_), network.t_) == (5, 10, 4500)
    assert np.all(np.diff(network.loss_curve_) < 0)
    np.testing.assert_array_equal(previous_coef, snapshot)
    with pytest.raises(ValueError, match="but the fitted shapes are"):
        network.set_params(hidden_layer_sizes=(7,)).fit(*digits)


def test_partial_fit_validates_classes(digits):
    X, y = digits
    network = MLPClassifier()
    with pytest.raises(ValueError, match="classes must be passed"):
        network.partial_fit(X, y)
    assert network.partial_fit(X[:2], y[:2], classes=range(10)).predict_proba(X).shape == (450, 10)
    with pytest.raises(ValueError, match="but the fitted classes_ are"):
        network.partial_fit(X, y + 1)
    with pytest.raises(ValueError, match="but the fitted classes_ are"):
        network.partial_fit(X, y, classes=range(11))
    assert not hasattr(MLPClassifier(solver="lbfgs"), "partial_fit")


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_verbose_fit_shows_progress_and_warns_at_max_iter(digits, solver, capsys):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        network = MLPClassifier(solver=solver, max_iter=3, verbose=True).fit(*digits)
    output = capsys.readouterr().out
    assert f"loss {network.loss_:.5g}" in output
    assert "3 of 3" in output


def test_interrupted_fit_keeps_completed_epochs(digits, monkeypatch):
    run_epoch = MiniBatchTrainer.run_epoch

    def interrupt_third_epoch(trainer):
        if len(trainer.losses) == 2:
            raise KeyboardInterrupt
        return run_epoch(trainer)

    monkeypatch.setattr(MiniBatchTrainer, "run_epoch", interrupt_third_epoch)
    network = MLPClassifier(random_state=0)
    with pytest.raises(KeyboardInterrupt):
        network.fit(*digits)
    np.testing.assert_equal(network.coefs_, MLPClassifier(random_state=0, max_iter=2).fit(*digits).coefs_)


@pytest.mark.parametrize(
    ("settings", "x_scale", "y_scale", "cause"),
    [
        ({"solver": "sgd", "learning_rate_init": 10}, 1, 1, "the learning rate is too high"),
        ({"solver": "sgd", "learning_rate_init": 2, "hidden_layer_sizes": ()}, 1, 1, "the learning rate is too high"),
        ({"solver": "sgd"}, 1e4, 1, "X is not scaled"),
        ({"solver": "sgd"}, 1, 1e8, "y is not scaled"),
        ({"activation": "exponential", "hidden_layer_sizes": (20,) * 4}, 3, 1, "exponential amplifies"),
        ({"activation": nl.activation(lambda x: ops.log(x)), "solver": "lbfgs"}, 1, 1, "lambda or its derivative"),
    ],
)
def test_divergence_error_names_likely_cause(settings, x_scale, y_scale, cause):
    X, y = load_diabetes(return_X_y=True)
    network = MLPRegressor(random_state=0, **settings)
    with pytest.raises(DivergenceError, match=f"Training diverged.* Likely cause: {cause}"):
        network.fit(X / X.std() * x_scale, y / y.std() * y_scale)
    with pytest.raises(NotFittedError):
        network.predict(X)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_failed_fit_restores_previous_state(digits, method):
    X, y = digits
    network = MLPRegressor(solver="sgd", max_iter=2, random_state=0)
    failed = clone(network).fit(X, y)
    reference = clone(network).fit(X, y)
    with pytest.raises(ValueError, match="diverged"):
        getattr(failed, method)(X * 1e200, y)
    np.testing.assert_equal(failed.partial_fit(X, y).coefs_, reference.partial_fit(X, y).coefs_)
    assert failed.loss_curve_ == reference.loss_curve_


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": "gleu"}, "nearest name"),
        ({"activation": "softmax"}, "element-wise"),
        ({"activation": ["relu", "tanh"]}, "2 functions for 1 hidden"),
        ({"activation": nl.prelu.bind(weight=[0.1, 0.2])}, "each of 100 units"),
        ({"hidden_layer_sizes": (8, 0)}, "hidden_layer_sizes"),
        ({"dropout": 1}, "dropout"),
        ({"dropout": 0.5, "solver": "lbfgs"}, "dropout=0.5 requires"),
        ({"solver": "newton"}, "solver"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"alpha": np.nan}, "alpha"),
        ({"class_weight": {0: -1}}, "class_weight"),
        ({"class_weight": "even"}, "class_weight"),
        ({"class_weight": dict.fromkeys(range(10), 0)}, "weight is zero"),
    ],
    ids=str,
)
def test_invalid_parameter_raises(digits, settings, message):
    with pytest.raises(ValueError, match=message):
        MLPClassifier(**settings).fit(*digits)
