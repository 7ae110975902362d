"""Conversion, sampling and validation of a batch, which is an array or a nested mapping or sequence of arrays."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nonlin.diagnostics.findings import MIN_RELIABLE_ROW_COUNT
from nonlin.diagnostics.measurements import Measurements, compute_norm
from nonlin.diagnostics.sampling import sample_indices
from nonlin.diagnostics.torch.dataflow import collect_tensors
from nonlin.diagnostics.torch.probing import to_numpy

MAX_SAMPLE_ROWS = 4096
MAX_SAMPLE_ELEMENTS = 2**19

type BatchArray = Tensor | NDArray[np.generic]


class BatchSample(NamedTuple):
    X: object
    y: object
    original_row_count: int


def _map_arrays(function: Callable[[BatchArray], object], batch: object) -> object:
    """Return `batch` with `function` applied to each tensor and to each numeric array-like."""
    if isinstance(batch, Mapping):
        return {key: _map_arrays(function, value) for key, value in batch.items()}
    if isinstance(batch, tuple) or (isinstance(batch, list) and batch and isinstance(batch[0], Tensor)):
        return tuple(_map_arrays(function, value) for value in batch)
    if isinstance(batch, Tensor):
        return function(batch)
    array = np.asarray(batch)
    return function(array) if array.ndim and array.dtype.kind in "biuf" else batch


def _collect_arrays(batch: object) -> list[BatchArray]:
    arrays: list[BatchArray] = []
    _map_arrays(arrays.append, batch)
    return arrays


def copy_to_tensors(batch: object, weight: Tensor) -> object:
    """Copy `batch`, which the model may modify, to the device of `weight`. NumPy floats also take its dtype."""

    def copy_array(array: BatchArray) -> Tensor:
        if isinstance(array, Tensor):
            leaf = array.detach().to(weight.device, copy=True).requires_grad_(array.requires_grad)
            return leaf.clone()  # A leaf that requires grad cannot be modified in place.
        tensor = torch.from_numpy(np.array(array, order="C"))
        return tensor.to(weight) if tensor.is_floating_point() else tensor.to(weight.device)

    return _map_arrays(copy_array, batch)


def sample_batch(X: object, y: object) -> BatchSample | None:
    """Sample the rows of a large batch. Return None if it is small, or if its arrays differ in length."""
    input_arrays = _collect_arrays(X)
    elements_per_row = sum(math.prod(array.shape[1:]) for array in input_arrays)
    rows_within_element_limit = MAX_SAMPLE_ELEMENTS // max(elements_per_row, 1)
    sample_size = min(MAX_SAMPLE_ROWS, max(MIN_RELIABLE_ROW_COUNT, rows_within_element_limit))

    row_counts = {len(array) for array in (*input_arrays, *_collect_arrays(y)) if array.ndim}
    if len(row_counts) != 1:  # The first axis may not index the rows.
        return None
    (row_count,) = row_counts
    if row_count <= sample_size:
        return None
    row_indices = sample_indices(row_count, sample_size)

    def select_rows(array: BatchArray) -> BatchArray:
        if not array.ndim:
            return array
        if isinstance(array, Tensor):
            return array.index_select(0, torch.from_numpy(row_indices).to(array.device))
        return array[row_indices]

    return BatchSample(_map_arrays(select_rows, X), _map_arrays(select_rows, y), row_count)


def measure_inputs(X: object) -> Measurements:
    """Validate `X`, and return new measurements with the row count and the RMS of its first tensor."""
    tensors = [tensor for tensor in collect_tensors(X) if tensor.ndim]
    if not tensors or not tensors[0].numel():
        shapes = [tuple(tensor.shape) for tensor in tensors]
        raise ValueError(f"X must contain a non-empty numeric tensor with at least one row, got shapes {shapes}")
    first = tensors[0]
    rms = compute_norm(to_numpy(first.to_dense())) / first.numel() ** 0.5 if first.is_floating_point() else 1.0
    if not np.isfinite(rms):
        raise ValueError("X contains NaN or infinity: impute or drop those values")
    return Measurements(len(first), rms)


def accepts_arguments(function: Callable[..., object], *args: object, **kwargs: object) -> bool:
    """Return whether the arguments match the signature of `function`, or of its `forward` if it is a module."""
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def call_model(model: nn.Module, X: object) -> object:
    """Call `model`, unpacking a dict or a tuple `X` into arguments if that matches the signature of `forward`."""
    if isinstance(X, dict) and (accepts_arguments(model, **X) or not accepts_arguments(model, X)):
        return model(**X)
    if isinstance(X, tuple) and accepts_arguments(model, *X):
        return model(*X)
    return model(X)
