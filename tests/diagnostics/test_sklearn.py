"""`diagnose` on nonlin's and scikit-learn's MLPs."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.metrics import d2_log_loss_score, log_loss, mean_poisson_deviance, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

import nonlin as nl
import nonlin.sklearn
from nonlin.diagnostics import Layer, Report

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
parametrize_library = pytest.mark.parametrize("library", [nonlin.sklearn, neural_network], ids=["nonlin", "sklearn"])


def fit_classifier(library, X, y, activation="relu", depth=2, max_iter=5, **options):
    return library.MLPClassifier((48,) * depth, activation, max_iter=max_iter, random_state=0, **options).fit(X, y)


def list_finding_kinds(model, X, y):
    return list(dict.fromkeys(finding.kind for finding in nl.diagnose(model, X, y).findings))


@parametrize_library
@pytest.mark.parametrize(("activation", "depth"), [("relu", 1), ("relu", 8), ("tanh", 1), ("tanh", 8), ("logistic", 2)])
def test_healthy_network_has_no_findings_except_after_one_epoch(library, activation, depth, digits):
    assert list_finding_kinds(fit_classifier(library, *digits, activation, depth, 50), *digits) == []
    for finding in nl.diagnose(fit_classifier(library, *digits, activation, depth, 1), *digits).findings:
        assert (finding.kind, finding.cause, finding.severity) == ("not_learning", "little_training", "warning")


@pytest.mark.parametrize("activation", ["gelu", "prelu", "relu6", "selu", "softplus", "hardtanh", ["mish", "softsign"]])
def test_healthy_network_has_no_findings_with_other_activations(activation, digits):
    assert list_finding_kinds(fit_classifier(nonlin.sklearn, *digits, activation, max_iter=30), *digits) == []


@parametrize_library
@pytest.mark.parametrize(
    ("options", "scale", "kind"),
    [
        ({"learning_rate_init": 0.5, "max_iter": 15}, 1, "dead"),
        ({"activation": "tanh"}, 255, "saturated"),
        ({"activation": "logistic", "depth": 10}, 1, "vanishing"),
        ({"activation": "identity"}, 1, "linear"),
    ],
)
def test_root_cause_is_first_finding(library, options, scale, kind, digits):
    X, y = digits
    assert list_finding_kinds(fit_classifier(library, X * scale, y, **options), X * scale, y)[0] == kind


@parametrize_library
def test_corrupted_weights_are_detected(library, digits):
    model = fit_classifier(library, *digits, depth=6, max_iter=1)
    model.coefs_ = [10 * weights for weights in model.coefs_]
    assert list_finding_kinds(model, *digits) == ["exploding", "not_learning"]
    model.intercepts_[0] -= 1000
    assert list_finding_kinds(model, *digits)[0] == "dead"
    model.coefs_[2][0, 0] = np.nan
    assert "exploding" in list_finding_kinds(model, *digits)


def test_step_activation_reports_no_gradient(digits):
    assert list_finding_kinds(fit_classifier(nonlin.sklearn, *digits, ["relu", "step"]), *digits)[0] == "no_gradient"


@pytest.mark.parametrize("labels", [["no", "yes"], [3, 5, 9]])
def test_gradient_matches_finite_differences_of_model_loss(labels, digits):
    """For a single row, the gradient with respect to the pre-activations equals that of the biases."""
    X, digit_labels = digits
    y = np.take(labels, digit_labels, mode="wrap")
    model = fit_classifier(neural_network, X, y, "tanh")

    def compute_loss(bias_offset):
        perturbed = pickle.loads(pickle.dumps(model))
        perturbed.intercepts_[0] += bias_offset
        return log_loss(y[:1], perturbed.predict_proba(X[:1]), labels=labels)

    finite_differences = [(compute_loss(step) - compute_loss(-step)) / 2e-5 for step in 1e-5 * np.eye(48)]
    layer = nl.diagnose(model, X[:1], y[:1]).layers[0]
    assert layer.gradient_rms == pytest.approx(np.sqrt(np.mean(np.square(finite_differences))), rel=1e-6)
    assert layer.mean == pytest.approx(np.tanh(X[0] @ model.coefs_[0] + model.intercepts_[0]).mean())


@parametrize_library
def test_supports_pipeline_sparse_input_custom_loss_and_multilabel(library, digits):
    X, y = digits
    pipeline = make_pipeline(StandardScaler(), library.MLPRegressor(max_iter=2, random_state=0)).fit(X * 255, y)
    pickled_coefs = pickle.dumps(pipeline[-1].coefs_)
    scaled = pipeline[0].transform(X * 255)
    (expected,) = nl.diagnose(pipeline, X * 255, y).layers
    assert nl.diagnose(pipeline[-1], scaled, y).layers == [expected]
    assert nl.diagnose(pipeline[-1], sparse.csr_array(scaled), y).layers[0].mean == pytest.approx(expected.mean)
    # The estimators' squared error is halved.
    assert nl.diagnose(pipeline, X * 255, y, loss=nl.mse).layers[0].gradient_rms == pytest.approx(
        2 * expected.gradient_rms
    )
    assert pickle.dumps(pipeline[-1].coefs_) == pickled_coefs
    multilabel = np.column_stack([y > 4, y % 2 == 0])
    assert list_finding_kinds(fit_classifier(library, X, multilabel), X, multilabel) == []


@pytest.fixture(scope="module")
def prices():
    X = np.random.default_rng(1).normal(size=(400, 5))
    return X, 3e5 + 4e4 * (X[:, 0] - X[:, 1])


@parametrize_library
def test_unscaled_target_is_reported_with_r2_as_value(library, prices):
    model = library.MLPRegressor(max_iter=20, random_state=0).fit(*prices)
    finding = nl.diagnose(model, *prices).findings[-1]
    assert (finding.kind, finding.cause, finding.severity) == ("not_learning", "target_scale", "error")
    assert "TransformedTargetRegressor" in finding.advice
    assert finding.value == pytest.approx(r2_score(prices[1], model.predict(prices[0])))


def test_partly_learned_unscaled_target_adds_note(prices):
    X, y = prices
    y = y / 1e3 - 300
    model = nonlin.sklearn.MLPRegressor(max_iter=100, random_state=0).fit(X, y)
    report = nl.diagnose(model, X, y)
    assert 0.05 < model.score(X, y) < 0.5
    assert report.findings == []
    assert "Scale the target" in report.notes[0]


@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize("class_weight", [None, "balanced", {1: 5.0}])
def test_classifier_finding_value_is_d2_log_loss(class_count, class_weight, digits):
    X, labels = digits
    y = np.minimum(labels, class_count - 1)
    model = fit_classifier(nonlin.sklearn, X, y, learning_rate_init=1e-7, class_weight=class_weight)
    expected = d2_log_loss_score(y, model.predict_proba(X), sample_weight=compute_sample_weight(class_weight, y))
    assert nl.diagnose(model, X, y).findings[-1].value == pytest.approx(expected)


def test_poisson_finding_value_is_explained_deviance(digits):
    X, y = digits
    model = nonlin.sklearn.MLPRegressor("poisson", max_iter=1, random_state=0).fit(X, y)
    expected = 1 - mean_poisson_deviance(y, model.predict(X)) / mean_poisson_deviance(y, np.full(len(y), y.mean()))
    assert nl.diagnose(model, X, y).findings[-1].value == pytest.approx(expected)


def test_memorized_training_set_reports_overfitting():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 20))
    y = rng.integers(2, size=200)
    model = fit_classifier(nonlin.sklearn, X[:100], y[:100], max_iter=200)
    assert list_finding_kinds(model, X[:100], y[:100]) == []
    assert [finding.cause for finding in nl.diagnose(model, X[100:], y[100:]).findings] == ["overfitting"]


def test_missing_or_constant_targets_skip_baseline_comparison(digits):
    X, y = digits
    model = fit_classifier(nonlin.sklearn, X, y, max_iter=1)
    for report in (nl.diagnose(model, X), nl.diagnose(model, X[y == 3], y[y == 3])):
        assert not report.findings
        assert "has learned" in report.notes[0]


def test_nested_meta_estimators_are_unwrapped(prices):
    X, y = prices
    network = nonlin.sklearn.MLPRegressor(max_iter=40, random_state=0)
    scaled_X = StandardScaler().fit_transform(X)
    scaled_y = (y - y.mean()) / y.std()
    (expected,) = nl.diagnose(network.fit(scaled_X, scaled_y), scaled_X, scaled_y).layers

    def wrap_with_target_scaler(model):
        return TransformedTargetRegressor(model, transformer=StandardScaler())

    for model in (
        wrap_with_target_scaler(make_pipeline(StandardScaler(), "passthrough", network)),
        make_pipeline(StandardScaler(), wrap_with_target_scaler(GridSearchCV(network, {"alpha": [1e-4]}, cv=2))),
        GridSearchCV(make_pipeline(StandardScaler(), wrap_with_target_scaler(network)), {}, cv=2),
        FrozenEstimator(wrap_with_target_scaler(make_pipeline(StandardScaler(), network)).fit(X, y)),
    ):
        report = nl.diagnose(model.fit(X, y), X, pd.Series(y))
        assert report.findings == []
        assert report.layers[0].gradient_rms == pytest.approx(expected.gradient_rms)
    with pytest.raises(ValueError, match="refit=True"):
        nl.diagnose(GridSearchCV(network, {}, cv=2, refit=False).fit(X, y), X, y)
    for unfitted in (wrap_with_target_scaler(network), GridSearchCV(network, {})):
        with pytest.raises(NotFittedError):
            nl.diagnose(unfitted, X, y)


@pytest.mark.parametrize("container", [np.asarray, sparse.coo_array, pd.DataFrame])
def test_large_sorted_input_is_sampled_at_random(container):
    X = np.sort(np.random.default_rng(0).normal(size=(200_000, 2)), axis=0)
    y = X[:, 0] > 0
    model = nonlin.sklearn.MLPClassifier((200,), max_iter=20, random_state=0).fit(X[::200], y[::200])
    inputs = container(X)
    tracemalloc.start()
    report = nl.diagnose(model, inputs, y)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < len(X) * 200 * 8 / 4  # a quarter of one layer's values on all rows
    assert report.findings == []
    assert "5,000 of the 200,000 rows" in report.notes[0]
    with pytest.raises(ValueError, match="inconsistent"):
        nl.diagnose(model, inputs, y[1:])


def test_invalid_argument_raises(digits):
    X, y = digits
    model = fit_classifier(neural_network, X, y)
    for error, message, arguments in [
        (TypeError, "not str", ("network", X, y)),
        (TypeError, "not Ridge", (Ridge().fit(X, y), X, y)),
        (NotFittedError, "not fitted", (neural_network.MLPClassifier(), X, y)),
        (ValueError, "features", (model, X[:, :9], y)),
        (ValueError, "not one of the model's classes", (model, X, y + 1)),
    ]:
        with pytest.raises(error, match=message):
            nl.diagnose(*arguments)


def test_report_renders_as_text_and_html(digits):
    report = nl.diagnose(fit_classifier(neural_network, *digits, "identity", 1), *digits)
    report.notes.append("<i>")
    assert "linear (error): nothing non-linear stands between hidden 1 and the output layer" in str(report)
    assert "<td>hidden 1</td>" in report._repr_html_()
    assert "<i>" not in report._repr_html_()


def test_text_table_is_plain_and_untruncated_in_any_terminal(monkeypatch):
    for variable, value in {"FORCE_COLOR": "1", "TERM": "dumb", "COLUMNS": "20"}.items():
        monkeypatch.setenv(variable, value)
    name = "[bold]:smile: " + "x" * 200
    text = str(Report([Layer(name + "\x1b[31m", "relu", 8, 0.5, 0.0, 1.0, 0.01)], [], [], 32))
    assert "\x1b" not in text
    assert text.splitlines()[1] == name + r"\x1b[31m  relu            8   50%         0%     1       1.0e-02"


def test_module_diagnosis_and_plot_work_without_sklearn():
    script = (
        "import sys; sys.modules['sklearn'] = sys.modules['pandas'] = None; import torch, nonlin as nl;"
        "nl.plot('relu'); print(nl.diagnose(torch.nn.Linear(2, 2), torch.ones(40, 2)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "No faults found.\n"
