"""Sampling the rows of a large input. A diagnosis stores every layer's values, so it cannot use all rows."""

import numpy as np
from numpy.typing import NDArray


def sample_indices(row_count: int, sample_size: int) -> NDArray[np.integer]:
    """Return sorted random indices from a fixed seed. A regular stride could be biased on sorted or periodic data."""
    return np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False))


def format_sampling_note(row_count: int, sample_size: int) -> str:
    return f"Measured on a random sample of {sample_size:,} of the {row_count:,} rows."
