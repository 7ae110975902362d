"""Encode a table's columns as network inputs. `stored_paths` names this module for older pickles of `train`."""

import re
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api import types
from scipy.sparse import issparse, sparray, spmatrix
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, OneHotEncoder, StandardScaler

from nonlin import optional_imports
from nonlin.formatting import format_names
from nonlin.model_selection.argument_types import TableLike

MAX_CATEGORIES = 64  # A column with more distinct values is encoded as free text.
MAX_INSPECTED_ROWS = 10_000
_IDENTIFIER_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key)$|^(index|row|no\.?|unnamed: \d+)$)|[a-z]I[dD]$")
# Chinese and Japanese have no spaces between words, so each of their characters counts as a word.
_WORD = re.compile("[\u2e80-\u9fff]|[^\\s\u2e80-\u9fff]+")


class ColumnKind(StrEnum):
    """How a column is encoded. The last four values are those of skrub's `TableVectorizer.column_to_kind_`."""

    EMPTY = auto()
    IDENTIFIER = auto()
    LOW_CARDINALITY = auto()
    HIGH_CARDINALITY = auto()
    DATETIME = auto()
    NUMERIC = auto()


_NOTE_PREFIXES = {
    ColumnKind.EMPTY: "Dropped as empty",
    ColumnKind.IDENTIFIER: "Dropped as identifiers",
    ColumnKind.LOW_CARDINALITY: "One-hot encoded",
    ColumnKind.HIGH_CARDINALITY: "Encoded as free text",
    ColumnKind.DATETIME: "Split into elapsed time, month, day, weekday and hour",
}


class ColumnSelector(TransformerMixin, BaseEstimator):
    """Select columns by name from any kind of table. Pickles store the parameters under these names.

    Args:
        names: all columns of the training table, in order. They name the columns of an array.
        numbers: the numeric columns to select. Infinities in them become NaN.
        others: the non-numeric columns to select.
    """

    def __init__(self, names: Sequence[str], numbers: Sequence[str], others: Sequence[str]) -> None:
        self.names = names
        self.numbers = numbers
        self.others = others

    def fit(self, X: TableLike, y: object = None) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def transform(self, X: TableLike) -> pd.DataFrame:
        table = as_dataframe(X, self.names)
        if missing_names := [name for name in (*self.numbers, *self.others) if name not in table]:
            raise ValueError(f"X lacks columns that the model was trained on: {format_names(missing_names)}")
        values = table[list(self.numbers)].to_numpy(float, na_value=np.nan)
        numeric_table = pd.DataFrame(np.where(np.isinf(values), np.nan, values), columns=list(self.numbers))
        return pd.concat([numeric_table, table[list(self.others)]], axis=1)


ColumnSelector.__module__ = "nonlin.model_selection"  # Pickles name the public package.


def as_dataframe(X: TableLike, default_names: Sequence[str] | None = None) -> pd.DataFrame:
    """Convert `X` to a DataFrame with string column names. If `X` has no column names, use `default_names`."""
    data = X.to_pandas() if hasattr(X, "to_pandas") else X  # polars and Arrow
    is_list_of_dicts = isinstance(data, list) and len(data) > 0 and isinstance(data[0], dict)
    has_names = is_list_of_dicts or isinstance(data, dict | pd.DataFrame)
    ndim = 2 if has_names else np.ndim(cast("ArrayLike", data))
    if ndim != 2:
        raise ValueError(f"X must be a table of rows and columns, got ndim={ndim}")

    table = pd.DataFrame(data).reset_index(drop=True).infer_objects()
    for column_index, dtype in enumerate(table.dtypes):
        if dtype.kind in "OS":
            table.isetitem(column_index, _convert_object_column(table.iloc[:, column_index]))

    if default_names is not None and not has_names:
        if table.shape[1] != len(default_names):
            raise ValueError(f"X has {table.shape[1]} columns, but the model was trained on {len(default_names)}")
        return table.set_axis(list(default_names), axis=1)
    table = table.set_axis([str(name) for name in table.columns], axis=1)
    if table.columns.has_duplicates:
        raise ValueError(f"X has more than one column named {table.columns[table.columns.duplicated()][0]!r}")
    return table


