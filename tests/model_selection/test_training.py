"""`nl.train` returns a scikit-learn pipeline that predicts from raw rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import TimeSeriesSplit, cross_val_score

import nonlin as nl
from nonlin.model_selection import ColumnSelector

pytestmark = pytest.mark.filterwarnings("error")
SMALL_NETWORK = {"hidden_layer_sizes": (16,), "learning_rate_init": 0.02, "verbose": False}
POINTS = np.random.default_rng(0).standard_normal((200, 2))


@pytest.fixture(scope="module")
def sales():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(365, size=400), "D")
    X = pd.DataFrame({"id": range(400), "area": rng.uniform(20, 200, 400), "day": days.strftime("%Y-%m-%d")})
    X["city"] = rng.choice(["Oslo", "Lima"], 400)
    y = 1e9 + 3000 * X["area"] + 2e5 * (X["city"] == "Oslo") + 1e5 * (days.day_of_week > 4)
    return X, y, nl.train(X[:300], y[:300], "gelu", **SMALL_NETWORK)


def test_pipeline_predicts_raw_rows_in_target_units(sales):
    X, y, model = sales
    assert model.score(X[300:], y[300:]) > 0.98
    assert not [finding for finding in nl.diagnose(model, X, y).findings if finding.severity == "error"]


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X[X.columns[::-1]].assign(price=0),
        lambda X: X.drop(columns="id"),
        lambda X: X.to_dict("records"),
        lambda X: X.to_numpy(),
        lambda X: X.assign(day=pd.to_datetime(X["day"]), city=X["city"].astype("category")),
        lambda X: pytest.importorskip("polars").from_pandas(X),
    ],
)
def test_predictions_do_not_depend_on_container_or_column_order(convert, sales):
    X, _, model = sales
    np.testing.assert_array_equal(model.predict(convert(X[7:12])), model.predict(X[7:12]))


def test_missing_values_and_new_categories_are_accepted_but_missing_column_raises(sales):
    X, y, model = sales
    records = [{"area": None, "day": None, "city": None}, {"area": np.inf, "day": "2024-06-01", "city": "Kobe"}]
    assert all(y.min() < model.predict([record]).item() < y.max() for record in records)
    with pytest.raises(ValueError, match=r"lacks columns .*: area"):
        model.predict(X.drop(columns="area"))


def test_pipeline_pickles_and_exports_to_torch(sales):
    X, _, model = sales
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))
    exported = model[-1].to_torch()(torch.tensor(model[:-1].transform(X)))
    np.testing.assert_allclose(exported.detach()[:, 0], model.predict(X), rtol=1e-12)


def test_pickle_names_column_selector_by_its_public_path(sales):
    _, _, model = sales
    assert isinstance(model["columns"], ColumnSelector)
    assert b"cnonlin.model_selection\nColumnSelector\n" in pickle.dumps(model["columns"], protocol=2)


def test_pipeline_can_be_cloned_and_refitted(sales):
    X, y, model = sales
    assert cross_val_score(model, X, y, cv=2).min() > 0.95


@pytest.mark.parametrize("labels", [[False, True], ["no", "yes"], [3, 7], [0.5, 1.5], pd.Categorical([10, 2])])
def test_predictions_use_the_original_labels(labels):
    y = pd.Series(labels)[(POINTS[:, 0] > 0).astype(int)]
    predictions = nl.train(POINTS, y, "relu", **SMALL_NETWORK).predict(POINTS)
    assert predictions.dtype.kind.replace("O", "U") == np.array(y.tolist()).dtype.kind
    assert (predictions == y).mean() > 0.95


def test_best_activation_is_selected_by_default():
    y = POINTS.prod(axis=1) > 0
    model = nl.train(sparse.csr_array(POINTS), y, activations=["linear", "relu"], cv=2, **SMALL_NETWORK)
    assert model[-1].activations_[0].name == "relu"
    assert model.score(POINTS, y) > 0.9


def test_poisson_predictions_are_in_target_units():
    y = np.random.default_rng(0).poisson(500 * np.exp(POINTS[:, 0] / 2))
    model = nl.train(POINTS, y, ["tanh"], loss="poisson", cv=TimeSeriesSplit(), **SMALL_NETWORK)
    assert model.score(POINTS, y) > 0.95


def test_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="raise max_iter"):
        nl.train(POINTS, POINTS[:, 0], "relu", max_iter=2, **SMALL_NETWORK)


def test_diagnose_accepts_trained_pipeline():
    X, y = load_wine(return_X_y=True)
    report = nl.diagnose(nl.train(X, y, activation="step"), X, y)
    assert "no_gradient" in {finding.kind for finding in report.findings}
