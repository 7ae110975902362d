"""Testing whether the inputs predict the targets, with a closed-form model whose training cannot fail."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from nonlin.array_types import FloatArray

if TYPE_CHECKING:
    from nonlin.sklearn.data import Matrix

MAX_ROWS = 2048
MAX_COLUMNS = 256
RANDOM_FEATURE_COUNT = 128
PENALTIES_PER_ROW = (1e-2, 1e-1, 1.0, 10.0)


def compute_ridge_r2(inputs: Matrix, targets: FloatArray) -> float:
    """Return the best leave-one-out R² of ridge regression on the inputs and on random non-linear features of them."""
    rng = np.random.default_rng(0)
    indices = rng.permutation(len(targets))[:MAX_ROWS]
    X = _standardize(reduce_columns(inputs[indices]))
    Y = targets[indices] - targets[indices].mean(axis=0)
    random_features = np.abs(X @ rng.standard_normal((X.shape[1], RANDOM_FEATURE_COUNT)))
    U, singular_values, _ = np.linalg.svd(np.hstack([X, _standardize(random_features)]), full_matrices=False)
    squared_errors = []
    for penalty in PENALTIES_PER_ROW:
        shrinkage = singular_values**2 / (singular_values**2 + penalty * len(X))
        leverage = U**2 @ shrinkage + 1 / len(X)
        residuals = (Y - (U * shrinkage) @ (U.T @ Y)) / (1 - leverage)[:, None]
        squared_errors.append(np.square(residuals).sum())
    return float(1 - min(squared_errors) / np.square(Y).sum())


def reduce_columns(matrix: Matrix) -> FloatArray:
    """Return a dense version of `matrix`, randomly projected to `MAX_COLUMNS` columns if it has more."""
    column_count: int = matrix.shape[1]
    if column_count <= MAX_COLUMNS:
        return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, np.float64)
    # A count sketch needs no projection matrix: it adds each column, with a random sign, to one output column.
    rng = np.random.default_rng(0)
    signs: FloatArray = rng.choice(np.array([-1.0, 1.0]), column_count)
    groups = np.array_split(rng.permutation(column_count), MAX_COLUMNS)
    return np.column_stack([matrix[:, group] @ signs[group] for group in groups])


def _standardize(matrix: FloatArray) -> FloatArray:
    std = matrix.std(axis=0)
    return (matrix - matrix.mean(axis=0)) / np.where(std > 0, std, 1)
