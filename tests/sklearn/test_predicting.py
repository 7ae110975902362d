"""Prediction with a fitted network, and its export to PyTorch."""

import tracemalloc

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn import datasets, model_selection, neural_network, preprocessing
from sklearn.exceptions import NotFittedError

import nonlin as nl
from nonlin.sklearn import MLPClassifier, MLPRegressor


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csc_array])
def test_prediction_memory_is_bounded(container):
    X = np.random.default_rng(0).standard_normal((20_001, 3))
    network = MLPRegressor(hidden_layer_sizes=(500,), activation="tanh", max_iter=1).fit(X[:50], X[:50, 0])
    expected = np.tanh(X @ network.coefs_[0] + network.intercepts_[0]) @ network.coefs_[1] + network.intercepts_[1]
    X = container(X)
    tracemalloc.start()
    predictions = network.predict(X)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(predictions, expected[:, 0], atol=1e-12)
    assert peak_bytes < 20_001 * 500 * 8 / 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ["gelu", ["prelu", nl.elu.bind(alpha=np.linspace(0.5, 2, 6))]])
def test_exported_classifier_outputs_logits(activation, dtype, digits):
    X, y = digits
    X = X.astype(dtype)
    network = MLPClassifier((8, 6), activation, dropout=0.2, max_iter=3, random_state=0).fit(X, y)
    rng_state = torch.get_rng_state()
    module = network.to_torch()
    assert type(module) is torch.nn.Sequential
    assert torch.equal(rng_state, torch.get_rng_state())
    probabilities = module(torch.tensor(X)).softmax(dim=1).detach()
    np.testing.assert_allclose(probabilities, network.predict_proba(X), rtol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_exported_regressor_matches_predict_and_shares_no_weights(loss, digits):
    X, y = digits
    network = MLPRegressor(loss, (8,), "prelu", max_iter=3, random_state=0).fit(X, y)
    module = network.to_torch()
    expected = network.predict(X)
    output = module(torch.tensor(X))[:, 0]
    np.testing.assert_allclose(output.detach(), expected, atol=1e-12)
    output.sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    assert [parameter.grad.any() for parameter in module.parameters()] == [True] * 5  # includes PReLU's slopes
    np.testing.assert_array_equal(network.predict(X), expected)


def test_export_requires_fitted_network():
    with pytest.raises(NotFittedError):
        MLPClassifier().to_torch()


def test_early_stopping_score_matches_sklearn():
    X, y = map(preprocessing.scale, datasets.load_diabetes(return_X_y=True))

    def compute_score(estimator_class, seed):
        X_train, X_test, y_train, y_test = model_selection.train_test_split(X, y, random_state=seed)
        return estimator_class(early_stopping=True, random_state=seed).fit(X_train, y_train).score(X_test, y_test)

    differences = [
        compute_score(MLPRegressor, seed) - compute_score(neural_network.MLPRegressor, seed) for seed in range(20)
    ]
    assert np.mean(differences) > -0.01
