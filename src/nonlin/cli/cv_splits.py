"""The cross-validation splits for --group and --time-order."""

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit

from nonlin.model_selection.folds import Fold
from nonlin.tabular.header_detection import normalize_name
from nonlin.tabular.tables import find_column


def extract_groups(X: pd.DataFrame, column_name: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return `X` without the group column, and that column. It is no feature: test groups are never trained on."""
    column_name = find_column(X, column_name)
    return X.drop(columns=column_name), X[column_name]


def split_by_time(
    X: pd.DataFrame, y: pd.Series, column_name: str, fold_count: int, drop: list[str]
) -> tuple[pd.DataFrame, pd.Series, list[Fold]]:
    """Sort `X` and `y` by the time column, and return them with forward-chaining splits.

    Rows with equal timestamps stay in one fold. The time column is dropped if `drop` names it.
    """
    column_name = find_column(X, column_name)
    times = X[column_name]
    if times.dtype == object:  # Parquet's dates are read as `datetime.date` objects.
        times = pd.to_datetime(times, format="ISO8601", errors="coerce")
    if times.dtype.kind not in "iufmM":
        raise ValueError(f"--time-order requires a column of dates or numbers, but {column_name!r} holds text")
    is_missing = times.isna() & y.notna()
    if is_missing.any():
        row_number = is_missing.idxmax()
        raise ValueError(f"--time-order requires a time in every row, but row {row_number} of {column_name!r} has none")

    time_codes, distinct_times = pd.factorize(times.where(y.notna()), sort=True)
    if not 2 <= fold_count < len(distinct_times):
        raise ValueError(
            f"--cv must be at least 2 and less than the {len(distinct_times)} distinct times in {column_name!r}, "
            f"got {fold_count}"
        )
    order = np.argsort(time_codes, kind="stable")
    sorted_codes = time_codes[order]
    folds = [
        Fold(np.flatnonzero(np.isin(sorted_codes, train_codes)), np.flatnonzero(np.isin(sorted_codes, test_codes)))
        for train_codes, test_codes in TimeSeriesSplit(fold_count).split(distinct_times)
    ]
    if normalize_name(column_name) in map(normalize_name, drop):
        X = X.drop(columns=column_name)
    return X.iloc[order], y.iloc[order], folds
