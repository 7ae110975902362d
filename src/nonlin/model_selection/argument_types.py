"""Static types for the arguments of `compare` and `train`. Importing this module needs no optional package."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nonlin.core.activation import Activation

if TYPE_CHECKING:
    from pandas import DataFrame, Series
    from scipy.sparse import sparray, spmatrix


class SupportsToPandas(Protocol):
    """A polars or Arrow table or column."""

    def to_pandas(self) -> DataFrame | Series: ...


class Splitter(Protocol):
    """A scikit-learn cross-validation splitter."""

    def get_n_splits(self) -> int: ...

    def split(self, X: object, y: object, groups: object, /) -> Iterable[tuple[IndexArray, IndexArray]]: ...


type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
type Records = Mapping[str, ArrayLike] | Sequence[Mapping[str, object]]
type TableLike = ArrayLike | DataFrame | sparray | spmatrix | SupportsToPandas | Records
type ColumnLike = ArrayLike | Series | SupportsToPandas
type FeatureMatrix = NDArray[np.floating] | sparray | spmatrix  # the output of preprocessing

type Task = Literal["classification", "regression"]
type ActivationLike = str | Activation
type Activations = ActivationLike | Iterable[ActivationLike]
type Splits = Iterable[tuple[ArrayLike, ArrayLike]]
type CrossValidation = int | Splitter | Splits
type Scorer = Callable[..., float]  # called as scorer(estimator, X, y)
type Seed = int | np.random.RandomState | None
