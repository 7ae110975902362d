"""Choose the training, validation and test rows of each fold."""

import math
import warnings
from collections.abc import Iterable
from numbers import Integral
from typing import NamedTuple, cast

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, PredefinedSplit, StratifiedGroupKFold, StratifiedKFold

from nonlin.model_selection.argument_types import BoolArray, CrossValidation, IndexArray, Splits, Splitter
from nonlin.model_selection.dataset import Dataset, TargetArray

MIN_SAMPLED_CLASS_ROWS = 100  # A sample keeps this many rows of each class, or all rows of a smaller class.


class SamplingNote(str):
    """A note that states that the ranking uses only a sample of the rows."""


class Fold(NamedTuple):
    """Row indices into a `Dataset`."""

    train: IndexArray
    test: IndexArray


def make_folds(dataset: Dataset, cv: CrossValidation, max_rows: int | None, rng: np.random.RandomState) -> list[Fold]:
    """Split a sample of at most `max_rows` rows as `cv` specifies, and add notes to `dataset.notes`."""
    rows = _sample_rows(dataset, max_rows, rng)
    if isinstance(cv, int | np.integer):
        splitter = _make_splitter(dataset, rows, int(cv), rng)
        groups = None if dataset.groups is None else dataset.groups[rows]
        return [Fold(rows[train], rows[test]) for train, test in _run_splitter(splitter, rows, dataset.y[rows], groups)]

    if isinstance(cv, PredefinedSplit):
        splits = _reindex_splits(cv.split(), dataset.has_target)  # It holds indices of the user's rows.
    elif hasattr(cv, "get_n_splits"):
        splits = _run_splitter(cast("Splitter", cv), dataset.X, dataset.y, dataset.groups)
    elif isinstance(cv, Iterable) and not isinstance(cv, str):
        splits = _reindex_splits(cv, dataset.has_target)
    else:
        raise TypeError(f"cv must be a number of folds, a splitter or a list of splits, got {type(cv).__name__}")
    folds = [Fold(train[np.isin(train, rows)], test[np.isin(test, rows)]) for train, test in splits]
    if not folds or not all(len(fold.train) and len(fold.test) for fold in folds):
        raise ValueError("cv must yield at least one split, each with training and test rows among the sampled rows")
    return folds


def is_time_ordered(folds: list[Fold]) -> bool:
    """Return whether every fold's test rows come after its training rows."""
    return all(fold.train.max() < fold.test.min() for fold in folds)


def make_validation_mask(
    dataset: Dataset, rows: IndexArray, fraction: float, time_ordered: bool, seed: int
) -> BoolArray | None:
    """Return a mask over `rows` that selects the validation rows for early stopping, or None to draw them at random.

    With time-ordered or grouped data, random validation rows would have near duplicates among the training rows.
    """
    if time_ordered:
        validation_count = max(1, math.ceil(fraction * len(rows)))
        return rows >= np.sort(rows)[-validation_count]
    if dataset.groups is None:
        return None
    groups = np.unique(dataset.groups[rows])
    if len(groups) < 2:
        return None
    validation_group_count = np.clip(round(fraction * len(groups)), 1, len(groups) - 1)
    validation_groups = np.random.default_rng(seed).choice(groups, validation_group_count, replace=False)
    return np.isin(dataset.groups[rows], validation_groups)


def _sample_rows(dataset: Dataset, max_rows: int | None, rng: np.random.RandomState) -> IndexArray:
    """Return the sorted indices of at most `max_rows` random rows, oversampling rare classes."""
    if max_rows is not None and not (isinstance(max_rows, Integral) and max_rows > 0):
        raise ValueError(f"sample must be an integer >= 1, or None for all rows, got {max_rows!r}")
    row_count = len(dataset.y)
    if max_rows is None or row_count <= max_rows:
        return np.arange(row_count)

    order = rng.permutation(row_count)
    note = f"Ranked on a random sample of {max_rows:,} of the {row_count:,} rows"
    if dataset.task == "classification":
        labels = pd.Series(dataset.y[order])
        min_class_rows = min(MIN_SAMPLED_CLASS_ROWS, max_rows // (2 * labels.nunique()))
        is_required = labels.groupby(labels).cumcount().to_numpy() < min_class_rows
        order = order[np.argsort(~is_required, kind="stable")]  # Move the required rows to the front.
        if is_required[max_rows:].any():
            note += ", with the rare classes oversampled"
    dataset.notes.append(SamplingNote(f"{note}."))
    return np.sort(order[:max_rows])


def _make_splitter(dataset: Dataset, rows: IndexArray, fold_count: int, rng: np.random.RandomState) -> Splitter:
    if fold_count < 2:
        raise ValueError(f"cv must be at least 2, got {fold_count}")
    if len(rows) < 2 * fold_count:
        raise ValueError(f"cv={fold_count} requires at least {2 * fold_count} rows, got {len(rows)}")
    is_classification = dataset.task == "classification"
    if is_classification:
        class_sizes = pd.Series(dataset.y[rows]).value_counts()
        if (class_sizes >= fold_count).sum() < 2:
            raise ValueError(f"cv={fold_count} requires two classes with at least {fold_count} rows each")
        if class_sizes.min() < fold_count:
            rarest_class = class_sizes.index.tolist()[-1]
            dataset.notes.append(f"Class {rarest_class!r} has fewer rows than there are folds, so some folds lack it.")

    if dataset.groups is None:
        splitter_class = StratifiedKFold if is_classification else KFold
    else:
        group_count = len(np.unique(dataset.groups[rows]))
        if group_count < fold_count:
            raise ValueError(f"cv={fold_count} requires at least {fold_count} groups, got {group_count}: lower cv")
        dataset.notes.append(f"Kept the rows of each of the {group_count:,} groups in one fold.")
        splitter_class = StratifiedGroupKFold if is_classification else GroupKFold
    return splitter_class(fold_count, shuffle=True, random_state=rng)


def _run_splitter(splitter: Splitter, X: object, y: TargetArray, groups: IndexArray | None) -> list[Fold]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        return [Fold(train, test) for train, test in splitter.split(X, y, groups)]


def _reindex_splits(splits: Splits, has_target: BoolArray) -> list[Fold]:
    """Convert indices of the user's rows to indices of the dataset's rows. A row without a target becomes -1."""
    new_indices = np.where(has_target, np.cumsum(has_target) - 1, -1)
    try:
        return [Fold(new_indices[np.asarray(train)], new_indices[np.asarray(test)]) for train, test in splits]
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"cv must list pairs of train and test indices into {len(has_target)} rows: {error}"
        ) from error
