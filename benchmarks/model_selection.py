"""Whether `compare` can be trusted, and how fast it reads: python -m benchmarks.model_selection noise|tuned|reading"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from mlxtend.data import autompg_data, boston_housing_data
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import nonlin as nl
from nonlin.tabular.tables import read_dataset

GRID = {"hidden_layer_sizes": [(100,), (64, 64)], "alpha": [1e-4, 0.1, 3]}


def _load_cars():
    X, y = autompg_data()
    return X[:, :-1], y  # the last column held the cars' names


TABLES = {
    "digits": (lambda: datasets.load_digits(return_X_y=True), "accuracy"),
    "cancer": (lambda: datasets.load_breast_cancer(return_X_y=True), "accuracy"),
    "wine": (lambda: datasets.load_wine(return_X_y=True), "accuracy"),
    "diabetes": (lambda: datasets.load_diabetes(return_X_y=True), "r2"),
    "cars": (_load_cars, "r2"),
    "housing": (boston_housing_data, "r2"),
}


def make_folds(scoring):
    return (KFold if scoring == "r2" else StratifiedKFold)(5, shuffle=True, random_state=0)


def compute_tuned_score(X, y, scoring):
    """Return the score of scikit-learn's MLP, with a grid search inside each fold."""
    network = (MLPRegressor if scoring == "r2" else MLPClassifier)(max_iter=500, random_state=0)
    search = GridSearchCV(network, GRID, cv=KFold(3, shuffle=True, random_state=0))
    if scoring == "r2":
        search = TransformedTargetRegressor(search, transformer=StandardScaler())
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = make_pipeline(StandardScaler(), search)
        return cross_val_score(model, X, y, cv=make_folds(scoring), scoring=scoring).mean()


def run_tuning_study(names):
    for name in names:
        load, scoring = TABLES[name]
        X, y = load()
        scores = nl.compare(X, y, cv=make_folds(scoring), scoring=scoring, verbose=False)["score"]
        networks = scores[~scores.index.str.endswith("baseline")]
        ours = f"{networks.index[0]} {networks.iloc[0]:.4f}, the last {networks.iloc[-1]:.4f}"
        print(f"{name}: {scoring} of {ours}, tuned scikit-learn {compute_tuned_score(X, y, scoring):.4f}", flush=True)


def has_false_positive(seed, **options):
    """Return whether `compare` ranks a model above the trivial baseline on a random target."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(200, 5))
    y = [random.integers(2, size=200), random.integers(4, size=200), random.random(200) < 0.2, random.normal(size=200)]
    table = nl.compare(X, y[seed % 4], random_state=seed, verbose=False, **options)
    return not table.loc["trivial baseline", "tied_with_best"]


def run_noise_study(seeds):
    print(f"The trivial baseline was beaten in {sum(map(has_false_positive, seeds))} of {len(seeds)} runs.")


def write_large_table(path, rows=1_000_000):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, 6)).round(4), columns=list("abcdef"))
    table["count"] = random.poisson(30, rows)
    table["city"] = random.choice(["Oslo", "Lima", "Pune", "Kobe"], rows)
    table["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(1500, size=rows), "D")
    signal = table["a"] * table["b"] + np.sin(2 * table["c"]) + (table["city"] == "Oslo")
    table["kind"] = np.where(signal + random.normal(0, 0.5, rows) > 0.25, "yes", "no")
    table.to_csv(path, index=False)


def time_reading():
    with tempfile.TemporaryDirectory() as directory:
        write_large_table(path := Path(directory, "large.csv"))
        readers = {"pandas": lambda: pd.read_csv(path), "nonlin": lambda: read_dataset(path, "kind", [])}
        for name, read in readers.items():
            print(f"{name}: {min(_time_call(read) for _ in range(3)):.2f} s")


def _time_call(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["noise", "tuned", "reading"])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 200), metavar=("FIRST", "END"))
    arguments = parser.parse_args()
    studies = {
        "noise": lambda: run_noise_study(range(*arguments.seeds)),
        "tuned": lambda: run_tuning_study(arguments.tables),
        "reading": time_reading,
    }
    studies[arguments.study]()
