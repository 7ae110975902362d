"""`nl.compare`: task inference, preprocessing, folds, scores and notes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    PredefinedSplit,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nonlin as nl
from benchmarks import model_selection
from nonlin import ops
from nonlin.model_selection.dataset import build_dataset
from nonlin.model_selection.folds import make_folds, make_validation_mask
from nonlin.model_selection.ranking import BASELINES, LINEAR_BASELINE

pytestmark = pytest.mark.filterwarnings("error")
FAST_OPTIONS = {
    "alpha": 1e-4,
    "hidden_layer_sizes": (16,),
    "max_iter": 30,
    "learning_rate_init": 0.02,
    "verbose": False,
}
POINTS = np.random.default_rng(0).standard_normal((400, 2))
XOR = POINTS.prod(axis=1) > 0


@nl.activation
def serf(x):
    return x * ops.erf(ops.softplus(x))


def test_networks_outperform_baselines_on_nonlinear_data():
    ranking = nl.compare(POINTS, XOR, ["relu", serf, "linear"], **FAST_OPTIONS)
    assert list(ranking) == ["score", "std", "tied_with_best", "fit_seconds"]
    assert ranking["score"].is_monotonic_decreasing
    assert (ranking.loc[["relu", "serf"], "score"] > 0.9).all()
    assert not ranking.loc[["linear", "linear baseline", "trivial baseline"], "tied_with_best"].any()


def test_every_activation_gets_the_same_folds_and_seeds():
    equivalent = nl.leaky_relu.bind(negative_slope=0.0)

    def compute_scores(seed):
        return nl.compare(POINTS, XOR, ["relu", equivalent], random_state=seed, **FAST_OPTIONS)["score"]

    scores = compute_scores(0)
    assert scores["relu"] == scores[str(equivalent)]
    assert scores["relu"] == compute_scores(0)["relu"]
    assert scores["relu"] != compute_scores(1)["relu"]


def test_worker_processes_give_the_same_scores():
    serial, parallel = (nl.compare(POINTS, XOR, [nl.gelu], n_jobs=jobs, **FAST_OPTIONS)["score"] for jobs in (1, 2))
    pd.testing.assert_series_equal(serial, parallel)


@pytest.mark.slow
@pytest.mark.filterwarnings("default")
def test_dask_cluster_gives_the_same_scores():
    from distributed import Client
    from joblib import parallel_config

    expected = nl.compare(POINTS, XOR, [serf], **FAST_OPTIONS)["score"]
    with Client(n_workers=1, threads_per_worker=2, dashboard_address=None), parallel_config("dask"):
        pd.testing.assert_series_equal(nl.compare(POINTS, XOR, [serf], n_jobs=-1, **FAST_OPTIONS)["score"], expected)


def test_linear_baseline_matches_cross_val_score(digits):
    folds = StratifiedKFold(4)
    expected = cross_val_score(make_pipeline(StandardScaler(), LogisticRegression()), *digits, cv=folds)
    row = nl.compare(*digits, "relu", cv=folds, **FAST_OPTIONS).loc["linear baseline"]
    assert (row["score"], row["std"]) == pytest.approx((expected.mean(), expected.std(ddof=1)))


def test_raw_imbalanced_table_is_preprocessed_with_printed_notes(capsys):
    rng = np.random.default_rng(1)
    city = rng.choice(["Oslo", "Lima", "Pune"], 900)
    income = rng.normal(5e4, 2e4, 900)
    y = pd.Series(np.where((city == "Oslo") & (income > 6.5e4), "rare", "usual")).mask(np.arange(900) < 5)
    X = pd.DataFrame(
        {"customer_id": y.sort_values().index.argsort() * 7, "city": city, "income": income, "notes": None}
    )
    X.loc[::50, ["city", "income"]] = None
    original_X = X.copy()
    ranking = nl.compare(X, y, "relu", **FAST_OPTIONS | {"verbose": True})
    assert ranking.attrs["scoring"] == "balanced_accuracy"
    assert ranking.loc["relu", "score"] > 0.9
    assert ranking.loc["trivial baseline", "score"] == 0.5
    output = capsys.readouterr().err
    for phrase in ("5 rows with no target", "identifiers: customer_id", "encoded: city", "empty: notes", "Weighted"):
        assert phrase in output
    pd.testing.assert_frame_equal(X, original_X)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, np.ndarray.tolist])
def test_regression_handles_unscaled_target(container):
    ranking = nl.compare(container(POINTS), 1e6 * np.abs(POINTS).sum(axis=1), "relu", **FAST_OPTIONS | {"max_iter": 60})
    assert (ranking.attrs["task"], ranking.attrs["scoring"]) == ("regression", "r2")
    assert ranking.loc["relu", "score"] > 0.9 > 0.1 > ranking.loc["linear baseline", "score"]


def test_noise_target_adds_constant_guess_note():
    ranking = nl.compare(POINTS, np.random.default_rng(1).standard_normal(400), "relu", **FAST_OPTIONS)
    assert "constant guess" in ranking.attrs["notes"][-1]


def test_diverged_network_scores_nan():
    options = FAST_OPTIONS | {"solver": "sgd", "learning_rate_init": 0.3, "hidden_layer_sizes": (16, 16, 16)}
    ranking = nl.compare(POINTS, POINTS[:, 0], ["exponential", "softsign"], **options)
    assert np.isnan(ranking.loc["exponential", "score"])
    assert ranking.index[-1] == "exponential"
    assert any(note.startswith("No score for exponential") for note in ranking.attrs["notes"])


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (XOR, "classification"),
        (np.arange(400) % 26, "classification"),
        (np.arange(400) % 3 * 1.0, "classification"),
        (pd.Categorical(np.arange(400) % 3 + 0.5), "classification"),
        (XOR + 0.5, "classification"),
        (np.arange(400) % 60 + 18, "regression"),
        (np.random.default_rng(0).geometric(0.1, 400), "regression"),
        (POINTS[:, :1], "regression"),
    ],
)
def test_task_is_inferred(y, task):
    assert build_dataset(POINTS, y, None).task == task


@pytest.mark.parametrize(
    ("name", "values", "is_feature"),
    [
        ("n", np.arange(400)[::-1], False),
        ("PassengerId", np.arange(400) * 3, False),
        ("name", [f"item {number}" for number in range(400)], False),
        ("remark", [f"the parcel came on day {number}" for number in range(400)], True),
        ("month", pd.period_range("1990-01", periods=400, freq="M"), True),
        ("tags", [["new"], ["new", "red"]] * 200, True),
        ("store_id", np.arange(400) % 5, True),
        ("paid", np.arange(400) ** 2, True),
        ("day", pd.date_range("2024-01-01", periods=400, freq="s"), True),
    ],
)
def test_only_identifiers_are_dropped(name, values, is_feature):
    notes = build_dataset(pd.DataFrame({"x": POINTS[:, 0], name: values}), XOR, None).notes
    assert (f"Dropped as identifiers: {name}." not in notes) == is_feature


def test_dates_and_free_text_in_polars_are_used_as_features():
    polars = pytest.importorskip("polars")
    timestamps = pd.date_range("2024-01-01", periods=300, freq="h")
    remarks = [
        f"parcel {number} {'came in good time' if is_on_time else 'was lost'}"
        for number, is_on_time in enumerate(XOR[:300])
    ]
    X = polars.from_pandas(pd.DataFrame({"when": timestamps, "remark": remarks}))
    X = X.with_columns(day=polars.col("when").cast(polars.Date))
    y = polars.Series(np.cos(timestamps.hour.to_numpy() * np.pi / 12) + 2 * XOR[:300])
    # Either column alone explains at most 2/3 of the variance.
    assert nl.compare(X, y, "relu", cv=2, **FAST_OPTIONS).loc["relu", "score"] > 0.9


@pytest.mark.parametrize("cv", [GroupKFold(3), TimeSeriesSplit(3), PredefinedSplit(np.arange(400) % 3), KFold(3)])
def test_fold_scores_match_cross_val_score(cv):
    y = POINTS[:, 0] + XOR
    groups = np.arange(400) // 7 if isinstance(cv, GroupKFold) else None
    expected = cross_val_score(make_pipeline(StandardScaler(), Ridge()), POINTS, y, cv=cv, groups=groups)
    for cv_argument in cv, list(cv.split(POINTS, y, groups)):
        ranking = nl.compare(POINTS, y, "relu", cv=cv_argument, groups=groups, **FAST_OPTIONS | {"max_iter": 2})
        assert ranking.attrs["folds"][LINEAR_BASELINE] == pytest.approx(expected)


def test_single_split_ties_all_candidates():
    ranking = nl.compare(POINTS, XOR, "relu", cv=[(range(300), range(300, 400))], **FAST_OPTIONS)
    assert ranking["tied_with_best"].all()
    assert "relu scores highest, but one split" in ranking.attrs["recommendation"]


def test_split_indices_include_rows_without_target():
    dataset = build_dataset(POINTS[:6], [0.5, np.nan, 1.5, 2.5, np.nan, 3.5], None)
    ((train, test),) = make_folds(dataset, [([0, 1, 2], [3, 4, 5])], None, np.random.RandomState(0))
    assert dataset.y[train].tolist() == [0.5, 1.5]
    assert dataset.y[test].tolist() == [2.5, 3.5]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(2, 5), st.integers(100, 500), st.integers(0, 99))
def test_training_validation_and_test_groups_are_disjoint(fold_count, sample, seed):
    groups = np.random.default_rng(seed).integers(30, size=400)
    dataset = build_dataset(POINTS, XOR, None, groups)
    folds = make_folds(dataset, fold_count, sample, np.random.RandomState(seed))
    assert sum(len(fold.test) for fold in folds) == min(sample, 400)
    for train, test in folds:
        is_validation = make_validation_mask(dataset, train, 0.2, False, seed)
        assert is_validation.any()
        assert set(groups[train[is_validation]]).isdisjoint(groups[train[~is_validation]])
        assert set(groups[train]).isdisjoint(groups[test])


def test_large_table_is_sampled_with_its_rare_class():
    X = np.random.default_rng(0).standard_normal((30_000, 1))
    dataset = build_dataset(X, np.arange(30_000) < 12, None)
    assert sum(dataset.y[fold.test].sum() for fold in make_folds(dataset, 3, 200, np.random.RandomState(0))) == 12
    notes = nl.compare(X, X[:, 0], "relu", cv=2, **FAST_OPTIONS | {"max_iter": 1}).attrs["notes"]
    assert "Ranked on a random sample of 10,000 of the 30,000 rows." in notes


def test_dataset_notes_are_printed_before_training(capsys):
    def score_and_capture_output(model, X, y):
        outputs.append(capsys.readouterr().err)
        return model.score(X, y)

    outputs = []
    ranking = nl.compare(POINTS, XOR, "relu", 2, score_and_capture_output, **FAST_OPTIONS | {"verbose": True})
    assert outputs[0].startswith("Classification into 2 classes")
    assert capsys.readouterr().err.endswith(ranking.attrs["recommendation"] + "\n")


def test_sigmoid_converges_with_default_settings():
    y = POINTS[:, 0] * POINTS[:, 1]  # The loss starts on a plateau, since the target has no linear component.
    ranking = nl.compare(POINTS, y, ["sigmoid", "relu"], cv=2, verbose=False)
    assert ranking["score"].iloc[:2].min() > 0.9
    assert ranking.attrs["unconverged"] == []


@pytest.mark.parametrize("options", [{}, {"early_stopping": False}, {"solver": "lbfgs"}])
def test_reaching_max_iter_is_reported(options):
    ranking = nl.compare(POINTS, XOR, "tanh", cv=2, max_iter=3, verbose=False, **options)
    assert ranking.attrs["unconverged"] == ["tanh"]
    assert "reached max_iter for tanh" in ranking.attrs["recommendation"]


@pytest.mark.parametrize("seed", range(4))
def test_noise_target_ties_with_trivial_baseline(seed):
    assert not model_selection.has_false_positive(seed, activations=["relu", "tanh"], max_iter=10)


@pytest.mark.slow
def test_false_positive_rate_on_noise_is_at_most_five_percent():
    assert sum(map(model_selection.has_false_positive, range(100))) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("name", model_selection.TABLES)
@pytest.mark.filterwarnings("default")
def test_best_network_matches_tuned_scikit_learn_mlp(name):
    load_data, scoring = model_selection.TABLES[name]
    scores = nl.compare(*load_data(), cv=model_selection.make_folds(scoring), scoring=scoring, verbose=False)["score"]
    assert scores.drop(BASELINES).max() > model_selection.compute_tuned_score(*load_data(), scoring) - 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": np.ones(400)}, "single class"),
        ({"y": XOR[:9]}, "400 rows, but y has 9"),
        ({"y": POINTS}, "single column"),
        ({"y": np.full(400, np.nan)}, "no rows with a target"),
        ({"y": np.arange(400).astype(str)}, "400 classes in 400 rows"),
        ({"X": POINTS[:, 0]}, "rows and columns"),
        ({"activations": ["rellu"]}, "relu"),
        ({"activations": ["softmax"]}, "elementwise"),
        ({"activations": []}, "empty"),
        ({"cv": [([0, 1], [400])]}, "indices into 400 rows"),
        ({"cv": []}, "must yield at least one split"),
        ({"sample": 0}, "sample must be"),
        ({"groups": XOR}, "cv=5 requires at least 5 groups"),
        ({"groups": [1, 2]}, "400 rows, but groups has 2"),
        ({"batch_size": 0}, "batch_size"),
        ({"cv": 1}, "at least 2"),
        ({"scoring": "goodness"}, "goodness"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        nl.compare(**{"X": POINTS, "y": XOR, **arguments})
