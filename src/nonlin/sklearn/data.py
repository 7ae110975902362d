"""Validated training data, and the types of the estimators' inputs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array, csr_matrix, sparray, spmatrix

from nonlin.array_types import FloatArray

type MatrixLike = ArrayLike | sparray | spmatrix  # X or y before validation
type Matrix = FloatArray | csr_array | csr_matrix  # X after validation
type IndexArray = NDArray[np.integer]


class TrainingData(NamedTuple):
    X: Matrix  # C-contiguous if dense
    targets: FloatArray  # one column per output, or a single column of class indices
    sample_weight: FloatArray | None  # all positive

    @property
    def row_count(self) -> int:
        return len(self.targets)

    def select_rows(self, indices: IndexArray) -> TrainingData:
        sample_weight = None if self.sample_weight is None else self.sample_weight[indices]
        return TrainingData(self.X[indices], self.targets[indices], sample_weight)