def _convert_object_column(column: pd.Series) -> pd.Series:
    """Convert what skrub cannot encode: periods to timestamps, and bytes, lists and mixed objects to strings."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    if types.infer_dtype(values) == "bytes":
        return column.astype(object).map(lambda cell: cell.decode(errors="backslashreplace"), na_action="ignore")
    if types.infer_dtype(column).startswith("mixed"):
        return column.map(str, na_action="ignore")
    return column


def build_preprocessor(X: pd.DataFrame | sparray | spmatrix, notes: list[str]) -> tuple[Pipeline, int]:
    """Return an unfitted pipeline, which each fold fits on its training rows, and the number of columns it uses."""
    if issparse(X):
        notes.append("Scaled each column by its largest absolute value, inside each fold.")
        return make_pipeline(SimpleImputer(keep_empty_features=True), MaxAbsScaler()), X.shape[1]

    kinds = _classify_columns(X)
    feature_names = [name for name, kind in kinds.items() if kind not in (ColumnKind.EMPTY, ColumnKind.IDENTIFIER)]
    if not feature_names:
        raise ValueError(f"X has no usable feature column: each is empty or an identifier ({format_names(list(X))})")
    notes.extend(_describe_preprocessing(X, kinds, feature_names))

    is_numeric = {name: types.is_numeric_dtype(dtype) for name, dtype in X.dtypes.items()}
    numeric_names = [name for name in feature_names if is_numeric[name]]
    other_names = [name for name in feature_names if not is_numeric[name]]
    # Numeric columns bypass skrub, which would round them to float32 before scaling, and is slow on many columns.
    transformers = [(_make_scaling_pipeline(), numeric_names)]
    if other_names:
        transformers.append((_make_vectorizer(), other_names))
    selector = ColumnSelector(list(X), numeric_names, other_names)
    encoder = make_column_transformer(*transformers, sparse_threshold=0)
    return Pipeline([("columns", selector), ("encode", encoder)]), len(feature_names)


def _describe_preprocessing(table: pd.DataFrame, kinds: dict[str, ColumnKind], feature_names: list[str]) -> list[str]:
    notes = []
    for kind, prefix in _NOTE_PREFIXES.items():
        if names := [name for name in table if kinds[name] is kind]:
            notes.append(f"{prefix}: {format_names(names)}.")
    if incomplete_names := [name for name in feature_names if table[name].isna().any()]:
        notes.append(f"Imputed missing values in: {format_names(incomplete_names)}.")
    if ColumnKind.NUMERIC in kinds.values():
        notes.append("Scaled the numbers to mean 0 and variance 1, inside each fold.")
    return notes


def _make_scaling_pipeline(*first_steps: BaseEstimator) -> Pipeline:
    return make_pipeline(*first_steps, SimpleImputer(strategy="median", keep_empty_features=True), StandardScaler())


def _make_vectorizer() -> BaseEstimator:
    skrub = optional_imports.require_module("skrub")
    return skrub.TableVectorizer(
        cardinality_threshold=MAX_CATEGORIES + 1,
        low_cardinality=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        high_cardinality=skrub.StringEncoder(random_state=0),
        datetime=_make_scaling_pipeline(skrub.DatetimeEncoder(add_weekday=True, periodic_encoding="circular")),
        numeric=_make_scaling_pipeline(),
    )


def _classify_columns(table: pd.DataFrame) -> dict[str, ColumnKind]:
    for name, dtype in table.dtypes.items():
        if types.is_complex_dtype(dtype):
            raise TypeError(f"column {name!r} must be real, got dtype {dtype}")
    numeric_names = [name for name, dtype in table.dtypes.items() if types.is_numeric_dtype(dtype)]
    kinds = dict.fromkeys(table, ColumnKind.NUMERIC) | _classify_with_skrub(table.drop(columns=numeric_names))
    for name, column in table.items():
        if column.isna().all():
            kinds[name] = ColumnKind.EMPTY
        elif _is_identifier(column, kinds[name], is_only_column=table.shape[1] == 1):
            kinds[name] = ColumnKind.IDENTIFIER
    return kinds


def _classify_with_skrub(table: pd.DataFrame) -> dict[str, ColumnKind]:
    if table.empty:
        return {}
    vectorizer = _make_vectorizer()
    vectorizer.set_params(low_cardinality="drop", high_cardinality="drop", datetime="drop", numeric="drop")
    vectorizer.fit(table.sample(min(len(table), MAX_INSPECTED_ROWS), random_state=0))
    return {name: ColumnKind(vectorizer.column_to_kind_.get(name, ColumnKind.EMPTY)) for name in table}


def _is_identifier(column: pd.Series, kind: ColumnKind, is_only_column: bool) -> bool:
    """Return whether `column` only identifies its rows, as a row number, a key or a short unique string does."""
    if kind is ColumnKind.DATETIME:
        return False
    values = column.dropna()
    if kind is ColumnKind.NUMERIC:
        values = pd.to_numeric(values, errors="coerce").astype(float)
        if column.dtype.kind == "m" or (values % 1 != 0).any():
            return False
    distinct_fraction = values.nunique() / len(values)
    if _IDENTIFIER_NAME.search(str(column.name)):
        return distinct_fraction > 0.5
    if kind is ColumnKind.NUMERIC:
        is_row_number = distinct_fraction == 1 and len(values) == len(column) and is_consecutive(values)
        return is_row_number and not is_only_column
    if distinct_fraction <= 0.95:
        return False
    # Sentences are unique too, but they are useful features because they share words.
    word_counts = [len(_WORD.findall(str(cell))) for cell in values[:1000]]
    return bool(np.median(word_counts) < 3)


def is_consecutive(values: pd.Series) -> bool:
    """Return whether the distinct integers in `values` form a range without gaps."""
    return bool(values.max() - values.min() + 1 == values.nunique())
