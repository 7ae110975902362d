"""Validate a user's features and target, infer the task, and record a note for each decision."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api import types
from scipy.sparse import sparray, spmatrix
from sklearn.pipeline import Pipeline

from nonlin.formatting import format_count
from nonlin.model_selection.argument_types import BoolArray, ColumnLike, IndexArray, TableLike, Task
from nonlin.model_selection.preprocessing import as_dataframe, build_preprocessor, is_consecutive

MAX_INTEGER_CLASSES = 20  # An integer target with at most this many distinct values is categorical.
MAX_BALANCED_RATIO = 1.5  # the size of the largest class over that of the smallest

type TargetArray = NDArray[np.generic]  # floats for regression; booleans, integers or strings for classification


@dataclass(frozen=True)
class Dataset:
    """The rows that have a target, and what was inferred about them."""

    X: pd.DataFrame | sparray | spmatrix
    y: TargetArray
    groups: IndexArray | None
    has_target: BoolArray
    """A mask over the user's rows that selects the rows of `X` and `y`."""
    task: Task
    is_imbalanced: bool
    preprocessor: Pipeline
    notes: list[str]
    original_labels: dict[str, object]
    """Maps the strings in `y` back to labels that scikit-learn rejects, such as 0.5. Empty if none was replaced."""


def build_dataset(X: TableLike, y: ColumnLike, task: Task | None, groups: ColumnLike | None = None) -> Dataset:
    """Drop the rows without a target, choose the preprocessing, and infer `task` if it is None."""
    if task not in {None, "classification", "regression"}:
        raise ValueError(f"task must be 'classification' or 'regression', got {task!r}")
    features = X.tocsr() if isinstance(X, sparray | spmatrix) else as_dataframe(X)
    target = _as_series(y, "y", features.shape[0])
    notes: list[str] = []

    has_target = target.notna().to_numpy()
    if not has_target.any():
        raise ValueError("there are no rows with a target: every value of y is missing")
    if not has_target.all():
        notes.append(f"Dropped {format_count((~has_target).sum(), 'row')} with no target.")
    # The preprocessor inspects every row, since dropping some would hide a column of consecutive row numbers.
    preprocessor, column_count = build_preprocessor(features, notes)
    if not has_target.all():
        features = features[has_target]
        target = target[has_target].infer_objects()
    group_codes = None if groups is None else _encode_groups(groups, has_target)

    task = task or _infer_task(target)
    if task == "classification":
        encoded_target, is_imbalanced = _encode_classes(target, notes)
        description = f"Classification into {target.nunique()} classes"
    else:
        encoded_target = _encode_regression_target(target)
        is_imbalanced = False
        description = "Regression"
    size = f"{format_count(features.shape[0], 'row')} and {format_count(column_count, 'column')}"
    notes.insert(0, f"{description}, from {size}.")

    return Dataset(
        X=features,
        y=encoded_target,
        groups=group_codes,
        has_target=has_target,
        task=task,
        is_imbalanced=is_imbalanced,
        preprocessor=preprocessor,
        notes=notes,
        original_labels=_map_original_labels(target) if encoded_target.dtype == object else {},
    )


def _as_series(values: ColumnLike, argument_name: str, row_count: int) -> pd.Series:
    """Convert one column to a Series, in which empty strings and infinities are missing values."""
    array_like = values.to_pandas() if hasattr(values, "to_pandas") else values
    shape = np.shape(array_like)
    if not shape or shape[1:] not in {(), (1,)}:
        raise ValueError(f"{argument_name} must be a single column, got shape {shape}")
    if shape[0] != row_count:
        raise ValueError(f"X has {row_count} rows, but {argument_name} has {shape[0]}")
    column = pd.DataFrame(array_like).iloc[:, 0].infer_objects()
    return column.mask(column.isin(["", np.inf, -np.inf]))


def _encode_groups(groups: ColumnLike, has_target: BoolArray) -> IndexArray:
    labels = _as_series(groups, "groups", len(has_target))[has_target]
    codes, _ = pd.factorize(labels, sort=True)
    if missing_count := (codes < 0).sum():
        raise ValueError(
            f"groups must have a label for every row, but lacks one in {format_count(missing_count, 'row')}"
        )
    return codes


def _infer_task(target: pd.Series) -> Task:
    counts = target.value_counts()
    if not types.is_numeric_dtype(target) or len(counts) <= 2:
        return "classification"
    if (target % 1 != 0).any() or len(counts) > len(target) / 2:
        return "regression"
    are_balanced_codes = target.min() in (0, 1) and is_consecutive(target) and counts.max() <= 2 * counts.min()
    return "classification" if len(counts) <= MAX_INTEGER_CLASSES or are_balanced_codes else "regression"


def _encode_classes(target: pd.Series, notes: list[str]) -> tuple[TargetArray, bool]:
    """Return the labels as booleans, integers or strings, as scikit-learn requires, and whether they are imbalanced."""
    codes, uniques = pd.factorize(target)
    labels = pd.Series(list(uniques))
    if types.is_bool_dtype(labels):
        classes = labels.to_numpy(bool)
    elif types.is_numeric_dtype(labels) and (labels % 1 == 0).all():
        classes = labels.to_numpy(np.int64)
    else:
        classes = np.array([str(label) for label in labels], dtype=object)
    if len(classes) == 1:
        raise ValueError(f"the target has a single class, {classes.item()!r}, but classification needs at least two")
    if len(classes) > len(codes) / 2:
        raise ValueError(f"the target has {len(classes)} classes in {len(codes)} rows: fewer than two rows per class")

    counts = np.bincount(codes)
    is_imbalanced = bool(counts.max() > MAX_BALANCED_RATIO * counts.min())
    if is_imbalanced:
        notes.append(f"Weighted the classes, which are imbalanced: {counts.min():,} to {counts.max():,} rows each.")
    return classes[codes], is_imbalanced


def _map_original_labels(target: pd.Series) -> dict[str, object]:
    labels = {str(label): label for label in target.unique()}
    return {} if all(isinstance(label, str) for label in labels.values()) else labels


def _encode_regression_target(target: pd.Series) -> TargetArray:
    if not types.is_numeric_dtype(target):
        raise ValueError(f"regression requires a numeric target, got dtype {target.dtype}")
    if target.nunique() == 1:
        raise ValueError(f"the target has a single value, {target.iloc[0]}, but regression needs at least two")
    return target.to_numpy(float)
