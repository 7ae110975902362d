"""Fitted networks are pickled as plain data, and resume training after loading."""

import io
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
from sklearn.base import clone

import nonlin as nl
from nonlin import ops
from nonlin.sklearn import AutoTunedClassifier, AutoTunedRegressor, MLPClassifier, MLPRegressor

SETTINGS = {"hidden_layer_sizes": (6, 5), "activation": ["prelu", "gelu"], "dropout": 0.2, "random_state": 0}


def list_pickled_names(estimator):
    """Return the qualified names that a pickle of `estimator` imports, except NumPy's."""
    names = set()

    class RecordingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    RecordingUnpickler(io.BytesIO(pickle.dumps(estimator))).load()
    return {name for name in names if not name.startswith("numpy")}


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"solver": "sgd", "learning_rate": "invscaling"},
        {"solver": "sgd", "learning_rate": "adaptive", "n_iter_no_change": 1, "tol": 1},
    ],
    ids=str,
)
def test_partial_fit_with_pickle_round_trips_equals_fit(digits, schedule):
    expected = MLPClassifier(max_iter=6, **SETTINGS, **schedule)
    incremental = clone(expected)
    for _ in range(6):
        incremental = pickle.loads(pickle.dumps(incremental.partial_fit(*digits, classes=range(10))))
    expected.fit(*digits)
    assert incremental.loss_curve_ == expected.loss_curve_
    assert incremental.activations_ == expected.activations_
    np.testing.assert_array_equal(incremental.predict_proba(digits[0]), expected.predict_proba(digits[0]))


@pytest.mark.parametrize("estimator", [MLPClassifier, MLPRegressor])
@pytest.mark.parametrize("settings", [{}, {"early_stopping": True}, {"solver": "lbfgs", "dropout": 0}], ids=str)
def test_pickle_references_only_public_names(digits, estimator, settings):
    network = estimator(max_iter=2, **SETTINGS | settings).fit(*digits)
    assert list_pickled_names(network) == {f"nonlin.sklearn.{estimator.__name__}", "nonlin.restore_activation"}


@pytest.mark.parametrize("estimator", [AutoTunedClassifier, AutoTunedRegressor])
def test_auto_tuned_pickle_references_no_internal_module(estimator):
    assert list_pickled_names(estimator()) == {f"nonlin.sklearn.{estimator.__name__}"}


def test_custom_activation_resumes_training_from_read_only_memmap(digits, tmp_path):
    custom_activation = nl.activation(lambda x, size=0.5: x + size * ops.sin(x))
    network = MLPRegressor(activation=custom_activation.bind(size=0.3), max_iter=2, random_state=0).fit(*digits)
    joblib.dump(network, tmp_path / "network")
    loaded = joblib.load(tmp_path / "network", mmap_mode="r")
    np.testing.assert_allclose(loaded.predict(digits[0]), network.predict(digits[0]))
    np.testing.assert_equal(loaded.partial_fit(*digits).coefs_, network.partial_fit(*digits).coefs_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickle_from_first_release_resumes_training(digits):
    """The file was trained for two epochs with `SETTINGS` on `digits`. Never regenerate it."""
    stored = pickle.loads((Path(__file__).parents[1] / "stored" / "network-0.1.0.pickle").read_bytes())
    expected = MLPClassifier(max_iter=3, **SETTINGS).fit(*digits)
    np.testing.assert_allclose(stored.partial_fit(*digits).predict_proba(digits[0]), expected.predict_proba(digits[0]))
